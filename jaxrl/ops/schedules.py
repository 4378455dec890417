"""Factors on the learning rate, as functions of a run's progress."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

Decay = Literal["linear", "cosine"]


def decay_factor(decay: Decay, progress: ArrayLike) -> jax.Array:
    """Falls from 1 at progress 0 to 0 at progress 1, and stays there."""
    progress = jnp.clip(progress, 0, 1)
    return 1 - progress if decay == "linear" else (1 + jnp.cos(jnp.pi * progress)) / 2
