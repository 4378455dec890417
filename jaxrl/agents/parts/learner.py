"""A network's parameters with their optimiser state, and the gradient step that moves them."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.typing import ArrayLike

from jaxrl.core.errors import InputError
from jaxrl.core.types import TD_ERROR, Key, Metrics, PyTree, has_row_errors
from jaxrl.networks import modes
from jaxrl.networks.modes import weights, with_weights

OptimizerFactory = Callable[[Any], optax.GradientTransformation]
Loss = Callable[[PyTree], tuple[jax.Array, Metrics]]
RateFactor = Callable[[Metrics], ArrayLike]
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


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """A gradient step: the mean over devices, clipping, weight decay, and then an optax transform.

    `Agent.make_optimizer` builds one from the agent's settings. Its numbers may be tracers.

    Attributes:
        learning_rate: The rate of this step.
        transform: A function from a learning rate to an optax transform.
        max_grad_norm: Clips the gradient's global norm.
        weight_decay: Adds this multiple of the weights to the clipped gradient.
    """

    learning_rate: ArrayLike
    transform: OptimizerFactory = optax.adam
    max_grad_norm: float | None = None
    weight_decay: float | None = None

    def init(self, params: PyTree) -> Learner:
        """The parameters with a new optimiser state."""
        return Learner(params, self.transform(self.learning_rate).init(weights(params)))

    def minimize(
        self,
        loss: Loss,
        learner: Learner,
        key: Key | None = None,
        rate_factor: RateFactor | None = None,
    ) -> tuple[Learner, Metrics]:
        """Takes one step, and returns the learner with any new batch statistics, and the metrics.

        Args:
            loss: Maps the parameters to a scalar loss and a dict of metrics.
            learner: From `init` or the last step.
            key: Draws the dropout, if a network has any.
            rate_factor: Maps the metrics of `loss` to a factor on the learning rate.
        """
        (learner,), metrics = minimize_jointly(
            lambda params: loss(*params), [self], [learner], key, rate_factor
        )
        return learner, metrics


def minimize_jointly(
    loss: Loss,
    optimizers: Sequence[Optimizer],
    learners: Sequence[Learner],
    key: Key | None,
    rate_factor: RateFactor | None,
) -> tuple[tuple[Learner, ...], Metrics]:
    """One step of several learners, whose parameters `loss` gets as a tuple.

    Their gradients are clipped together, by the first optimiser's `max_grad_norm`.
    """
    gradients, metrics, params = modes.grad(loss, tuple(each.params for each in learners), key)
    if (max_norm := optimizers[0].max_grad_norm) is not None:
        gradients = _clipped(gradients, max_norm)
    factor = rate_factor(metrics) if rate_factor else 1.0

    def descend(optimizer: Optimizer, learner: Learner, params: PyTree, grads: PyTree) -> Learner:
        if (decay := optimizer.weight_decay) is not None:
            grads = jax.tree.map(lambda grad, x: grad + decay * x, grads, weights(params))
        transform = optimizer.transform(factor * optimizer.learning_rate)
        return learner.replace(params=params).descend(grads, transform)

    return tuple(map(descend, optimizers, learners, params, gradients)), metrics


def _clipped(gradients: PyTree, max_norm: float) -> PyTree:
    """`optax.clip_by_global_norm`, with one sum over all arrays in place of a kernel for each."""
    flat = [
        x.ravel().astype(jnp.promote_types(x.dtype, "float32")) for x in jax.tree.leaves(gradients)
    ]
    norm = optax.tree.norm(jnp.concatenate(flat) if flat else jnp.zeros(0))
    factor = jnp.where(norm < max_norm, 1.0, max_norm / norm)
    return jax.tree.map(lambda x: x * factor.astype(x.dtype), gradients)


def mean_of(loss: Loss, weight: jax.Array | None, name: str | None) -> Loss:
    """The weighted mean of a scalar or `[batch]` loss, which it reports under any `name`."""

    def mean_loss(params: PyTree) -> tuple[jax.Array, Metrics]:
        value, metrics = loss(params)
        if jnp.ndim(value) > 1:
            raise InputError(f"a loss must be a scalar or [batch], not of the shape {value.shape}")
        if weight is not None:
            if jnp.shape(value) != weight.shape:
                raise InputError(
                    "importance weights need a loss for each row; return it without its mean"
                )
            value = weight * value
        elif jnp.ndim(value) and has_row_errors(metrics):
            metrics = {each: metrics[each] for each in metrics if each != TD_ERROR}
        value = jnp.mean(value)
        return value, metrics | ({name: value} if name else {})

    return mean_loss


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


def radam(learning_rate: ArrayLike, epsilon: ArrayLike) -> optax.GradientTransformation:
    """Rectified Adam (Liu et al. 2020, arXiv:1908.03265), with the steps of `optax.radam`.

    optax's takes the root of a negative number at first, which makes meta-gradients NaN.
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
