"""The memory of on-policy agents."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl.core.types import Key, Transition


class Rollout:
    """Holds the newest transitions only, and gives them back whole and in order."""

    def init(self, example: Transition) -> Transition:
        """Allocates one rollout like `example`."""
        rollout: Transition = jax.tree.map(jnp.zeros_like, example)
        return rollout

    def add(self, state: Transition, transitions: Transition) -> Transition:
        """Replaces the rollout."""
        return transitions

    def cut_episodes(self, state: Transition) -> Transition:
        """Nothing: no rollout is joined to the next."""
        return state

    def shortfall(self, state: Transition, wanted: int) -> ArrayLike:
        """Nothing: a rollout arrives whole."""
        return 0

    def sample(self, state: Transition, key: Key, gamma: ArrayLike) -> Transition:
        """Returns the `[time, env]` rollout."""
        return state
