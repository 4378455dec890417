"""Sums up evaluation episodes."""

from typing import Any

import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.multi_agent import MultiAgentSpec
from jaxrl.core.spec import EnvSpec
from jaxrl.training.outcomes import Outcomes, refuse_misfits


def scored_agents(spec: EnvSpec, eval_agents: tuple[str, ...]) -> list[str]:
    """The agents that the setting names."""
    if eval_agents and not isinstance(spec, MultiAgentSpec):
        raise InputError("eval_agents needs an environment with several agents")
    return sorted(spec.select_agents(eval_agents)) if isinstance(spec, MultiAgentSpec) else []


def as_scored(outcomes: Outcomes, spec: EnvSpec, eval_agents: tuple[str, ...]) -> Outcomes:
    """With the returns of those agents only, if any are named."""
    refuse_misfits(spec, outcomes.misfits)
    own = [outcomes.agent_returns[agent] for agent in scored_agents(spec, eval_agents)]
    return outcomes._replace(returns=np.mean(own, axis=0)) if own else outcomes


def mean_scores(outcomes: Outcomes) -> dict[str, list[float]]:
    """The metrics of `[seed, episode]` outcomes, each with an entry per seed."""
    returns = _of_whole(outcomes, outcomes.returns)
    scores = {
        "eval_return": returns.mean(axis=1),
        "eval_return_min": returns.min(axis=1),
        "eval_return_max": returns.max(axis=1),
        "eval_length": _of_whole(outcomes, outcomes.lengths).mean(axis=1),
    }
    if outcomes.success is not None:
        scores["eval_success_rate"] = _of_whole(outcomes, outcomes.success).mean(axis=1)
    for agent, own in outcomes.agent_returns.items():
        scores[f"eval_return/{agent}"] = _of_whole(outcomes, own).mean(axis=1)
    metrics = {name: values.filled(np.nan).tolist() for name, values in scores.items()}
    if np.any(outcomes.dropped):
        metrics["eval_dropped_episodes"] = np.sum(outcomes.dropped, axis=1).tolist()
    return metrics


def report(outcomes: Outcomes) -> dict[str, Any]:
    """What `jaxrl eval --json` prints of them: figures over all seeds, then those of each."""
    returns = _of_whole(outcomes, outcomes.returns)
    overall = {
        "mean_return": returns.mean(),
        "std_return": returns.std(),
        "min_return": returns.min(),
        "max_return": returns.max(),
        "mean_length": _of_whole(outcomes, outcomes.lengths).mean(),
    }
    if outcomes.success is not None:
        overall["success_rate"] = _of_whole(outcomes, outcomes.success).mean()
    figures = {name: float(np.ma.filled(value, np.nan)) for name, value in overall.items()}
    return figures | mean_scores(outcomes)


def with_failures(outcomes: Outcomes) -> Outcomes:
    """For an environment that is known to report success: where it has not, all have failed."""
    if outcomes.success is not None:
        return outcomes
    return outcomes._replace(success=np.zeros(np.shape(outcomes.returns)))


def _of_whole(outcomes: Outcomes, values: Any) -> Any:
    """Masks the episodes that gave infinity or NaN at every attempt."""
    return np.ma.masked_array(np.asarray(values, float), np.isnan(outcomes.returns))
