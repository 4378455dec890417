"""What Brax's and Playground's environments share: a state that holds a step's whole outcome."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core.protocols import Environment
from jaxrl.core.spaces import Box, zeros
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, PyTree, TimeStep
from jaxrl.ops.precision import at_full_precision

# Keys of a state's `info`, as Brax's training wrappers fill them.
_STEPS = "steps"
_TRUNCATION = "truncation"


class PhysicsEnv(Environment):
    """Adapts `reset(key)` and `step(state, action)`, with actions in [-1, 1].

    As under Brax's training wrappers, `info["steps"]` counts the episode's steps, and a `done` with
    `info["truncation"]` is no termination.
    """

    has_costly_steps = True

    def __init__(self, env: Any, max_episode_steps: int | None) -> None:
        self._env = env
        # Tracing the physics takes seconds; under `jit` it happens once for all users of it.
        self._reset = jax.jit(at_full_precision(env.reset))
        self._step = jax.jit(at_full_precision(self._counted_step))
        self._first = jax.eval_shape(self._reset, self._own_key(jax.random.key(0)))
        self._has_own_count = _STEPS in self._first.info
        observations = jax.tree.map(
            lambda part: Box(-math.inf, math.inf, part.shape, part.dtype), self._first.obs
        )
        self.spec = EnvSpec(observations, Box(-1, 1, (env.action_size,)), max_episode_steps)

    def reset(self, key: Key, params: None) -> tuple[Any, PyTree]:
        state = _widened(_with_count(self._reset(self._own_key(key))), self._stepped)
        return state, state.obs

    def step(self, state: Any, action: jax.Array, key: Key, params: None) -> tuple[Any, TimeStep]:
        after = _widened(self._step(state, action), state)
        is_done = after.done > 0
        truncated = is_done & (after.info.get(_TRUNCATION, 0) > 0)
        terminated = is_done & ~truncated
        return after, TimeStep(after.obs, after.reward, terminated, truncated, after.metrics)

    def _own_key(self, key: Key) -> Key:
        return key

    @functools.cached_property
    def _stepped(self) -> Any:
        """The types after a step, which may make a float of a metric that starts as 0."""

        def first_step(state: Any) -> Any:
            state = _with_count(state)
            return self._step(_widened(state, state), zeros(self.spec.action_space))

        return jax.eval_shape(first_step, self._first)

    def _counted_step(self, state: Any, action: jax.Array) -> Any:
        steps = state.info[_STEPS]
        # In 64-bit mode, MJX's controls are float64.
        after = self._env.step(state, action.astype(float))
        if self._has_own_count and after.info.get(_STEPS, steps) is not steps:
            return after
        return after.replace(info={**after.info, _STEPS: steps + 1})


def _with_count(state: Any) -> Any:
    return state.replace(info={_STEPS: jnp.zeros((), jnp.float32), **state.info})


def _widened(state: Any, like: Any) -> Any:
    """In dtypes that hold the values of both, and without weak types."""

    def widen(leaf: Any, other: Any) -> Any:
        leaf = jnp.asarray(leaf)
        if leaf.dtype == other.dtype and not leaf.weak_type:
            return leaf
        return leaf.astype(jnp.promote_types(leaf.dtype, other.dtype))

    # The loop's check of a step names any other change.
    if len({jax.tree.structure(state), jax.tree.structure(like)}) > 1:
        return state
    return jax.tree.map(widen, state, like)
