"""Branches that stay branches under `vmap`."""

from typing import Any

import jax


@jax.custom_batching.custom_vmap
def any_in_any_seed(flags: jax.Array) -> jax.Array:
    """`flags.any()` over every enclosing `vmap` too, so that a `cond` on it stays a branch.

    Only for work that does no harm where no flag asks for it.
    """
    return flags.any()


@any_in_any_seed.def_vmap
def _(axis_size: int, in_batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return any_in_any_seed(flags), False
