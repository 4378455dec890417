"""What a function's trace tells of it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from jaxrl.core.types import PyTree


def debugging_mode() -> str | None:
    """The name of an active debugging flag under which JAX runs primitives one by one, or None."""
    modes = "jax_debug_nans", "jax_debug_infs", "jax_disable_jit"
    return next((mode for mode in modes if jax.config.values[mode]), None)


def trace_closed(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, list[Any], Any]:
    """A closed jaxpr without tracers, its operands, and the tree structure of its results."""
    leaves, structure = jax.tree.flatten((args, kwargs))

    def on_leaves(*leaves: Any) -> Any:
        args, kwargs = jax.tree.unflatten(structure, leaves)
        return function(*args, **kwargs)

    program, shapes = jax.make_jaxpr(on_leaves, return_shape=True)(*leaves)
    traced = {i: x for i, x in enumerate(program.consts) if isinstance(x, jax.core.Tracer)}
    if not traced:
        return program, leaves, jax.tree.structure(shapes)

    def run(given: dict[int, Any], *operands: Any) -> Any:
        constants = [given.get(i, x) for i, x in enumerate(program.consts)]
        return jax.core.eval_jaxpr(program.jaxpr, constants, *operands)

    closed = jax.make_jaxpr(run)(traced, *leaves)
    return closed, [*traced.values(), *leaves], jax.tree.structure(shapes)


def expanded(program: Any) -> Any:
    """A closed jaxpr with JAX's high-level primitives written out in those that XLA knows.

    From JAX 0.12 on, `jnp.insert`, `jnp.searchsorted` and others trace to such primitives.
    """
    if not program.jaxpr.is_high:
        return program
    return jax.jit(core.jaxpr_as_fun(program)).trace(*program.in_avals).lojax.jaxpr


def has_primitive(jaxpr: Any, names: Collection[str]) -> bool:
    """Whether a jaxpr has one of these primitives at any depth, a kernel's included."""
    for equation in jaxpr.eqns:
        inner = list(core.jaxprs_in_params(equation.params))
        if equation.primitive.name == "fused":
            inner.append(equation.params["program"].jaxpr.jaxpr)
        if equation.primitive.name in names or any(has_primitive(x, names) for x in inner):
            return True
    return False


def used_inputs(function: Callable[..., Any], *arguments: PyTree) -> tuple[PyTree, ...]:
    """For each leaf of the arguments, whether any result may depend on it."""
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    _, used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    flags: tuple[PyTree, ...] = jax.tree.unflatten(jax.tree.structure(arguments), used)
    return flags
