"""Data parallelism: all that replicas of one run exchange passes through here.

Under `shard_map`, `pmap` or `vmap` with an axis named `REPLICA_AXIS`, these functions work over
that axis. Elsewhere there is one replica, and they add nothing to the program.
"""

import functools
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


def stacked(tree: PyTree) -> PyTree:
    """The arrays of all replicas, along a new first axis."""
    if not _is_mapped():
        return jax.tree.map(lambda leaf: leaf[None], tree)
    packing = Packing(tree)
    return jax.vmap(packing.unpack)(jax.lax.all_gather(packing.pack(tree), REPLICA_AXIS))


def value_and_grad(
    loss: Callable[[PyTree], Any], params: PyTree, *, has_aux: bool = False
) -> tuple[Any, PyTree]:
    """`jax.value_and_grad(loss)(params)`, with all that it returns averaged over the replicas."""
    # Where `shard_map` tracks what varies, it sums the gradient of what does not.
    if _is_mapped():
        params = jax.tree.map(functools.partial(_varying_as, other=index()), params)
    value, gradients = mean(jax.value_and_grad(loss, has_aux=has_aux)(params))
    return value, gradients


def varying_alike(first: jax.Array, second: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The same values, for a `custom_vjp`, whose arguments `shard_map` needs to vary alike."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return first, second
    return _varying_as(first, second), _varying_as(second, first)


def _is_mapped() -> bool:
    try:
        jax.lax.axis_size(REPLICA_AXIS)
    except NameError:
        return False
    return True


def _varying_as(array: jax.Array, other: ArrayLike) -> jax.Array:
    """A sum with 0, which unlike `pcast` works under every kind of map."""
    return array + jax.lax.full_like(other, 0, array.dtype, shape=())


def _reduce(collective: Callable[[PyTree, str], PyTree], tree: PyTree) -> PyTree:
    if not _is_mapped():
        return tree
    # Each array that travels by itself costs a round trip.
    packing = Packing(tree)
    return packing.unpack(collective(packing.pack(tree), REPLICA_AXIS))
