"""Data parallelism: all that replicas of one run exchange passes through here.

Under `shard_map`, `pmap` or `vmap` with an axis named `REPLICA_AXIS`, these functions work over
that axis. Elsewhere there is one replica, and they add nothing to the program.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxrl.core.errors import InputError
from jaxrl.core.types import Key, PyTree
from jaxrl.ops.packing import Packing
from jaxrl.ops.random import part_of_draws

REPLICA_AXIS = "jaxrl_replica"


def count() -> int:
    """How many replicas there are."""
    return jax.lax.axis_size(REPLICA_AXIS) if _is_mapped() else 1


def index() -> ArrayLike:
    """Which of them this is."""
    return jax.lax.axis_index(REPLICA_AXIS) if _is_mapped() else 0


def share(name: str, size: int) -> int:
    """A replica's part of the setting `name`, which is a total over all of them."""
    if size % count():
        raise InputError(
            f"{name}={size} is a total over the {count()} devices of a run with one seed; make it "
            "a multiple of that, or change devices"
        )
    return size // count()


def own(key: Key) -> Key:
    """From a key that all replicas have, one that draws this replica's rows of a joined draw."""
    return part_of_draws(key, index()) if _is_mapped() else key


def total(tree: PyTree) -> PyTree:
    """The sum over the replicas."""
    return _reduce(jax.lax.psum, tree)


def mean(tree: PyTree) -> PyTree:
    """The mean over the replicas."""
    return _reduce(jax.lax.pmean, tree)


def most(tree: PyTree) -> PyTree:
    """The maximum over the replicas."""
    return _reduce(jax.lax.pmax, tree)


def joined(tree: PyTree) -> PyTree:
    """The rows of all replicas, in their order."""
    return jax.lax.all_gather(tree, REPLICA_AXIS, tiled=True) if _is_mapped() else tree


def value_and_grad(
    loss: Callable[[PyTree], Any], params: PyTree, *, has_aux: bool = False
) -> tuple[Any, PyTree]:
    """`jax.value_and_grad(loss)(params)`, with all that it returns averaged over the replicas."""
    # Where `shard_map` tracks what varies, it sums the gradient of what does not.
    params = jax.tree.map(_as_varying, params) if _is_mapped() else params
    value, gradients = mean(jax.value_and_grad(loss, has_aux=has_aux)(params))
    return value, gradients


def _is_mapped() -> bool:
    try:
        jax.lax.axis_size(REPLICA_AXIS)
    except NameError:
        return False
    return True


def _as_varying(leaf: jax.Array) -> jax.Array:
    """A sum with something that varies, which unlike `pcast` works under every kind of map."""
    return leaf + (0 * jax.lax.axis_index(REPLICA_AXIS)).astype(leaf.dtype)


def _reduce(collective: Callable[[PyTree, str], PyTree], tree: PyTree) -> PyTree:
    if not _is_mapped():
        return tree
    # Each array that travels by itself costs a round trip.
    packing = Packing(tree)
    return packing.unpack(collective(packing.pack(tree), REPLICA_AXIS))
