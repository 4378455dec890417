"""Elementwise operations on whole pytrees."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.types import PyTree


def select(mask: jax.Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    """Chooses between two pytrees whose leaves start with the axes of `mask`."""

    def choose(left: jax.Array, right: jax.Array) -> jax.Array:
        return jnp.where(mask.reshape(mask.shape + (1,) * (left.ndim - mask.ndim)), left, right)

    return jax.tree.map(choose, if_true, if_false)


def zero_unless(mask: jax.Array, tree: PyTree) -> PyTree:
    """Zeroes the rows where `mask` is false. It selects, because 0 * NaN is NaN."""
    return select(mask, tree, jax.tree.map(jnp.zeros_like, tree))


def finite_rows(tree: PyTree) -> jax.Array:
    """Says, along the first axis, whether all of a row's floats in all leaves are finite."""
    leaves = jax.tree.leaves(tree)
    floats = [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)]
    finite = [jnp.isfinite(leaf).all(axis=range(1, leaf.ndim)) for leaf in floats]
    return functools.reduce(jnp.logical_and, finite or [jnp.ones(len(leaves[0]), bool)])


def take(tree: PyTree, index: PyTree) -> PyTree:
    """Indexes every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def put_rows(tree: PyTree, index: tuple[jax.Array, ...], rows: PyTree, mask: jax.Array) -> PyTree:
    """Writes `rows` at distinct `[row]` indices into every leaf, except where `mask` is false."""

    def put(leaf: jax.Array, new: jax.Array) -> jax.Array:
        first = jnp.where(mask, index[0], len(leaf))
        return leaf.at[first, *index[1:]].set(new, mode="drop")

    return jax.tree.map(put, tree, rows)


def host_zeros(like: PyTree) -> PyTree:
    """NumPy zeros with the shapes and dtypes of `like`. Unlike JAX's, they compile nothing."""
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like)


def replace_rows(chosen: np.ndarray, new: PyTree, old: PyTree) -> PyTree:
    """`select` along the first axis in NumPy, for the rare changes made between chunks."""

    def choose(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.where(chosen.reshape(-1, *[1] * (left.ndim - 1)), left, right)

    return jax.tree.map(choose, new, old)


def is_key(leaf: Any) -> bool:
    """Whether an array, or its shape, is of random keys."""
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def named_leaves(tree: PyTree) -> dict[str, Any]:
    """The leaves, in order, by dotted paths such as `actor.params.Dense_0.bias`."""
    named = {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
    if len(named) < len(jax.tree.leaves(tree)):
        raise InputError("two parts of the state have one dotted path; use keys without dots")
    return named


def named_floats(tree: PyTree) -> dict[str, Any]:
    """The `named_leaves` that can be infinite or NaN."""
    leaves = named_leaves(tree).items()
    return {name: leaf for name, leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)}


def type_change(name: str, before: PyTree, after: PyTree) -> str | None:
    """The first difference that would keep a loop from carrying the tree `name`, in words."""
    if len({jax.tree.structure(before), jax.tree.structure(after)}) > 1:
        return f"changes the structure of its {name}"
    pairs = zip(jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True)
    for (path, old), new in pairs:
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            return (
                f"turns {name}{jax.tree_util.keystr(path)} from {old.dtype}{list(old.shape)} "
                f"into {new.dtype}{list(new.shape)}"
            )
    return None


def replace_leaves(tree: PyTree, named: Mapping[str, Any]) -> PyTree:
    """`tree` with those of its leaves that are `named` put in their place."""
    leaves = [named.get(name, leaf) for name, leaf in named_leaves(tree).items()]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def merge_leading_axes(tree: PyTree) -> PyTree:
    """Turns `[time, env, ...]` leaves into `[time * env, ...]`."""
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), tree)


def cast_like(tree: PyTree, model: PyTree) -> PyTree:
    """The tree's leaves in the dtypes and shapes of the model's."""
    return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype).reshape(like.shape), tree, model)
