"""Distributional critics for DDPG, TD3 and SAC, as in FastTD3 (arXiv:2505.22642)."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp

from jaxrl import losses
from jaxrl.core.errors import InputError
from jaxrl.core.settings import Settings, static, traced
from jaxrl.core.types import Metrics
from jaxrl.core.values import SIZE, Range

Reduction = Literal["min", "mean"]


class DistributionalSettings(Settings):
    """The support of a categorical distribution over returns."""

    critic_atoms: int | None = static(
        None,
        "Number of atoms of distributional (C51) critics. Default: scalar critics.",
        Range(2, SIZE.high, "2 or more"),
    )
    value_min: float | None = traced(None, "Lowest return of a distributional critic.")
    value_max: float | None = traced(None, "Highest return of a distributional critic.")

    def __post_init__(self) -> None:
        super().__post_init__()
        low, high = self.value_min, self.value_max
        if self.critic_atoms and (low is None or high is None):
            raise InputError(
                "critic_atoms needs value_min and value_max, the range of the discounted returns"
            )
        if isinstance(low, float) and isinstance(high, float) and low >= high:
            raise InputError(f"value_min={low} must be below value_max={high}")


def atoms(settings: DistributionalSettings) -> jax.Array:
    """The `[atom]` returns."""
    low, high, count = settings.value_min, settings.value_max, settings.critic_atoms
    assert low is not None
    assert high is not None
    assert count is not None
    return low + (high - low) / (count - 1) * jnp.arange(count, dtype=jnp.float32)


def categorical_target(
    next_logits: jax.Array,
    atoms: jax.Array,
    backup: Callable[[jax.Array], jax.Array],
    reduction: Reduction = "min",
) -> jax.Array:
    """`[batch, atom]` probabilities, from the critic with the lowest mean in each row.

    Args:
        next_logits: `[critic, batch, atom]`, from the target critics.
        atoms: `[atom]` returns.
        backup: Maps `[batch]` next values to `[batch]` TD targets.
        reduction: With "mean", the critics' mixture takes the place of the lowest.
    """
    if reduction == "mean":
        probs = jax.nn.softmax(next_logits).mean(axis=0)
    else:
        lowest = losses.categorical_mean(next_logits, atoms).argmin(axis=0)
        probs = jax.nn.softmax(next_logits[lowest, jnp.arange(len(lowest))])
    returns = jax.vmap(backup, 1, 1)(jnp.broadcast_to(atoms, probs.shape))
    return losses.categorical_projection(returns, probs, atoms)


def categorical_loss(
    logits: jax.Array, target: jax.Array, atoms: jax.Array
) -> tuple[jax.Array, Metrics]:
    """The `[batch]` cross-entropy of `[critic, batch, atom]` logits, summed over the critics."""
    cross_entropy = -(target[None] * jax.nn.log_softmax(logits)).sum(axis=-1)
    q_values = losses.categorical_mean(logits, atoms)
    td_error = q_values - (target * atoms[None]).sum(axis=-1)[None]
    return cross_entropy.sum(axis=0), {"q_value": q_values.mean(), "td_error": td_error}
