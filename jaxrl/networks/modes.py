"""Training and inference mode, for networks with BatchNorm, dropout or other mutable variables.

Such a network's parameters are a dict with the further entry `COLLECTIONS`, so its statistics go
wherever its parameters do: into targets, checkpoints and exports. Within `grad`, that entry is a
`Training`. Other networks have no such entry, and nothing here adds to their programs.
"""

import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax.flatten_util import ravel_pytree

from jaxrl._platform.keys import key_for
from jaxrl._platform.transposes import varying_as
from jaxrl.core.types import Key, Metrics, PyTree
from jaxrl.ops import replicas

COLLECTIONS = "flax_collections"
# The names under which modules take their mode, with the value that means training.
FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


class Training(struct.PyTreeNode):
    """A network's mutable collections while it trains.

    A loss returns no statistics, and may call its network under `vmap` or `scan`. So they leave it
    as a cotangent, as Flax's float8 scales do.

    Attributes:
        collections: Their values before the gradient step.
        key: Draws the dropout.
        receiver: Zeros, whose gradient is the sum of all calls' changes, then the number of calls.
    """

    collections: dict[str, PyTree]
    key: Key | None = None
    receiver: jax.Array | None = None

    def report(self, output: PyTree, moved: dict[str, PyTree]) -> PyTree:
        """The `output` of a call that has left the collections at `moved`."""
        if self.receiver is None or not self.collections:
            return output
        change = ravel_pytree(moved)[0] - ravel_pytree(self.collections)[0]
        counted = varying_as(jnp.append(change, 1).astype(jnp.float32), self.receiver)
        return _with_cotangent(output, self.receiver, jax.lax.stop_gradient(counted))


def has_modes(node: Any) -> bool:
    """Says whether this is the dict of such a network's parameters."""
    return isinstance(node, dict) and COLLECTIONS in node


def any_has_modes(params: PyTree) -> bool:
    """Says whether any of the networks in a pytree has modes."""
    return any(map(has_modes, jax.tree.leaves(params, has_modes)))


def weights(params: PyTree) -> PyTree:
    """What an optimiser changes: the parameters of all networks, without their collections."""
    return _map_networks(lambda node: {x: node[x] for x in node if x != COLLECTIONS}, params)


def with_weights(params: PyTree, new: PyTree) -> PyTree:
    """`params` with `new` weights."""

    def merge(node: Any, new: Any) -> Any:
        return node | new if has_modes(node) else new

    return jax.tree.map(merge, params, new, is_leaf=has_modes)


def in_training_mode(params: PyTree, key: Key | None = None) -> PyTree:
    """For calls on batch statistics that leave the running ones alone."""
    return _map_networks(lambda x: x | {COLLECTIONS: Training(x[COLLECTIONS], key)}, params)


def grad(
    loss: Callable[[PyTree], Any], params: PyTree, key: Key | None
) -> tuple[PyTree, Metrics, PyTree]:
    """`replicas.grad` of a loss whose networks run in training mode.

    Returns the gradients of the `weights`, the metrics, and `params` with the new statistics. Those
    are the mean over all calls and replicas.
    """
    if not any_has_modes(params):
        return *replicas.grad(loss, params), params
    nodes, structure = jax.tree.flatten(params, has_modes)
    held = {index: node[COLLECTIONS] for index, node in enumerate(nodes) if has_modes(node)}
    flat = {index: ravel_pytree(collections) for index, collections in held.items()}

    def with_entries(entries: dict[int, Any]) -> PyTree:
        changed = [x | {COLLECTIONS: entries[i]} if i in held else x for i, x in enumerate(nodes)]
        return jax.tree.unflatten(structure, changed)

    def training_loss(inputs: tuple[PyTree, dict[int, jax.Array]]) -> Any:
        trained, receivers = inputs
        entries = {
            index: Training(held[index], None if key is None else jax.random.fold_in(key, index), x)
            for index, x in receivers.items()
        }
        return loss(with_weights(with_entries(entries), trained))

    receivers = {i: jnp.zeros(len(values) + 1, jnp.float32) for i, (values, _) in flat.items()}
    (gradients, sums), metrics = replicas.grad(training_loss, (weights(params), receivers))
    moved = {}
    for index, (values, unravel) in flat.items():
        change = sums[index][:-1] / jnp.maximum(sums[index][-1], 1)
        moved[index] = unravel(values + change.astype(values.dtype))
    return gradients, metrics, with_entries(moved)


