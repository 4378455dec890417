"""What a function's trace tells of it."""

from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import partial_eval

from jaxrl.core.types import PyTree


def used_inputs(function: Callable[..., Any], *arguments: PyTree) -> tuple[PyTree, ...]:
    """For each leaf of the arguments, whether any result may depend on it."""
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    _, used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    flags: tuple[PyTree, ...] = jax.tree.unflatten(jax.tree.structure(arguments), used)
    return flags
