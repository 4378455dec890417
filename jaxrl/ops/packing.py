"""Pytrees as a few arrays, for programs that are called at every step.

A call costs some microseconds per array that goes in or out, and a run's state has over a hundred.
A random key costs more, since Python wraps it, so keys travel as their integers.
"""

import itertools
import math

import jax
import jax.numpy as jnp

from jaxrl.core.types import PyTree
from jaxrl.ops.trees import is_key

# Copying a larger array would cost more than passing it, and would undo a donation.
_LARGEST_PACKED = 8192


class Packing:
    """Joins the small leaves of pytrees like `like`, into one array for each dtype."""

    def __init__(self, like: PyTree) -> None:
        leaves, self._structure = jax.tree.flatten(like)
        self._key_dtypes = {i: leaf.dtype for i, leaf in enumerate(leaves) if is_key(leaf)}
        leaves = jax.tree.leaves(jax.eval_shape(with_key_data, like))
        self._shapes = [leaf.shape for leaf in leaves]
        groups: dict[object, list[int]] = {}
        for index, leaf in enumerate(leaves):
            is_packed = math.prod(leaf.shape) <= _LARGEST_PACKED
            groups.setdefault(leaf.dtype.name if is_packed else index, []).append(index)
        self._groups = list(groups.values())

    def pack(self, tree: PyTree) -> list[jax.Array]:
        """For use under `jit`, as is `unpack`."""
        leaves = jax.tree.leaves(with_key_data(tree))
        return [
            jnp.concatenate([leaves[i].ravel() for i in group]) if group[1:] else leaves[group[0]]
            for group in self._groups
        ]

    def unpack(self, packed: list[jax.Array]) -> PyTree:
        """The inverse of `pack`."""
        leaves = {}
        for group, array in zip(self._groups, packed, strict=True):
            ends = itertools.accumulate(math.prod(self._shapes[i]) for i in group[:-1])
            pieces = jnp.split(array, list(ends)) if group[1:] else [array]
            for index, piece in zip(group, pieces, strict=True):
                leaves[index] = piece.reshape(self._shapes[index])
        for index, dtype in self._key_dtypes.items():
            leaves[index] = jax.random.wrap_key_data(leaves[index], dtype=dtype)
        return jax.tree.unflatten(self._structure, [leaves[index] for index in sorted(leaves)])


def with_key_data(tree: PyTree) -> PyTree:
    """The pytree, with each random key replaced by its integers."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, tree)
