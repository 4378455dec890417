"""Ends an on-policy update once the policy has moved too far."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxrl.core.errors import InputError
from jaxrl.core.types import Metrics, PyTree
from jaxrl.ops.trees import select, take

_State = TypeVar("_State")


def descend_until(
    most_kl: float, descend: Callable[..., Any], state: _State, minibatches: PyTree
) -> tuple[_State, Metrics]:
    """Stops before the step of the first minibatch whose KL is too large. Its metrics count."""
    count = len(minibatches[0])

    def goes_on(carried: tuple[Any, ...]) -> jax.Array:
        *_, seen, has_stopped = carried
        return jnp.logical_and(seen < count, ~has_stopped)

    def advance(carried: tuple[Any, ...]) -> tuple[Any, ...]:
        state, totals, seen, _ = carried
        after, metrics = descend(state, take(minibatches, seen))
        has_stopped = reported_kl(metrics) > most_kl
        totals = jax.tree.map(jnp.add, totals, metrics)
        return select(has_stopped, state, after), totals, seen + 1, has_stopped

    _, like = jax.eval_shape(descend, state, take(minibatches, 0))
    start = state, jax.tree.map(jnp.zeros_like, like), jnp.int32(0), jnp.array(False)
    state, totals, seen, has_stopped = jax.lax.while_loop(goes_on, advance, start)
    means = {name: jnp.mean(total) / seen for name, total in totals.items()}
    return state, means | {"epochs_fraction": (seen - has_stopped) / count}


def reported_kl(metrics: Metrics) -> jax.Array:
    """The `kl` among a loss's metrics."""
    if "kl" not in metrics:
        raise InputError("target_kl and adaptive_kl need the loss to report `kl` among its metrics")
    return metrics["kl"]
