"""Branches and sums that stay quick under `vmap`, and in a kernel's lanes."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl.ops.trees import host_zeros, select


@jax.custom_batching.custom_vmap
def any_in_any_seed(flags: jax.Array) -> jax.Array:
    """`flags.any()` over every enclosing `vmap` too, so that a `cond` on it stays a branch.

    Only for work that does no harm where no flag asks for it.
    """
    return flags.any()


@any_in_any_seed.def_vmap
def _(axis_size: int, in_batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return any_in_any_seed(flags), False


def without_seed_axis(function: Callable[..., Any]) -> Callable[..., Any]:
    """For use under a `vmap` over one seed: `function` runs on arrays without that axis.

    On a CPU, XLA sums a product some twenty times slower if its first axis has length 1. That is
    the gradient of every normalisation layer's scale. The result has no reverse-mode gradient.
    """
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def _(axis_size: int, in_batched: Any, *arguments: Any) -> Any:
        alone = jax.tree.map(
            lambda is_batched, x: jax.lax.squeeze(x, [0]) if is_batched else x,
            tuple(in_batched),
            arguments,
        )
        results = jax.tree.map(lambda x: jax.lax.expand_dims(x, [0]), function(*alone))
        return results, jax.tree.map(lambda _: True, results)

    return wrapped


def call_if(is_needed: jax.Array, function: Callable[..., Any], *arguments: Any) -> Any:
    """The function's result, or zeros. A kernel skips the call if none of its lanes needs it."""
    zeros = host_zeros(jax.eval_shape(function, *arguments))
    return jax.lax.cond(is_needed, function, lambda *_: zeros, *arguments)


def map_where(is_needed: jax.Array, function: Callable[[jax.Array], Any], otherwise: Any) -> Any:
    """`otherwise`, a pytree of `[item, ...]`, with `function(index)` for each item that is needed.

    In a kernel, the code exists once, and each lane works through its own items. So the loop is
    only as long as the longest lane's list.
    """
    places = np.arange(len(is_needed))

    def take_next(carried: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        waiting, results = carried
        index = waiting.argmax()
        is_it = places == index
        rows = jax.tree.map(lambda x: x[None], function(index))
        return waiting & ~is_it, select(is_it, rows, results)

    return jax.lax.while_loop(lambda x: x[0].any(), take_next, (is_needed, otherwise))[1]
