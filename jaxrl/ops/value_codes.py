"""How a critic's outputs stand for a value: as one number, or as a distribution.

Outputs are `[critic, batch, size]`.
"""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

# From `[batch]` values of the next observations to `[batch]` targets.
Backup = Callable[[jax.Array], jax.Array]


def critic_loss(q_values: jax.Array, target: jax.Array) -> jax.Array:
    """Mean squared error of `[critic, batch]` values to `[batch]` targets, summed over critics."""
    chex.assert_shape(q_values, (None, *target.shape))
    return ((q_values - target[None]) ** 2).mean(axis=1).sum()


class Scalar:
    """The output is the value."""

    size = 1

    def values(self, outputs: jax.Array) -> jax.Array:
        """`[critic, batch]`."""
        return outputs[..., 0]

    def target(self, next_outputs: jax.Array, backup: Backup) -> jax.Array:
        """`[batch]`, from the least of the critics' values."""
        return backup(self.values(next_outputs).min(axis=0))

    def loss(self, outputs: jax.Array, target: jax.Array) -> jax.Array:
        """The squared error."""
        return critic_loss(self.values(outputs), target)


class Atoms(NamedTuple):
    """The outputs are logits of evenly spaced returns (Bellemare et al. 2017, arXiv:1707.06887)."""

    size: int
    low: ArrayLike
    high: ArrayLike

    def values(self, outputs: jax.Array) -> jax.Array:
        """The `[critic, batch]` means."""
        return (jax.nn.softmax(outputs) * self._returns()[None, None]).sum(axis=-1)

    def target(self, next_outputs: jax.Array, backup: Backup) -> jax.Array:
        """`[batch, size]` probabilities, from the critic with the least mean in each row.

        Every atom goes through the backup, and its mass to the two atoms on either side.
        """
        rows = jnp.arange(next_outputs.shape[1])
        mass = jax.nn.softmax(next_outputs[self.values(next_outputs).argmin(axis=0), rows])
        moved = jax.vmap(backup, 1, 1)(jnp.broadcast_to(self._returns(), mass.shape))
        place = jnp.clip((moved - self.low) / self._spacing(), 0, self.size - 1)
        below = jnp.minimum(place.astype(jnp.int32), self.size - 2)
        rising = mass * (place - below.astype(place.dtype))
        target = jnp.zeros_like(mass).at[rows[:, None], below].add(mass - rising)
        return jax.lax.stop_gradient(target.at[rows[:, None], below + 1].add(rising))

    def loss(self, outputs: jax.Array, target: jax.Array) -> jax.Array:
        """The mean cross-entropy, summed over critics."""
        chex.assert_shape(outputs, (None, *target.shape))
        return -(target[None] * jax.nn.log_softmax(outputs)).sum(axis=-1).mean(axis=1).sum()

    def _spacing(self) -> jax.Array:
        return jnp.subtract(self.high, self.low) / (self.size - 1)

    def _returns(self) -> jax.Array:
        return self._spacing() * jnp.arange(self.size, dtype=jnp.float32) + self.low
