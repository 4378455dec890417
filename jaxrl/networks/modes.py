"""The modes of networks with BatchNorm, dropout or other mutable variables.

Such a network's parameters are a dict with the further entry `COLLECTIONS`, so its statistics go
wherever its parameters do: into targets, checkpoints and exports. It runs deterministically, unless
that entry is `Marked` with another mode. Other networks have no such entry, and nothing here adds
to their programs.
"""

import uuid
from collections.abc import Callable
from typing import Any, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax.flatten_util import ravel_pytree

from jaxrl._platform.keys import key_for
from jaxrl._platform.transposes import varying_as
from jaxrl.core.types import Key, Metrics, PyTree
from jaxrl.networks.flags import DETERMINISTIC, EXPLORING, TRAINING, Mode, running_in
from jaxrl.ops import replicas
from jaxrl.ops.streams import AgentStream

COLLECTIONS = "flax_collections"

Tree = TypeVar("Tree")


class Marked(struct.PyTreeNode):
    """A network's mutable collections, with the mode that its calls run in.

    A loss returns no statistics, and may call its network under `vmap` or `scan`. So the statistics
    leave the loss as a cotangent, as Flax's float8 scales do.

    Attributes:
        collections: The values that every call starts from.
        mode: The mode of every call. Static.
        key: The dropout key.
        receiver: Zeros, whose gradient is the sum of all calls' changes, then the number of calls.
            If None, the changes are dropped.
        has_acting_outputs: Whether outputs are deterministic, with the mode's gradients. Static.
    """

    collections: dict[str, PyTree]
    mode: Mode = struct.field(pytree_node=False, default=DETERMINISTIC)
    key: Key | None = None
    receiver: jax.Array | None = None
    has_acting_outputs: bool = struct.field(pytree_node=False, default=False)

    def report(self, output: PyTree, moved: dict[str, PyTree]) -> PyTree:
        """`output`, with the collections' change to `moved` as the receiver's cotangent."""
        if self.receiver is None or not self.collections:
            return output
        change, _ = ravel_pytree(jax.tree.map(_change, self.collections, moved))
        counted = varying_as(jnp.append(change, 1).astype(jnp.float32), self.receiver)
        return _with_cotangent(output, self.receiver, jax.lax.stop_gradient(counted))


def has_modes(node: Any) -> bool:
    """Whether a node is the parameter dict of a network with modes."""
    return isinstance(node, dict) and COLLECTIONS in node


def any_has_modes(params: PyTree) -> bool:
    """Whether any network in a pytree has modes."""
    return any(map(has_modes, jax.tree.leaves(params, has_modes)))


def weights(params: PyTree) -> PyTree:
    """The trainable parameters of all networks, without their mutable collections."""

    def strip(node: Any) -> Any:
        return {x: node[x] for x in node if x != COLLECTIONS} if has_modes(node) else node

    return jax.tree.map(strip, params, is_leaf=has_modes)


def with_weights(params: PyTree, new: PyTree) -> PyTree:
    """`params` with `new` weights."""

    def merge(node: Any, new: Any) -> Any:
        return node | new if has_modes(node) else new

    return jax.tree.map(merge, params, new, is_leaf=has_modes)


def in_mode(mode: Mode, tree: Tree, key: Key | None = None) -> Tree:
    """Marks the networks in a pytree with a mode and a key each. Their statistics stay fixed."""

    def mark(index: int, entry: PyTree) -> Marked:
        collections = entry.collections if isinstance(entry, Marked) else entry
        return Marked(collections, mode, None if key is None else jax.random.fold_in(key, index))

    return _map_entries(mark, tree)


def for_acting(tree: Tree, key: Key, *, explore: bool) -> Tree:
    """Marks the networks in a pytree for `act`, where only exploring keeps explicit dropout."""
    if not (explore and any_has_modes(tree)):
        return tree
    return in_mode(EXPLORING, tree, AgentStream.EXPLORING_DROPOUT.of(key))


def with_acting_outputs(params: Tree) -> Tree:
    """Marks a loss's networks to give deterministic outputs, with training mode's gradients."""
    return _map_entries(lambda _, entry: entry.replace(has_acting_outputs=True), params)


