"""A network's parameters with their optimiser state, and the one place where gradients apply."""

import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.typing import ArrayLike

from jaxrl.core.types import PyTree
from jaxrl.networks.modes import weights, with_weights

OptimizerFactory = Callable[[Any], optax.GradientTransformation]
# Under Adam's square root, whose gradient at 0 would make meta-gradients NaN.
ADAM_EPS_ROOT = 1e-30


class Learner(struct.PyTreeNode):
    """A network's `params` with their `optimizer_state`, as `Agent.init_learner` gives them.

    It holds arrays only. The optimiser is built for each step, so that its rate can be traced.
    """

    params: PyTree
    optimizer_state: optax.OptState

    def descend(self, gradients: PyTree, optimizer: optax.GradientTransformation) -> Self:
        """Takes one step of the optimiser."""
        old = weights(self.params)
        optimizer_state = _with_current_rate(self.optimizer_state, optimizer, old)
        updates, optimizer_state = optimizer.update(weights(gradients), optimizer_state, old)
        params = with_weights(self.params, optax.apply_updates(old, updates))
        return self.replace(params=params, optimizer_state=optimizer_state)


def _with_current_rate(
    state: optax.OptState, optimizer: optax.GradientTransformation, params: PyTree
) -> optax.OptState:
    """Under `optax.inject_hyperparams`, the state has a rate that would outlast the optimiser's."""

    def is_injected(node: Any) -> bool:
        return hasattr(node, "hyperparams")

    def renew(old: Any, new: Any) -> Any:
        return old._replace(hyperparams=new.hyperparams) if is_injected(old) else old

    if not any(map(is_injected, jax.tree.leaves(state, is_injected))):
        return state
    return jax.tree.map(renew, state, optimizer.init(params), is_leaf=is_injected)


def clip_gradients(gradients: PyTree, max_norm: float | None) -> PyTree:
    """Scales gradients down to a global norm, if one is given."""
    if max_norm is None:
        return gradients
    return optax.clip_by_global_norm(max_norm).update(gradients, optax.EmptyState())[0]


def radam(learning_rate: ArrayLike, epsilon: ArrayLike) -> optax.GradientTransformation:
    """Rectified Adam (Liu et al. 2020, arXiv:1908.03265), with the steps of `optax.radam`.

    That one takes the root of a negative number at first, which makes meta-gradients NaN.
    """
    first_decay, second_decay = 0.9, 0.999
    longest = 2 / (1 - second_decay) - 1
    adam = optax.scale_by_adam(first_decay, second_decay, epsilon, ADAM_EPS_ROOT)

    def update(gradients: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, Any]:
        adapted, state = adam.update(gradients, state)
        count = state.count.astype(jnp.float32)
        length = longest - 2 * count / jnp.expm1(-count * math.log(second_decay))
        ratio = (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
        rectifier = jnp.sqrt(jnp.abs(ratio))
        momentum = optax.tree.bias_correction(state.mu, first_decay, state.count)
        steps = jax.tree.map(
            lambda x, y: jnp.where(length >= 5, rectifier * x, y), adapted, momentum
        )
        return steps, state

    rectified = optax.GradientTransformation(adam.init, update)
    return optax.chain(rectified, optax.scale_by_learning_rate(learning_rate))
