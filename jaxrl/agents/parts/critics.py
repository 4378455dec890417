"""An ensemble of Q networks: scalar, or distributional as in FastTD3 (arXiv:2505.22642)."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl import losses
from jaxrl.core.types import Key, Metrics, PyTree
from jaxrl.networks.calls import as_twin, call_network, init_network
from jaxrl.networks.default import Network

Reduction = Literal["min", "mean"]


@dataclasses.dataclass(frozen=True)
class Critics:
    """Several Q networks of one module, whose parameters are a tuple with an entry for each.

    Attributes:
        module: Maps `[batch, ...]` observations and `[batch, size]` actions to `[batch, 1]`
            values, or to `[batch, atom]` logits.
        atoms: The `[atom]` returns of distributional critics, or `None` for scalar ones.
    """

    module: nn.Module
    atoms: jax.Array | None = None

    def init(self, keys: Sequence[Key], obs: PyTree, action: jax.Array) -> tuple[PyTree, ...]:
        """The parameters of a critic for each key, from `[batch, ...]` examples."""
        size = 1 if self.atoms is None else len(self.atoms)
        modules = [self.module, *[as_twin(self.module)] * (len(keys) - 1)]
        return tuple(
            init_network(module, key, obs, action, size=size, role="critic")
            for module, key in zip(modules, keys, strict=True)
        )

    def outputs(self, params: PyTree, obs: PyTree, action: jax.Array) -> jax.Array:
        """The `[critic, batch, n]` outputs of the critics in `params`, which may be any of them."""

        def call(one: PyTree) -> jax.Array:
            return call_network(self.module, one, obs, action)

        # Convolutions are slow under `vmap`.
        is_dense = isinstance(self.module, Network) and not self.module.has_convolutions
        if is_dense and len(params) > 1:
            return jax.vmap(call)(jax.tree.map(lambda *leaves: jnp.stack(leaves), *params))
        return jnp.stack([call(one) for one in params])

    def values(self, params: PyTree, obs: PyTree, action: jax.Array) -> jax.Array:
        """The `[critic, batch]` Q values. A distributional critic's value is its mean."""
        outputs = self.outputs(params, obs, action)
        if self.atoms is None:
            return outputs[..., 0]
        return losses.categorical_mean(outputs, self.atoms)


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
