"""Factors on a hyperparameter, as functions of a run's progress."""

from typing import Literal

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

Decay = Literal["linear", "cosine"]


def decay_factor(decay: Decay, progress: ArrayLike) -> jax.Array:
    """Falls from 1 at progress 0 to 0 at progress 1, and stays there."""
    schedule = (
        optax.linear_schedule(1, 0, 1) if decay == "linear" else optax.cosine_decay_schedule(1, 1)
    )
    return jnp.asarray(schedule(progress))