def grad(
    loss: Callable[[PyTree], Any], params: PyTree, key: Key | None
) -> tuple[PyTree, Metrics, PyTree]:
    """`replicas.grad` of a loss whose networks run in training mode.

    Returns the gradients of the `weights`, the metrics, and `params` with the new statistics, which
    are averaged over all calls and replicas.
    """
    if not any_has_modes(params):
        return *replicas.grad(loss, params), params
    nodes = enumerate(jax.tree.leaves(params, has_modes))
    held = {index: node[COLLECTIONS] for index, node in nodes if has_modes(node)}
    flat = {index: ravel_pytree(jax.tree.map(_change, x, x)) for index, x in held.items()}

    def training_loss(inputs: tuple[PyTree, dict[int, jax.Array]]) -> Any:
        trained, receivers = inputs
        marked = in_mode(TRAINING, with_weights(params, trained), key)
        return loss(_map_entries(lambda index, x: x.replace(receiver=receivers[index]), marked))

    receivers = {i: jnp.zeros(len(zeros) + 1, jnp.float32) for i, (zeros, _) in flat.items()}
    (gradients, sums), metrics = replicas.grad(training_loss, (weights(params), receivers))

    def move(index: int, collections: PyTree) -> PyTree:
        _, unravel = flat[index]
        mean = sums[index][:-1] / jnp.maximum(sums[index][-1], 1)
        return jax.tree.map(_changed_by, collections, unravel(mean))

    return gradients, metrics, _map_entries(move, params)


def init(module: nn.Module, key: Key, *inputs: PyTree) -> tuple[PyTree, bool]:
    """A module's variables, and whether it or any submodule has a mode flag."""
    # A unique name makes `nn.jit` retrace its submodule, so that the flags in it are found.
    mutable = nn.DenyList(("intermediates", uuid.uuid4().hex))
    with running_in(DETERMINISTIC) as flags:
        variables = module.init(key, *inputs, mutable=mutable)
    return variables, bool(flags)


def apply(module: nn.Module, params: PyTree, *inputs: PyTree) -> tuple[Any, PyTree]:
    """The output in the mode that `params` are marked with, and the collections after the call."""
    held = params[COLLECTIONS]
    collections = held.collections if isinstance(held, Marked) else held
    variables = {"params": weights(params), **collections}

    def deterministic() -> Any:
        with running_in(DETERMINISTIC):
            return module.apply(variables, *inputs)

    if not isinstance(held, Marked):
        return deterministic(), collections
    # Flax falls back on the "params" RNG stream, whichever stream a layer asks for.
    rngs = None if held.key is None else {"params": key_for(module, held.key)}
    # `nn.jit` keeps a trace for each list of mutable names, and must not reuse another mode's.
    mutable = [*collections, f"jaxrl_{held.mode.name}"]
    with running_in(held.mode):
        output, moved = module.apply(variables, *inputs, rngs=rngs, mutable=mutable)
    if held.has_acting_outputs:
        output = jax.tree.map(_straight_through, deterministic(), output)
    return output, moved


def _straight_through(value: jax.Array, other: jax.Array) -> jax.Array:
    """The `value`, with the gradient of the `other`."""
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return value
    # A masked logit may be infinite.
    zeros = jnp.where(jnp.isfinite(other), other - jax.lax.stop_gradient(other), 0)
    return jax.lax.stop_gradient(value) + zeros


def _map_entries(function: Callable[[int, Any], Any], tree: Tree) -> Tree:
    """Replaces each network's `COLLECTIONS` entry by `function(index in the pytree, entry)`."""
    nodes, structure = jax.tree.flatten(tree, has_modes)
    for index, node in enumerate(nodes):
        if has_modes(node):
            nodes[index] = node | {COLLECTIONS: function(index, node[COLLECTIONS])}
    mapped: Tree = jax.tree.unflatten(structure, nodes)
    return mapped


def _change(old: jax.Array, new: jax.Array) -> jax.Array:
    """The difference in float32. Integers subtract first, so that a large counter stays exact."""
    dtype = old.dtype if jnp.issubdtype(old.dtype, jnp.floating) else jnp.int32
    return (jnp.asarray(new, dtype) - jnp.asarray(old, dtype)).astype(jnp.float32)


def _changed_by(old: jax.Array, change: jax.Array) -> jax.Array:
    if jnp.issubdtype(old.dtype, jnp.floating):
        return old + change.astype(old.dtype)
    return (old + jnp.round(change).astype(jnp.int32)).astype(old.dtype)


@jax.custom_vjp
def _with_cotangent(output: PyTree, receiver: jax.Array, cotangent: jax.Array) -> PyTree:
    return output


_with_cotangent.defvjp(
    lambda output, receiver, cotangent: (output, cotangent),
    lambda cotangent, of_output: (of_output, cotangent, None),
)
