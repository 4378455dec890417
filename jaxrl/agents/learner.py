"""A network's parameters with their optimiser state, and the one place where gradients apply."""

from collections.abc import Callable
from typing import Any, Self

import optax
from flax import struct

from jaxrl.core.types import PyTree

OptimizerFactory = Callable[[Any], optax.GradientTransformation]


class Learner(struct.PyTreeNode):
    """A network's `params` with their `optimizer_state`, as `Agent.init_learner` gives them.

    It holds arrays only. The optimiser is built for each step, so that its rate can be traced.
    """

    params: PyTree
    optimizer_state: optax.OptState

    def descend(self, gradients: PyTree, optimizer: optax.GradientTransformation) -> Self:
        """Takes one step of the optimiser."""
        updates, optimizer_state = optimizer.update(gradients, self.optimizer_state, self.params)
        params = optax.apply_updates(self.params, updates)
        return self.replace(params=params, optimizer_state=optimizer_state)


def clip_gradients(gradients: PyTree, max_norm: float | None) -> PyTree:
    """Scales gradients down to a global norm, if one is given."""
    if max_norm is None:
        return gradients
    return optax.clip_by_global_norm(max_norm).update(gradients, optax.EmptyState())[0]
