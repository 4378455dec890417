"""What the loop asks of an environment and of a memory."""

from typing import Protocol

from jax.typing import ArrayLike

from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, PyTree, TimeStep, Transition


class Environment(Protocol):
    """One environment as two pure functions. Batching, time limits and resets are the loop's job.

    For `jaxrl render`, add `render(state, params)`, which gets NumPy arrays and returns a
    `[height, width, 3]` uint8 image; and `dt`, the seconds per step, for the true speed.

    One that observes an `achieved_goal` and a `desired_goal` may add, each for a single step:
    `compute_reward(achieved, desired, params)`, for `+her`; `compute_terminated` with the same
    arguments, if a goal ends the episode; and `set_goal(state, goal, params)`, which returns as
    `reset` does, for `+goals` and `+goalgan`.

    One whose images stack frames along their first axis may say how many, as `stacked_frames`.

    With a `MultiAgentSpec`, observations and actions are dicts by agent.

    Attributes:
        spec: The spaces and the time limit.
        params: A pytree of numbers that `reset` and `step` get back as traced values.
    """

    spec: EnvSpec
    params: PyTree = None

    def reset(self, key: Key, params: PyTree) -> tuple[PyTree, PyTree]:
        """Draws a start. Returns the state, which is any pytree, and the first observation."""

    def step(
        self, state: PyTree, action: PyTree, key: Key, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        """Takes an action from `spec.action_space`. Returns the next state and the outcome."""


class Memory(Protocol):
    """Holds transitions on the device and turns them into what an agent's `update` takes.

    Each leaf of its state starts with the axes `[time, env]`, unless it is part of a `Lockstep`.
    """

    def init(self, example: Transition) -> PyTree:
        """Allocates storage for transitions like `example`. An empty memory is all zeros."""

    def add(self, state: PyTree, transitions: Transition) -> PyTree:
        """Stores `[time, env]` transitions."""

    def cut_episodes(self, state: PyTree) -> PyTree:
        """Notes that what arrives next continues no episode that it holds."""

    def shortfall(self, state: PyTree, wanted: int) -> ArrayLike:
        """How many transitions it lacks to hold `wanted`, or else to be as good as full."""

    def sample(self, state: PyTree, key: Key, gamma: ArrayLike) -> PyTree:
        """Returns the input of one update."""
