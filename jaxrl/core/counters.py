"""Counters that neither overflow nor stall, without JAX's 64-bit mode."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from jaxrl.core.types import Key, PyTree


class Lockstep:
    """Marks state that is equal in all seeds and replicas, so it stays unbatched under `vmap`.

    A `cond` on a batched value runs both branches, and a write at a batched index is a scatter.
    """


class Shared(struct.PyTreeNode, Lockstep):
    """Any pytree that is equal in all seeds."""

    value: PyTree


class Counter(struct.PyTreeNode):
    """A 64-bit count in two 32-bit words."""

    high: jax.Array
    low: jax.Array

    @classmethod
    def at(cls, count: int = 0) -> Self:
        """A counter that stands at `count`."""
        high, low = divmod(count, 2**32)
        return cls(jnp.asarray(high, jnp.uint32), jnp.asarray(low, jnp.uint32))

    def add(self, amount: ArrayLike) -> Self:
        """Adds an amount below 2**32."""
        low = self.low + jnp.asarray(amount, jnp.uint32)
        return self.replace(high=self.high + (low < self.low).astype(jnp.uint32), low=low)

    def as_float(self) -> jax.Array:
        """The count in float32: exact up to 2**24, and close enough for schedules beyond."""
        return self.high.astype(jnp.float32) * 2.0**32 + self.low.astype(jnp.float32)

    def is_multiple_of(self, period: int) -> jax.Array:
        """Whether the count is a multiple of `period`, as delayed updates ask."""
        return self.low % period == 0

    def fold_into(self, key: Key) -> Key:
        """A key that is particular to this count."""
        return jax.random.fold_in(jax.random.fold_in(key, self.high), self.low)

    def __int__(self) -> int:
        return int(self.high) * 2**32 + int(self.low)


class Clock(Counter, Lockstep):
    """A counter that advances alike in all seeds."""
