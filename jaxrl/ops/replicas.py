"""Data parallelism: all that replicas of one run exchange passes through here.

Under `shard_map`, `pmap` or `vmap` with an axis named `REPLICA_AXIS`, these functions work over
that axis. Elsewhere there is one replica, and they add nothing to the program.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxrl._platform.keys import part_of_draws
from jaxrl._platform.transposes import varying_as
from jaxrl.core.errors import InputError
from jaxrl.core.types import TD_ERROR, Key, Metrics, PyTree, has_row_errors
from jaxrl.ops.packing import Packing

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


def maximum(tree: PyTree) -> PyTree:
    """The maximum over the replicas."""
    return _reduce(jax.lax.pmax, tree)


def minimum(tree: PyTree) -> PyTree:
    """The minimum over the replicas."""
    return _reduce(jax.lax.pmin, tree)


def stacked(tree: PyTree) -> PyTree:
    """The arrays of all replicas, along a new first axis."""
    if not _is_mapped():
        return jax.tree.map(lambda leaf: leaf[None], tree)
    packing = Packing(tree)
    return jax.vmap(packing.unpack)(jax.lax.all_gather(packing.pack(tree), REPLICA_AXIS))


def grad(loss: Callable[[PyTree], Any], params: PyTree) -> tuple[PyTree, Metrics]:
    """`jax.grad(loss, has_aux=True)(params)`, averaged over the replicas.

    So are the metrics, except for a `td_error` with a value for each of a replica's rows.
    """
    # Where `shard_map` tracks what varies, it sums the gradient of what does not.
    if _is_mapped():
        params = jax.tree.map(functools.partial(varying_as, other=index()), params)
    gradients, metrics = jax.grad(loss, has_aux=True)(params)
    per_row = {TD_ERROR: metrics[TD_ERROR]} if has_row_errors(metrics) else {}
    shared = {name: value for name, value in metrics.items() if name not in per_row}
    gradients, shared = mean((gradients, shared))
    return gradients, shared | per_row


def _is_mapped() -> bool:
    try:
        jax.lax.axis_size(REPLICA_AXIS)
    except NameError:
        return False
    return True


def _reduce(collective: Callable[[PyTree, str], PyTree], tree: PyTree) -> PyTree:
    if not _is_mapped():
        return tree
    # Each array that travels by itself costs a round trip.
    packing = Packing(tree)
    return packing.unpack(collective(packing.pack(tree), REPLICA_AXIS))
