"""What compiled and host collection share: a step's keys, and the metrics of episodes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import SUCCESS, Key, Transition
from jaxrl.training.outcomes import split_returns
from jaxrl.training.tally import Count, Least, Mean, Most, Tally

SUCCESS_RATE = "success_rate"
# The collector's next state, `[time, env]` transitions, and a tally of them and of their episodes.
Collected = tuple[Any, Transition, Tally]


def step_keys(key: Key, time: ArrayLike) -> Key:
    """The keys for acting, stepping and resetting, at a step of the iteration that has `key`."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.multiply(time, 3) + jnp.arange(3))


def tally_episodes(
    spec: EnvSpec, finished: jax.Array, returns: jax.Array, lengths: jax.Array, dropped: jax.Array
) -> Tally:
    """From `[time, env]` arrays, of which `returns` and `lengths` count where an episode ended."""
    returns, by_agent = split_returns(spec, returns)
    return {
        "episodes": Count.of(finished),
        **{f"episode_return/{agent}": Mean.of(own, finished) for agent, own in by_agent.items()},
        "episode_return": Mean.of(returns, finished),
        "episode_return_min": Least.of(returns, finished),
        "episode_return_max": Most.of(returns, finished),
        "episode_length": Mean.of(lengths, finished),
        "dropped_transitions": Count.of(dropped),
    }


def info_metrics(info: dict[str, Any], valid: Any, finished: Any) -> dict[str, tuple[Any, Any]]:
    """For each metric that comes of `info`: its values, and where they count towards its mean."""
    metrics = {SUCCESS_RATE: (info[SUCCESS], finished)} if SUCCESS in info else {}
    for name in info.keys() - {SUCCESS}:
        metrics[f"info/{name}"] = info[name], valid
        metrics[f"final_info/{name}"] = info[name], finished
    return dict(sorted(metrics.items()))
