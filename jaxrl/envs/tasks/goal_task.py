"""The base class of the built-in goal-conditioned environments."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.core.protocols import Environment
from jaxrl.core.signals import SUCCESS
from jaxrl.core.spaces import Dict, Space
from jaxrl.core.types import ACHIEVED_GOAL, DESIRED_GOAL, OBSERVATION, Key, PyTree, TimeStep


class GoalState(NamedTuple):
    """A goal task's state: the world, and a goal that does not affect its dynamics."""

    world: PyTree
    goal: jax.Array


def goal_observations(observation: Space, goal: Space) -> Dict:
    """The observation space of a goal environment."""
    return Dict({OBSERVATION: observation, ACHIEVED_GOAL: goal, DESIRED_GOAL: goal})


class GoalTask(Environment):
    """A world, and a goal in it. The reward is 1 higher at the goal than elsewhere.

    Attributes:
        reward_elsewhere: The reward away from the goal, -1 or 0.
        ends_at_goal: Whether success terminates the episode.
    """

    reward_elsewhere: ClassVar[float]
    ends_at_goal: ClassVar[bool]

    @abc.abstractmethod
    def start(self, key: Key, params: Any) -> GoalState:
        """Samples an initial world and a goal."""

    @abc.abstractmethod
    def advance(self, world: PyTree, action: jax.Array, params: Any) -> tuple[PyTree, Any]:
        """The next world, and whether it terminates the episode regardless of the goal."""

    @abc.abstractmethod
    def look(self, world: PyTree) -> tuple[jax.Array, jax.Array]:
        """The observation and the achieved goal."""

    def is_reached(self, achieved: jax.Array, desired: jax.Array, params: Any) -> jax.Array:
        """Whether the goal is reached: by default, within a distance of `params.tolerance`."""
        return jnp.less_equal(jnp.linalg.norm(achieved - desired), params.tolerance)

    def reset(self, key: Key, params: Any) -> tuple[GoalState, PyTree]:
        state = self.start(key, params)
        return state, self._observe(state)

    def set_goal(self, state: GoalState, goal: jax.Array, params: Any) -> tuple[GoalState, PyTree]:
        state = state._replace(goal=jnp.asarray(goal, state.goal.dtype))
        return state, self._observe(state)

    def step(
        self, state: GoalState, action: jax.Array, key: Key, params: Any
    ) -> tuple[GoalState, TimeStep]:
        world, has_failed = self.advance(state.world, action, params)
        state = state._replace(world=world)
        obs = self._observe(state)
        pair = obs[ACHIEVED_GOAL], state.goal, params
        terminated = self.compute_terminated(*pair) | has_failed
        info = {SUCCESS: self.is_reached(*pair)}
        return state, TimeStep(obs, self.compute_reward(*pair), terminated, info=info)

    def compute_reward(self, achieved: jax.Array, desired: jax.Array, params: Any) -> jax.Array:
        return self.reward_elsewhere + self.is_reached(achieved, desired, params)

    def compute_terminated(self, achieved: jax.Array, desired: jax.Array, params: Any) -> jax.Array:
        return self.is_reached(achieved, desired, params) & self.ends_at_goal

    def _observe(self, state: GoalState) -> dict[str, jax.Array]:
        observation, achieved = self.look(state.world)
        return {OBSERVATION: observation, ACHIEVED_GOAL: achieved, DESIRED_GOAL: state.goal}
