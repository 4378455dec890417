"""What Brax's and Playground's environments share: a state that holds a step's whole outcome."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._platform.precision import at_full_precision
from jaxrl.core.protocols import Environment
from jaxrl.core.spaces import Box, zeros
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, PyTree, TimeStep
from jaxrl.core.values import read_value
from jaxrl.kernels.fuse import fuse_or_report

# The setting that chooses between a kernel and XLA.
KERNEL = "kernel"
# Keys of a state's `info`, as Brax's training wrappers fill them.
_STEPS = "steps"
_TRUNCATION = "truncation"


class PhysicsEnv(Environment):
    """Adapts `reset(key)` and `step(state, action)`, with actions in [-1, 1].

    As under Brax's training wrappers, `info["steps"]` counts the episode's steps, and a `done` with
    `info["truncation"]` is no termination. With `kernel`, each of the two functions is fused whole,
    so that neither library needs a patch, and observations and rewards cost nothing extra.
    """

    has_costly_steps = True

    def __init__(self, env: Any, max_episode_steps: int | None, kernel: bool | str) -> None:
        self._env = env
        self.kernel: bool = read_value(KERNEL, kernel, bool)
        self._refusals: dict[str, str] = {}
        # Tracing the physics takes seconds; under `jit` it happens once for all users of it.
        self._reset = jax.jit(self._fused("resets", env.reset))
        self._step = jax.jit(self._fused("steps", self._counted_step))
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

    def lower(self) -> None:
        """Finds out, without running anything, whether the kernels can be built."""
        self._reset.lower(self._own_key(jax.random.key(0)))
        self._step.lower(self._stepped, zeros(self.spec.action_space))

    def runs_on(self) -> str:
        """What runs the physics, and why if it is XLA. It is known once that has been lowered."""
        if not self.kernel:
            return "XLA"
        if len(self._refusals) == 1:
            ((part, reason),) = self._refusals.items()
            return f"kernel, but XLA for {part}: {reason}"
        return f"XLA: {self._refusals['steps']}" if self._refusals else "kernel"

    def _fused(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def report(reason: str) -> None:
            is_news = reason not in self._refusals.values()
            self._refusals[part] = reason
            if is_news:
                warnings.warn(f"XLA runs the physics, without a kernel: {reason}", stacklevel=1)

        precise = at_full_precision(function)
        return fuse_or_report(precise, report) if self.kernel else precise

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
