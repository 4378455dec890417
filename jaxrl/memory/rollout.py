"""The memory of on-policy agents."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl.core.types import Key, Transition
from jaxrl.memory.base import Memory


class Rollout(Memory):
    """Holds the newest transitions only, and gives them back whole and in order."""

    replays: ClassVar[bool] = False

    def init(self, example: Transition) -> Transition:
        """Allocates one rollout like `example`."""
        rollout: Transition = jax.tree.map(jnp.zeros_like, example)
        return rollout

    def add(self, state: Transition, transitions: Transition) -> Transition:
        """Replaces the rollout."""
        return transitions

    def sample(self, state: Transition, key: Key, gamma: ArrayLike) -> Transition:
        """Returns the `[time, env]` rollout."""
        return state
