"""Hyperparameters as functions of a run's progress."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jaxrl.core.errors import InputError
from jaxrl.core.settings import Schedule

Decay = Literal["linear", "cosine"]
# The rates at these steps tell one schedule from another.
_NAMED_STEPS = 0, 1e3, 1e5, 1e7


def decay_factor(decay: Decay, progress: ArrayLike) -> jax.Array:
    """Falls from 1 at progress 0 to 0 at progress 1, and stays there."""
    schedule = (
        optax.linear_schedule(1, 0, 1) if decay == "linear" else optax.cosine_decay_schedule(1, 1)
    )
    return jnp.asarray(schedule(progress))


def linear_decay(count: ArrayLike, rate: ArrayLike, floor: ArrayLike) -> jax.Array:
    """A factor that falls from 1 by `rate` per count, down to `floor`."""
    return jnp.maximum(1 - jnp.multiply(rate, count), floor)


def as_schedule(name: str, function: Callable[[Any], Any]) -> Schedule:
    """The user's function, once it is known to map a traced step to a number."""
    expected = (
        f"{name} must be a number, or a schedule such as optax.linear_schedule(3e-4, 0, 10**6)"
    )
    try:
        rate = jax.eval_shape(function, jnp.float32(0))
    except TypeError as error:
        raise InputError(f"{expected}: {str(error).splitlines()[0]}") from None
    if getattr(rate, "shape", None) != ():
        raise InputError(f"{expected}, which maps the step to a scalar")
    rates = _rates(function, np.array(_NAMED_STEPS, np.float32))
    return Schedule(function, f"schedule({', '.join(f'{rate:.3g}' for rate in rates)})")


def check_rates(name: str, schedule: Schedule, steps: int) -> None:
    """Refuses a schedule that leaves [0, 1] within a run, as one of a run's progress would."""
    marks = np.linspace(0, steps, 17, dtype=np.float32)
    for step, rate in zip(marks, _rates(schedule, marks), strict=False):
        if not -1e-9 <= rate <= 1:
            raise InputError(
                f"{name} would be {rate:.3g} at step {step:,.0f}; a schedule takes the environment "
                "steps so far, and must stay between 0 and 1"
            )


def _rates(function: Callable[[Any], Any], steps: np.ndarray) -> list[float]:
    """An empty list, if they depend on a tracer, as in a sweep under `vmap`."""
    with jax.ensure_compile_time_eval():
        rates = jax.vmap(function)(jnp.asarray(steps))
    return [] if isinstance(rates, jax.core.Tracer) else rates.tolist()
