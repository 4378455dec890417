"""Metrics as they add up inside the loop, in constant memory.

Each kind has `of` for fresh values, `merge`, and its `value`, which is NaN over nothing. An empty
one is all zeros.
"""

import functools
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from jaxrl.core.types import Metrics
from jaxrl.ops import replicas
from jaxrl.ops.statistics import compensated_add


class Count(struct.PyTreeNode):
    """How often something happened."""

    count: jax.Array

    @classmethod
    def of(cls, happened: ArrayLike) -> Self:
        return cls(jnp.sum(happened, dtype=jnp.int32))

    def merge(self, other: Self) -> Self:
        return self.replace(count=self.count + other.count)

    def value(self) -> jax.Array:
        return self.count


class Mean(struct.PyTreeNode):
    """The mean of the values that count."""

    total: jax.Array
    count: jax.Array
    total_remainder: jax.Array

    @classmethod
    def of(cls, values: ArrayLike, counts: ArrayLike) -> Self:
        return cls.of_each({"": (values, counts)})[""]

    @classmethod
    def of_each(cls, named: Mapping[str, tuple[ArrayLike, ArrayLike]]) -> dict[str, Self]:
        """For values of one shape, and where each counts. All of them share their kernels."""
        values = jnp.stack([jnp.asarray(x, jnp.float32) for x, _ in named.values()])
        counts = jnp.stack([jnp.broadcast_to(x, values.shape[1:]) for _, x in named.values()])
        axes = range(1, values.ndim)
        totals = jnp.unstack(jnp.where(counts, values, 0).sum(axes))
        numbers = jnp.unstack(counts.sum(axes, dtype=jnp.int32))
        sums = zip(named, totals, numbers, strict=True)
        return {name: cls(total, count, jnp.zeros_like(total)) for name, total, count in sums}

    def merge(self, other: Self) -> Self:
        total, remainder = compensated_add(self.total, self.total_remainder, other.total)
        return type(self)(total, self.count + other.count, remainder)

    def value(self) -> jax.Array:
        return self.total / self.count.astype(jnp.float32)


class UpdateMean(Mean):
    """A mean over updates. Its count stops at the first non-finite value, and so dates it."""

    def merge(self, other: Self) -> Self:
        merged = super().merge(other)
        return merged.replace(count=self.count + jnp.isfinite(merged.total).astype(jnp.int32))


class Extreme(struct.PyTreeNode):
    """The maximum of the values that count, or with a `sign` of -1 their minimum."""

    signed: jax.Array
    any: jax.Array
    sign: float = struct.field(pytree_node=False)

    @classmethod
    def of(cls, values: ArrayLike, counts: ArrayLike, sign: float) -> Self:
        signed = jnp.where(counts, sign * jnp.asarray(values, jnp.float32), -jnp.inf)
        return cls(signed.max(), jnp.any(counts), sign)

    @classmethod
    def of_both(cls, values: jax.Array, counts: jax.Array, has_any: jax.Array) -> tuple[Self, Self]:
        """The minimum and the maximum, in one kernel."""
        signed = jnp.where(counts[None], jnp.stack([-values, values]), -jnp.inf)
        lowest, highest = signed.astype(jnp.float32).max(axis=range(1, signed.ndim))
        return cls(lowest, has_any, -1.0), cls(highest, has_any, 1.0)

    def merge(self, other: Self) -> Self:
        signed = jnp.maximum(jnp.where(self.any, self.signed, -jnp.inf), other.signed)
        return self.replace(signed=signed, any=self.any | other.any)

    def value(self) -> jax.Array:
        return jnp.where(self.any, self.sign * self.signed, jnp.nan)


maximum = functools.partial(Extreme.of, sign=1.0)
minimum = functools.partial(Extreme.of, sign=-1.0)

# One of the sums above for each metric's name.
MetricSums = dict[str, Any]


def add(sums: MetricSums, fresh: MetricSums) -> MetricSums:
    """Merges in fresh values of some of the metrics."""
    return sums | {name: sums[name].merge(entry) for name, entry in fresh.items()}


def pooled(fresh: MetricSums) -> MetricSums:
    """The fresh values of all replicas together."""
    if replicas.count() == 1:
        return fresh
    # In one dtype, they travel as one array. An iteration's counts are exact in it.
    stacked = replicas.stacked(jax.tree.map(lambda leaf: leaf.astype(jnp.float32), fresh))

    def pool(name: str) -> Any:
        reduce = jnp.max if isinstance(fresh[name], Extreme) else jnp.sum
        return jax.tree.map(
            lambda x, like: reduce(x).astype(like.dtype), stacked[name], fresh[name]
        )

    return {name: pool(name) for name in fresh}


def read(sums: MetricSums) -> Metrics:
    """The metrics so far."""
    return {name: entry.value() for name, entry in sums.items()}
