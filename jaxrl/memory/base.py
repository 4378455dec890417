"""What the training loop asks of a memory."""

import abc
import math
from typing import ClassVar, Self

import jax
from jax.typing import ArrayLike

from jaxrl.core.types import Key, Metrics, PyTree, Transition


class Memory(abc.ABC):
    """Holds transitions on the device, and turns them into what an agent's `update` takes.

    An agent names its own in `make_memory`. The methods are pure, over a separate state. Its arrays
    start with the axes `[time, env]`, of which several devices divide the second; or they are
    scalars, such as a write head, which must be equal on all devices.

    Attributes:
        replays: Whether it keeps transitions beyond one iteration. Set it to false for an on-policy
            memory, so that `observe` comes after the updates.
    """

    replays: ClassVar[bool] = True

    @abc.abstractmethod
    def init(self, example: Transition) -> PyTree:
        """Allocates storage for transitions like `example`. An empty memory is all zeros."""

    @abc.abstractmethod
    def add(self, state: PyTree, transitions: Transition) -> PyTree:
        """Stores `[time, env]` transitions."""

    @abc.abstractmethod
    def sample(self, state: PyTree, key: Key, gamma: ArrayLike) -> PyTree:
        """Returns the input of one update."""

    def write_back(self, state: PyTree, batch: PyTree, td_error: jax.Array) -> PyTree:
        """Takes the `[..., batch]` errors that an update has reported for a sampled batch."""
        return state

    def cut_episodes(self, state: PyTree) -> PyTree:
        """Notes that the next transitions continue no stored episode, as after a resume."""
        return state

    def shortfall(self, state: PyTree, wanted: int) -> ArrayLike:
        """`wanted` minus the transitions that it holds. Updates wait until that is negative."""
        return -math.inf

    def metrics(self, state: PyTree) -> Metrics:
        """Scalars about itself, of which a run logs the minimum."""
        return {}

    def with_env_params(self, params: PyTree) -> Self:
        """The memory for these `[env]` parameters, if it asks the environment anything."""
        return self
