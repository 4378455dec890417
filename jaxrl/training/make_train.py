"""A whole run as one pure function."""

import functools
import itertools
from typing import Any, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents.base import Agent, require_agent
from jaxrl.core.errors import InputError
from jaxrl.core.observations import MISFIT
from jaxrl.core.types import Key, Metrics
from jaxrl.core.values import POSITIVE, SIZE, read_value
from jaxrl.envs.randomization import nominal
from jaxrl.envs.registry import EnvLike, make_env
from jaxrl.envs.traits import require_jax
from jaxrl.kernels.merging.merge import merged
from jaxrl.ops.streams import RunStream
from jaxrl.ops.trees import type_change
from jaxrl.training import plan
from jaxrl.training.collect import CollectorState
from jaxrl.training.evaluate import play
from jaxrl.training.footprint import check_bytes_fit, check_fits
from jaxrl.training.loop import Loop, RunState, run_key
from jaxrl.training.scores import DROPPED, refuse_misfits

# An entry has a mark in Python, and a float32 for each metric.
_BYTES_OF_AN_ENTRY = 80


class Train(Protocol):
    """What `make_train` returns."""

    def __call__(
        self, key: Key | None = None, state: RunState | None = None
    ) -> tuple[RunState, Metrics]: ...

    def init(self, key: Key) -> RunState:
        """The state that `train(key)` starts from."""


def make_train(
    agent: Agent[Any],
    env: EnvLike,
    *,
    steps: int,
    num_envs: int = 1,
    log_every: int | None = None,
    eval_every: int | None = None,
    eval_episodes: int = 32,
) -> Train:
    """Returns `train(key) -> (run state, metrics)`, one `lax.scan` to `jit` and `vmap`.

    `train(state=state)` continues from a run state for another `steps`, exactly as a longer run
    would. Given a key as well, it draws from that key from there on. If `env` has other parameters
    or ranges than the state was trained under, new episodes begin with those of `env`.
    `train.init(key)` gives the state that `train(key)` starts from.

    Args:
        agent: Used as it is; no preset applies. Its traced settings may be tracers.
        env: A pure-JAX environment or its ID. Its parameters may be tracers.
        steps: Summed over environments, and rounded up to whole iterations of
            `num_envs * agent.update_every`.
        num_envs: Copies of the environment that run side by side.
        log_every: Steps per entry of the metrics. The default gives 20 to 100 entries.
        eval_every: Steps between evaluations, the last of which is at the end. They add the metrics
            `eval_return` and `eval_dropped_episodes`, and change nothing that is learned.
            Default: none.
        eval_episodes: Deterministic episodes per evaluation, without domain randomisation.

    Returns:
        The function. Each of its metrics is `[entry]`: the `steps` so far, and what happened since
        the entry before. A mean over no episode, no update or no evaluation is NaN.
    """
    require_agent(agent, "make_train")
    steps = read_value("steps", steps, int, POSITIVE)
    num_envs = read_value("num_envs", num_envs, int, SIZE)
    log_every = read_value("log_every", log_every, int | None, SIZE)
    eval_every = read_value("eval_every", eval_every or None, int | None, SIZE)
    eval_episodes = read_value("eval_episodes", eval_episodes, int, SIZE)
    anneals_in_one_call = agent.has_schedule and agent.schedule_steps is None
    agent = plan.with_schedule(agent, steps)
    built = require_jax(make_env(env), "make_train", "for this one, use jaxrl.train")
    loop = Loop(agent, built, num_envs)
    check_fits(agent, loop, eval_episodes=eval_episodes if eval_every else 0)
    plan.warn_if_idle(agent, loop, steps)
    lengths, is_evaluated = _plan_entries(loop, steps, log_every, eval_every)
    eval_env = nominal(built) if eval_every else built

    def evaluate(state: RunState) -> Metrics:
        key = RunStream.EVALUATION.of(state.key)
        result = play(agent, state.agent, eval_env, key, eval_episodes, False)
        return {"eval_return": result.returns.mean(), DROPPED: result.dropped.sum(dtype=jnp.int32)}

    def run_entry(state: RunState, entry: tuple[Any, Any]) -> tuple[RunState, Metrics]:
        iterations, evaluates = entry
        state, metrics = loop.chunk(agent, state, iterations)
        metrics["steps"] = state.collector.steps.as_float()
        if eval_every:
            skipped = {"eval_return": jnp.float32(jnp.nan), DROPPED: jnp.int32(0)}
            metrics |= jax.lax.cond(evaluates, lambda: evaluate(state), lambda: skipped)
        return state, metrics

    @jax.jit
    @merged
    def run_entries(start: RunState) -> tuple[RunState, Metrics]:
        return jax.lax.scan(run_entry, start, (lengths, is_evaluated))

    def train(key: Key | None = None, state: RunState | None = None) -> tuple[RunState, Metrics]:
        if isinstance(key, RunState):
            key, state = None, key
        if state is not None:
            if anneals_in_one_call:
                raise InputError(
                    "to continue from a state with a schedule, set the agent's "
                    "schedule_steps to the steps of all calls together"
                )
            _check_state(agent, loop, state)
            state = state if key is None else state.replace(key=run_key(key))
            start = loop.take_over(agent, state)
        elif key is not None:
            start = loop.init(agent, key)
        else:
            raise InputError("train needs a key, or a state to continue from")
        end, metrics = run_entries(start)
        # Only observations of integers can misfit, so other programs have no callback.
        if MISFIT in metrics:
            misfits = metrics.pop(MISFIT)
            misfits = jnp.where(jnp.isnan(misfits), -jnp.inf, misfits)
            jax.debug.callback(functools.partial(refuse_misfits, built), misfits)
        return end, metrics

    vars(train)["init"] = functools.partial(loop.init, agent)
    return cast(Train, train)


def _plan_entries(
    loop: Loop, steps: int, log_every: int | None, eval_every: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """The iterations of each entry of the metrics, and whether an evaluation follows them."""
    log_every = log_every or plan.default_log_every(loop, steps)
    entries = steps // max(min(log_every, eval_every or log_every), loop.steps_per_iteration)
    remedy = "raise log_every and eval_every" if eval_every else "raise log_every"
    check_bytes_fit(f"{entries:,} entries of metrics", _BYTES_OF_AN_ENTRY * entries, remedy)
    evaluations = plan.marks(loop, steps, eval_every or 0)
    ends = sorted({*plan.marks(loop, steps, log_every), *evaluations})
    lengths = [plan.count_iterations(loop, b - a) for a, b in itertools.pairwise([0, *ends])]
    return np.array(lengths, np.int32), np.isin(ends, evaluations)


def _check_state(agent: Agent[Any], loop: Loop, state: RunState) -> None:
    if not isinstance(state, RunState):
        raise InputError(f"state must be what train returned first, not a {type(state).__name__}")
    expected = jax.eval_shape(loop.init, agent, jax.random.key(0))
    if change := type_change("state", _lasting_part(expected), _lasting_part(state)):
        raise InputError(
            f"the state is not of this agent, environment and num_envs: it {change}; for the "
            "states of several seeds, use jax.vmap(train)"
        )


def _lasting_part(state: RunState) -> RunState:
    """The part of a state that another environment with the same spaces takes over."""
    collector = state.collector
    lasting = CollectorState(collector.steps, collector.running_return, carry=collector.carry)
    return state.replace(collector=lasting, key=None)
