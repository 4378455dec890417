"""What the loop asks of an environment."""

from typing import Protocol

from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, PyTree, TimeStep


class Environment(Protocol):
    """One environment as two pure functions. Batching, time limits and resets are the loop's job.

    For `jaxrl render`, add `render(state, params)`, which gets NumPy arrays and returns a
    `[height, width, 3]` uint8 image; and `dt`, the seconds per step, for the true speed.

    An environment with an `achieved_goal` and a `desired_goal` may add, each for a single step:
    `compute_reward(achieved, desired, params)`, for `+her`; `compute_terminated` with the same
    arguments, if a goal ends the episode; and `set_goal(state, goal, params)`, which returns as
    `reset` does, for `+goals` and `+goalgan`.

    `signal_names` lists the scalars of `info` that add up beside the reward terms, such as a cost.

    An environment whose images stack frames along their first axis may set `stacked_frames`.

    With a `MultiAgentSpec`, observations and actions are dicts by agent.

    Attributes:
        spec: The spaces and the time limit.
        params: A pytree of numbers that `reset` and `step` get back as traced values.
    """

    spec: EnvSpec
    params: PyTree = None

    def reset(self, key: Key, params: PyTree) -> tuple[PyTree, PyTree]:
        """Draws an initial state, which is any pytree, and returns it with its observation."""

    def step(
        self, state: PyTree, action: PyTree, key: Key, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        """Takes an action from `spec.action_space`. Returns the next state and the outcome."""
