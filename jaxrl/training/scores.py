"""What an evaluation gives, and the metrics that sum it up."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxrl.core.errors import EnvError, InputError
from jaxrl.core.multi_agent import MultiAgentSpec
from jaxrl.core.spec import EnvSpec
from jaxrl.envs.traits import explain_misfit

# The prefix of the metric that sums a signal.
EVAL_SUM = "eval_sum/"
# The metric that counts the episodes which gave infinity or NaN. It is absent if none did.
DROPPED = "eval_dropped_episodes"


class EvalResult(NamedTuple):
    """How episodes went, along the axis `[episode]`.

    Attributes:
        returns: With several agents, their mean. NaN if no episode was whole.
        lengths: In steps.
        success: `None` if none is reported.
        agent_returns: By name, if there are several.
        dropped: Whether the episode ended in a step that gave infinity or NaN.
        misfits: An observed value that the space cannot hold, or -inf; `None` if there can be none.
        reward_sums: Each signal's sum, by name.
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


def penalize_dropped(result: EvalResult) -> EvalResult:
    """Makes each dropped episode a failure, and no better than the worst whole episode.

    A dropped episode comes with its sums before the step that broke it. Those alone would flatter
    it where rewards are negative, and the worst whole episode alone where they are positive.
    """
    xp = result.returns.__array_namespace__()
    dropped = result.dropped

    def penalize(sums: Any) -> Any:
        worst = xp.where(dropped, xp.inf, sums).min(axis=-1, keepdims=True)
        worst = xp.where(dropped.all(axis=-1, keepdims=True), xp.nan, worst)
        return xp.where(dropped, xp.minimum(sums, worst), sums)

    by_agent = {agent: penalize(sums) for agent, sums in result.agent_returns.items()}
    penalized = sum(by_agent.values()) / len(by_agent) if by_agent else penalize(result.returns)
    success = result.success
    return result._replace(
        returns=xp.where(dropped, penalized, result.returns),
        success=None if success is None else xp.where(dropped, xp.zeros_like(success), success),
        agent_returns=by_agent,
        reward_sums={name: penalize(sums) for name, sums in result.reward_sums.items()},
    )


def describe_dropped(count: int) -> str:
    """Tells users how so many dropped episodes were scored."""
    return (
        f"{count:,} evaluation episode(s) gave infinity or NaN; each counts as a failure, "
        "and as no better than the worst whole episode"
    )


def warn_of_dropped(result: EvalResult) -> None:
    """For callers that return bare scores. Under `jit` or `vmap` the count is not known."""
    if not isinstance(result.dropped, jax.core.Tracer) and (count := np.sum(result.dropped)):
        warnings.warn(describe_dropped(int(count)), stacklevel=3)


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
    """The result with only the named agents' returns, if any are named."""
    refuse_misfits(env, result.misfits)
    chosen = [result.agent_returns[agent] for agent in scored_agents(env.spec, eval_agents)]
    return result._replace(returns=np.mean(chosen, axis=0)) if chosen else result


def mean_scores(result: EvalResult) -> dict[str, list[float]]:
    """The metrics of a `[seed, episode]` result, each with an entry per seed."""
    by_name = {"eval_return": result.returns, "eval_length": result.lengths}
    if result.success is not None:
        by_name["eval_success_rate"] = result.success
    by_name |= {f"eval_return/{agent}": sums for agent, sums in result.agent_returns.items()}
    by_name |= {EVAL_SUM + name: sums for name, sums in result.reward_sums.items()}
    means = {name: np.asarray(values, float).mean(axis=1) for name, values in by_name.items()}
    scores = {
        "eval_return": means.pop("eval_return"),
        "eval_return_min": np.min(result.returns, axis=1),
        "eval_return_max": np.max(result.returns, axis=1),
        **means,
    }
    if np.any(result.dropped):
        scores[DROPPED] = np.sum(result.dropped, axis=1)
    return {name: values.tolist() for name, values in scores.items()}


def report(result: EvalResult) -> dict[str, Any]:
    """What `jaxrl eval --json` prints of them: figures over all seeds, then those of each."""
    returns = np.asarray(result.returns, float)
    overall = {
        "mean_return": returns.mean(),
        "std_return": returns.std(),
        "min_return": returns.min(),
        "max_return": returns.max(),
        "mean_length": np.mean(result.lengths),
    }
    if result.success is not None:
        overall["success_rate"] = np.asarray(result.success, float).mean()
    return {name: float(value) for name, value in overall.items()} | mean_scores(result)


def with_failures(result: EvalResult) -> EvalResult:
    """For an environment that is known to report success: where it has not, all have failed."""
    if result.success is not None:
        return result
    return result._replace(success=np.zeros(np.shape(result.returns)))
