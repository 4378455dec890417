"""Exploration noise, independent across all axes."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl.core.types import Key


def gaussian(like: jax.Array, key: Key, sigma: ArrayLike) -> jax.Array:
    """White noise with the shape and dtype of `like`."""
    return jax.random.normal(key, like.shape, like.dtype) * sigma


def ornstein_uhlenbeck(noise: jax.Array, key: Key, theta: ArrayLike, sigma: ArrayLike) -> jax.Array:
    """One step of n <- n - theta * n + sigma * xi, with xi standard normal."""
    return noise - theta * noise + gaussian(noise, key, sigma)


def linear_decay(count: ArrayLike, rate: ArrayLike, floor: ArrayLike) -> jax.Array:
    """A factor that falls from 1 by `rate` per count, down to `floor`."""
    return jnp.maximum(1 - jnp.multiply(rate, count), floor)
