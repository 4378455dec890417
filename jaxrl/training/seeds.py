"""Runs a function of one seed's state on the stacked states of many."""

from collections.abc import Callable
from typing import Any

import jax

from jaxrl.core.counters import Lockstep
from jaxrl.core.types import PyTree
from jaxrl.ops.trees import take


def over_seeds(function: Callable[..., PyTree], *stacked: PyTree, may_copy: bool = False) -> PyTree:
    """`vmap(function)(*stacked)`, except that `Lockstep` parts stay unbatched inside.

    Every leaf of the arguments and of the result starts with the axis `[seed]`. With `may_copy`, a
    single seed goes without that axis: it is quicker to trace, but XLA may copy a donated array.
    """
    if may_copy and all(len(leaf) == 1 for leaf in jax.tree.leaves(stacked)):
        # Batching traces every loop several times over, which takes seconds with a simulator.
        alone = function(*jax.tree.map(lambda leaf: jax.lax.squeeze(leaf, [0]), stacked))
        return jax.tree.map(lambda leaf: jax.lax.expand_dims(leaf, [0]), alone)

    def is_shared(node: Any) -> bool:
        return isinstance(node, Lockstep)

    axes = jax.tree.map(lambda node: None if is_shared(node) else 0, stacked, is_leaf=is_shared)
    arguments = jax.tree.map(
        lambda node: take(node, 0) if is_shared(node) else node, stacked, is_leaf=is_shared
    )
    return jax.vmap(function, axes)(*arguments)