def init(module: nn.Module, key: Key, *inputs: PyTree) -> tuple[PyTree, bool]:
    """A module's variables, and whether it or any part of it has a flag for its mode."""
    mode = _Mode(training=False)
    with nn.intercept_methods(mode):
        variables = mode.given_to(module).init(key, *inputs)
    return variables, mode.is_used


def infer(module: nn.Module, variables: PyTree, *inputs: PyTree) -> Any:
    """The output in inference mode."""
    mode = _Mode(training=False)
    with nn.intercept_methods(mode):
        return mode.given_to(module).apply(variables, *inputs)


def train(module: nn.Module, variables: PyTree, key: Key | None, *inputs: PyTree) -> Any:
    """The output in training mode, and the collections after it."""
    mode = _Mode(training=True)
    # Flax falls back on this stream, whichever a layer asks for.
    rngs = None if key is None else {"params": key_for(module, key)}
    mutable = [name for name in variables if name != "params"]
    with nn.intercept_methods(mode):
        return mode.given_to(module).apply(variables, *inputs, rngs=rngs, mutable=mutable)


class _Mode:
    """Sets the flags of every module that is called, since an `nn.Sequential` passes none on.

    A part that its caller has put in inference mode stays so. BatchNorm pools over the replicas.
    """

    def __init__(self, *, training: bool) -> None:
        self._flags = {name: value == training for name, value in FLAGS.items()}
        self.is_used = False

    def given_to(self, module: nn.Module) -> nn.Module:
        """The outermost module has no caller, so its attributes always follow the mode."""
        fields: dict[str, Any] = {
            name: value
            for name, value in self._flags.items()
            if name in module.__dataclass_fields__
        }
        return module.clone(**fields) if fields else module

    def __call__(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if module.scope is None or context.method_name not in ("setup", "__call__"):
            return method(*args, **kwargs)
        # A bound module is a copy that lasts for this call.
        attributes = vars(module)
        if isinstance(module, nn.BatchNorm) and replicas.count() > 1:
            attributes["axis_name"] = replicas.REPLICA_AXIS
        signature = inspect.signature(type(module).__call__ if callable(module) else lambda: None)
        is_call = context.method_name == "__call__"
        call = signature.bind_partial(module, *args, **kwargs) if is_call else None
        for name, wanted in self._flags.items():
            field = module.__dataclass_fields__.get(name)
            is_argument = name in signature.parameters
            self.is_used |= is_argument or field is not None
            if field is not None and not (is_argument and attributes[name] is None):
                if attributes[name] == field.default or attributes[name] == FLAGS[name]:
                    attributes[name] = wanted
            elif (
                is_argument and call is not None and call.arguments.get(name) in (None, FLAGS[name])
            ):
                call.arguments[name] = wanted
        return method(*args, **kwargs) if call is None else method(*call.args[1:], **call.kwargs)


def _map_networks(function: Callable[[PyTree], PyTree], params: PyTree) -> PyTree:
    return jax.tree.map(lambda x: function(x) if has_modes(x) else x, params, is_leaf=has_modes)


@jax.custom_vjp
def _with_cotangent(output: PyTree, receiver: jax.Array, cotangent: jax.Array) -> PyTree:
    return output


_with_cotangent.defvjp(
    lambda output, receiver, cotangent: (output, cotangent),
    lambda cotangent, of_output: (of_output, cotangent, None),
)
