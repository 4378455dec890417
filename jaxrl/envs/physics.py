"""What Brax's and Playground's environments share: a state that holds a step's whole outcome."""

import math
from typing import Any

import jax

from jaxrl.core.protocols import Environment
from jaxrl.core.spaces import Box
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, PyTree, TimeStep


class PhysicsEnv(Environment):
    """Adapts `reset(key)` and `step(state, action)`, with actions in [-1, 1]."""

    has_costly_steps = True

    def __init__(self, env: Any, max_episode_steps: int | None) -> None:
        # Tracing the physics takes seconds; under `jit` it happens once for all users of it.
        self._reset, self._step = jax.jit(env.reset), jax.jit(env.step)
        obs = jax.eval_shape(self._reset, jax.eval_shape(jax.random.key, 0)).obs
        observations = jax.tree.map(lambda x: Box(-math.inf, math.inf, x.shape, x.dtype), obs)
        self.spec = EnvSpec(observations, Box(-1, 1, (env.action_size,)), max_episode_steps)

    def reset(self, key: Key, params: None) -> tuple[Any, PyTree]:
        state = self._reset(key)
        return state, state.obs

    def step(self, state: Any, action: jax.Array, key: Key, params: None) -> tuple[Any, TimeStep]:
        state = self._step(state, action)
        return state, TimeStep(state.obs, state.reward, state.done > 0, info=state.metrics)
