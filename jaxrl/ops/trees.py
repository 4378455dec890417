"""Elementwise operations on whole pytrees."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl.core.types import PyTree


def polyak(target: PyTree, online: PyTree, tau: ArrayLike) -> PyTree:
    """Moves a target network: tau * online + (1 - tau) * target."""
    return jax.tree.map(lambda old, new: tau * new + (1 - tau) * old, target, online)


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
    floats = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    finite = [jnp.isfinite(leaf).all(axis=range(1, leaf.ndim)) for leaf in floats]
    return functools.reduce(jnp.logical_and, finite)


def take(tree: PyTree, index: PyTree) -> PyTree:
    """Indexes every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def merge_leading_axes(tree: PyTree) -> PyTree:
    """Turns `[time, env, ...]` leaves into `[time * env, ...]`."""
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), tree)
