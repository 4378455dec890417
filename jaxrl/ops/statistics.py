"""Means and variances that leave out invalid rows, over the rows of all replicas."""

from typing import Self

import chex
import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from jaxrl.core.counters import Counter
from jaxrl.core.types import PyTree
from jaxrl.ops import replicas
from jaxrl.ops.trees import zero_unless

EPSILON = 1e-8
# Some roundings of a float32.
_LEAST_RELATIVE_STD = 1e-6


def masked_mean(values: jax.Array, valid: jax.Array) -> jax.Array:
    """The mean of the valid rows of `[batch, ...]` values, or 0 where there are none."""
    chex.assert_shape(valid, values.shape[:1])
    sums = zero_unless(valid, values).sum(axis=0), valid.sum(dtype=values.dtype)
    total, count = replicas.total(sums)
    return jnp.divide(total, jnp.maximum(count, 1))


def masked_losses(per_row: PyTree, valid: jax.Array) -> PyTree:
    """For each `[batch]` array, a number whose mean over the replicas is its `masked_mean`."""
    leaves, structure = jax.tree.flatten(per_row)
    leaves = [x if jnp.ndim(x) else jnp.full(valid.shape, x) for x in leaves]
    chex.assert_shape(leaves, valid.shape)
    # Stacked, they share one kernel.
    totals = jnp.where(valid[None], jnp.stack(leaves), 0).sum(axis=1)
    count = jnp.maximum(replicas.total(valid.sum()), 1).astype(totals.dtype)
    return jax.tree.unflatten(structure, jnp.unstack(totals / (count / replicas.count())))


def standardize(values: jax.Array, valid: jax.Array) -> jax.Array:
    """Gives the valid entries of `[batch]` values mean 0 and variance 1. Equal values give 0."""
    # Without this, the rounding of the mean of equal values would be blown up to ±1.
    anchor = replicas.maximum(jnp.where(valid.any(), values[valid.argmax()], -jnp.inf))
    values = values - jnp.where(jnp.isneginf(anchor), 0, anchor)
    centred = values - masked_mean(values, valid)
    return centred * jax.lax.rsqrt(masked_mean(centred**2, valid) + EPSILON**2)


def compensated_add(
    total: jax.Array, remainder: jax.Array, amount: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Kahan's summation: the new total, and the remainder that rounding has left out of it.

    Without it, a float32 total drifts and then stalls once it is a million times the amounts.
    """
    amount = amount + remainder
    new_total = total + amount
    remainder = amount - (new_total - total)
    # An infinite total would otherwise turn into NaN.
    return new_total, jnp.where(jnp.isfinite(new_total), remainder, 0)


class RunningMoments(struct.PyTreeNode):
    """The mean and variance of all rows so far, merged batch by batch (Chan et al. 1979)."""

    count: Counter
    mean: jax.Array
    variance: jax.Array
    mean_remainder: jax.Array
    variance_remainder: jax.Array

    @classmethod
    def create(cls, shape: tuple[int, ...]) -> Self:
        """Moments that change nothing until they have seen data."""
        zeros = [jnp.zeros(shape, jnp.float32) for _ in range(3)]
        return cls(Counter.at(0), zeros[0], jnp.ones(shape, jnp.float32), zeros[1], zeros[2])

    def std(self, epsilon: float = EPSILON) -> jax.Array:
        """The root of the variance plus `epsilon`, and more than the rounding of a constant."""
        return jnp.maximum(jnp.sqrt(self.variance + epsilon), _LEAST_RELATIVE_STD * abs(self.mean))

    def update(self, values: jax.Array, valid: jax.Array) -> Self:
        """Adds the valid rows of `[batch, *shape]` values."""
        chex.assert_shape(values, (None, *self.mean.shape))
        values = values.astype(jnp.float32)
        batch_mean = masked_mean(values, valid)
        batch_variance = masked_mean((values - batch_mean[None]) ** 2, valid)
        added = replicas.total(valid.sum())
        count = self.count.add(added)
        share = added.astype(jnp.float32) / jnp.maximum(count.as_float(), 1)

        shift = batch_mean - self.mean
        mean, mean_remainder = compensated_add(self.mean, self.mean_remainder, share * shift)
        # The initial variance of 1 is no data, and would round a small variance away.
        old_variance = jnp.where(share == 1, batch_variance, self.variance)
        change = share * (batch_variance - old_variance + (1 - share) * shift**2)
        variance, variance_remainder = compensated_add(
            old_variance, self.variance_remainder, change
        )
        return type(self)(count, mean, variance, mean_remainder, variance_remainder)


def running_returns(
    rewards: jax.Array, ended: jax.Array, gamma: ArrayLike, start: jax.Array | None = None
) -> jax.Array:
    """R_t = gamma * R_(t-1) + r_t within each episode, along `[time, env, ...]`, from `start`."""
    chex.assert_shape(ended, rewards.shape[:2])

    def step(before: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        running = gamma * before + now[0]
        return zero_unless(~now[1], running), running

    start = jnp.zeros_like(rewards[0]) if start is None else start
    return jax.lax.scan(step, start, (rewards, ended))[1]
