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
_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}
_LAYER_FLAGS = {nn.BatchNorm: "use_running_average", nn.Dropout: "deterministic"}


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
    """A module's variables, and whether it has a flag for its mode or a layer that needs one."""
    module, flags = _in_mode(module, training=False)
    layers = _LayerModes(training=False)
    with nn.intercept_methods(layers):
        variables = module.init(key, *inputs, **flags)
    return variables, bool(flags or _fields(module) or layers.were_met)


def infer(module: nn.Module, variables: PyTree, *inputs: PyTree) -> Any:
    """The output in inference mode."""
    module, flags = _in_mode(module, training=False)
    with nn.intercept_methods(_LayerModes(training=False)):
        return module.apply(variables, *inputs, **flags)


def train(module: nn.Module, variables: PyTree, key: Key | None, *inputs: PyTree) -> Any:
    """The output in training mode, and the collections after it."""
    module, flags = _in_mode(module, training=True)
    # Flax falls back on this stream, whichever a layer asks for.
    rngs = None if key is None else {"params": key_for(module, key)}
    mutable = [name for name in variables if name != "params"]
    with nn.intercept_methods(_LayerModes(training=True)):
        return module.apply(variables, *inputs, rngs=rngs, mutable=mutable, **flags)


def mode_arguments(function: Callable[..., Any], *, training: bool) -> dict[str, Any]:
    """The keyword arguments by which a `__call__` takes its mode."""
    names = inspect.signature(function).parameters
    return {name: value == training for name, value in _FLAGS.items() if name in names}


def _fields(module: nn.Module) -> list[str]:
    return [name for name in _FLAGS if name in module.__dataclass_fields__]


def _in_mode(module: nn.Module, *, training: bool) -> tuple[nn.Module, dict[str, Any]]:
    """A module takes its mode as an argument, or else as an attribute."""
    flags = mode_arguments(module.__call__, training=training)
    fields: dict[str, Any] = {
        name: _FLAGS[name] == training for name in _fields(module) if name not in flags
    }
    return module.clone(**fields) if fields else module, flags


class _LayerModes:
    """Sets the mode of Flax's BatchNorm and Dropout, as in an `nn.Sequential`, which has no flag.

    A layer that is written to be in inference mode stays so. BatchNorm pools over the replicas.
    """

    def __init__(self, *, training: bool) -> None:
        self._training = training
        self.were_met = False

    def __call__(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        flag = _LAYER_FLAGS.get(type(layer))
        if flag is None or context.method_name != "__call__":
            return method(*args, **kwargs)
        self.were_met = True
        arguments = inspect.signature(type(layer).__call__).bind(layer, *args, **kwargs).arguments
        del arguments["self"]
        is_frozen = bool(arguments.pop(flag, None) or getattr(layer, flag))
        changes: dict[str, Any] = {flag: is_frozen or not self._training}
        if isinstance(layer, nn.BatchNorm) and replicas.count() > 1:
            changes["axis_name"] = replicas.REPLICA_AXIS
        before = {name: getattr(layer, name) for name in changes}
        vars(layer).update(changes)
        try:
            return method(**arguments)
        finally:
            vars(layer).update(before)


def _map_networks(function: Callable[[PyTree], PyTree], params: PyTree) -> PyTree:
    return jax.tree.map(lambda x: function(x) if has_modes(x) else x, params, is_leaf=has_modes)


@jax.custom_vjp
def _with_cotangent(output: PyTree, receiver: jax.Array, cotangent: jax.Array) -> PyTree:
    return output


_with_cotangent.defvjp(
    lambda output, receiver, cotangent: (output, cotangent),
    lambda cotangent, of_output: (of_output, cotangent, None),
)
