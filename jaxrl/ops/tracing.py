"""What a function's trace tells of it."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from jaxrl.core.types import PyTree


def expanded(program: Any) -> Any:
    """A closed jaxpr with JAX's high-level primitives written out in those that XLA knows.

    From JAX 0.12 on, `jnp.insert`, `jnp.searchsorted` and others trace to such primitives.
    """
    if not program.jaxpr.is_high:
        return program
    return jax.jit(core.jaxpr_as_fun(program)).trace(*program.in_avals).lojax.jaxpr


def used_inputs(function: Callable[..., Any], *arguments: PyTree) -> tuple[PyTree, ...]:
    """For each leaf of the arguments, whether any result may depend on it."""
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    _, used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    flags: tuple[PyTree, ...] = jax.tree.unflatten(jax.tree.structure(arguments), used)
    return flags
