"""A whole run as one pure function."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.agents.base import Agent
from jaxrl.core.errors import InputError
from jaxrl.core.observations import MISFIT
from jaxrl.core.types import Key, Metrics
from jaxrl.core.values import POSITIVE, SIZE, read_value
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.registry import EnvLike, make_env
from jaxrl.training import plan
from jaxrl.training.footprint import check_bytes_fit, check_fits
from jaxrl.training.loop import Loop, RunState
from jaxrl.training.outcomes import refuse_misfits

# Its mark in Python, and a float32 for each metric.
_BYTES_OF_AN_ENTRY = 80


def make_train(
    agent: Agent[Any],
    env: EnvLike,
    *,
    steps: int,
    num_envs: int = 1,
    log_every: int | None = None,
) -> Callable[[Key], tuple[RunState, Metrics]]:
    """Returns `train(key) -> (run state, metrics)`, one `lax.scan` to `jit` and `vmap`.

    Args:
        agent: Used as it is; no preset applies. Its traced settings may be tracers.
        env: A pure-JAX environment or its ID.
        steps: Summed over environments, and rounded up to whole iterations of
            `num_envs * agent.update_every`.
        num_envs: Copies of the environment that run side by side.
        log_every: Steps per entry of the metrics. The default gives 20 to 100 entries.

    Returns:
        The function. Each of its metrics is `[entry]`: the `steps` so far, and what happened since
        the entry before. A mean over no episode or no update is NaN.
    """
    if not isinstance(agent, Agent):
        raise InputError(f"make_train needs an agent such as jaxrl.TD3(), not {agent!r}")
    steps = read_value("steps", steps, int, POSITIVE)
    log_every = read_value("log_every", log_every, int | None, SIZE)
    agent = plan.with_schedule(agent, steps)
    loop = Loop(agent, make_env(env), read_value("num_envs", num_envs, int, SIZE))
    if isinstance(loop.env, HostEnv):
        raise InputError("make_train needs a pure-JAX environment; for this one, use jaxrl.train")
    check_fits(agent, loop)
    plan.warn_if_idle(agent, loop, steps)
    log_every = log_every or plan.default_log_every(loop, steps)
    entries = steps // max(log_every, loop.steps_per_iteration)
    check_bytes_fit(
        f"{entries:,} entries of metrics", _BYTES_OF_AN_ENTRY * entries, "raise log_every"
    )
    lengths = plan.chunk_lengths(loop, steps, log_every)

    def run_chunk(state: RunState, iterations: jax.Array) -> tuple[RunState, Metrics]:
        state, metrics = loop.chunk(agent, state, iterations)
        return state, {"steps": state.collector.steps.as_float(), **metrics}

    def train(key: Key) -> tuple[RunState, Metrics]:
        iterations = jnp.asarray(lengths, jnp.int32)
        state, metrics = jax.lax.scan(run_chunk, loop.init(agent, key), iterations)
        # Only observations of integers can misfit, so other programs have no callback.
        if MISFIT in metrics:
            misfits = metrics.pop(MISFIT)
            misfits = jnp.where(jnp.isnan(misfits), -jnp.inf, misfits)
            jax.debug.callback(functools.partial(refuse_misfits, loop.env.spec), misfits)
        return state, metrics

    return train
