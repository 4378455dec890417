"""A network's parameters with their optimiser state, and the one place where gradients apply."""

from collections.abc import Callable
from typing import Any, Self

import optax
from flax import struct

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
        updates, optimizer_state = optimizer.update(weights(gradients), self.optimizer_state, old)
        params = with_weights(self.params, optax.apply_updates(old, updates))
        return self.replace(params=params, optimizer_state=optimizer_state)


def clip_gradients(gradients: PyTree, max_norm: float | None) -> PyTree:
    """Scales gradients down to a global norm, if one is given."""
    if max_norm is None:
        return gradients
    return optax.clip_by_global_norm(max_norm).update(gradients, optax.EmptyState())[0]
