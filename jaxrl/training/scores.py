"""What an evaluation gives, and the metrics that sum it up."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from jaxrl.core.errors import EnvError, InputError
from jaxrl.core.multi_agent import MultiAgentSpec
from jaxrl.core.spec import EnvSpec
from jaxrl.envs.traits import explain_misfit

# How often an evaluation starts an episode that keeps giving infinity or NaN.
ATTEMPTS = 5
# Before the name of a reward term.
EVAL_SUM = "eval_sum/"


class EvalResult(NamedTuple):
    """How episodes went, along the axis `[episode]`.

    Attributes:
        returns: With several agents, their mean. NaN where no attempt was whole.
        lengths: In steps.
        success: `None` if none is reported.
        agent_returns: By name, if there are several.
        dropped: The attempts that gave infinity or NaN, and so do not count.
        misfits: An observed value that the space cannot hold, or -inf; `None` if there can be none.
        reward_sums: The sum of each reward term, by name.
    """

    returns: Any
    lengths: Any
    success: Any
    agent_returns: dict[str, Any]
    dropped: Any
    misfits: Any = None
    reward_sums: Mapping[str, Any] = {}

    @classmethod
    def of(
        cls, spec: EnvSpec, total_rewards: Any, lengths: Any, success: Any, dropped: Any
    ) -> Self:
        """From sums that end in the spec's `reward_shape`."""
        returns, by_agent = split_returns(spec, total_rewards)
        return cls(returns, lengths, success, by_agent, dropped)


def refuse_misfits(env: Any, misfits: Any) -> None:
    """Raises for the first that is not -inf, since the compiled step that found it could not."""
    if misfits is not None and (found := np.asarray(misfits)[~np.isneginf(misfits)]).size:
        raise EnvError(explain_misfit(env, found[0]))


def split_returns(spec: EnvSpec, total_rewards: Any) -> tuple[Any, dict[str, Any]]:
    """The episodes' returns, which for several agents are their mean, and those of each."""
    by_agent = {agent: total_rewards[..., place] for place, agent in enumerate(spec.agents)}
    return total_rewards.mean(axis=-1) if by_agent else total_rewards, by_agent


def scored_agents(spec: EnvSpec, eval_agents: tuple[str, ...]) -> list[str]:
    """The agents that the setting names."""
    if eval_agents and not isinstance(spec, MultiAgentSpec):
        raise InputError("eval_agents needs an environment with several agents")
    return sorted(spec.select_agents(eval_agents)) if isinstance(spec, MultiAgentSpec) else []


def as_scored(result: EvalResult, env: Any, eval_agents: tuple[str, ...]) -> EvalResult:
    """With the returns of those agents only, if any are named."""
    refuse_misfits(env, result.misfits)
    chosen = [result.agent_returns[agent] for agent in scored_agents(env.spec, eval_agents)]
    return result._replace(returns=np.mean(chosen, axis=0)) if chosen else result


def mean_scores(result: EvalResult) -> dict[str, list[float]]:
    """The metrics of a `[seed, episode]` result, each with an entry per seed."""
    returns = _of_whole(result, result.returns)
    scores = {
        "eval_return": returns.mean(axis=1),
        "eval_return_min": returns.min(axis=1),
        "eval_return_max": returns.max(axis=1),
        "eval_length": _of_whole(result, result.lengths).mean(axis=1),
    }
    if result.success is not None:
        scores["eval_success_rate"] = _of_whole(result, result.success).mean(axis=1)
    for agent, of_agent in result.agent_returns.items():
        scores[f"eval_return/{agent}"] = _of_whole(result, of_agent).mean(axis=1)
    for name, totals in result.reward_sums.items():
        scores[EVAL_SUM + name] = _of_whole(result, totals).mean(axis=1)
    metrics = {name: values.filled(np.nan).tolist() for name, values in scores.items()}
    if np.any(result.dropped):
        metrics["eval_dropped_episodes"] = np.sum(result.dropped, axis=1).tolist()
    return metrics


def report(result: EvalResult) -> dict[str, Any]:
    """What `jaxrl eval --json` prints of them: figures over all seeds, then those of each."""
    returns = _of_whole(result, result.returns)
    overall = {
        "mean_return": returns.mean(),
        "std_return": returns.std(),
        "min_return": returns.min(),
        "max_return": returns.max(),
        "mean_length": _of_whole(result, result.lengths).mean(),
    }
    if result.success is not None:
        overall["success_rate"] = _of_whole(result, result.success).mean()
    figures = {name: float(np.ma.filled(value, np.nan)) for name, value in overall.items()}
    return figures | mean_scores(result)


def with_failures(result: EvalResult) -> EvalResult:
    """For an environment that is known to report success: where it has not, all have failed."""
    if result.success is not None:
        return result
    return result._replace(success=np.zeros(np.shape(result.returns)))


def _of_whole(result: EvalResult, values: Any) -> Any:
    """Masks the episodes that gave infinity or NaN at every attempt."""
    return np.ma.masked_array(np.asarray(values, float), np.isnan(result.returns))
