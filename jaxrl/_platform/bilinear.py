"""Bilinear functions whose gradients are written out, and which every JAX transform still takes.

Autodiff transposes a matmul into forms that XLA's fast CPU kernel does not take. A `custom_vjp`
could choose the forms, but would forbid `jvp`, `jacfwd` and `hessian`. So the tangents go through
a primitive that is transposed as we say. It occurs only under differentiation.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

Binary = Callable[[jax.Array, jax.Array], jax.Array]


def bilinear(function: Binary, left_gradient: Binary, right_gradient: Binary) -> Binary:
    """`function(left, right)`, with its two vector-Jacobian products.

    Args:
        function: Linear in each of its arguments.
        left_gradient: Maps the result's cotangent and `right` to the cotangent of `left`.
        right_gradient: Maps the result's cotangent and `left` to the cotangent of `right`.
    """
    wrapped = jax.custom_jvp(function)

    def swapped(right: jax.Array, left: jax.Array) -> jax.Array:
        return function(left, right)

    def jvp(primals: Sequence[jax.Array], tangents: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
        left, right = primals
        d_left, d_right = tangents
        terms = []
        if not isinstance(d_left, SymbolicZero):
            terms.append(_linear_p.bind(d_left, right, function=function, transpose=left_gradient))
        if not isinstance(d_right, SymbolicZero):
            terms.append(_linear_p.bind(d_right, left, function=swapped, transpose=right_gradient))
        return wrapped(left, right), sum(terms[1:], terms[0])

    wrapped.defjvp(jvp, symbolic_zeros=True)

    def apply(left: jax.Array, right: jax.Array) -> jax.Array:
        # Under `shard_map`, a cotangent must vary over the same axes as its primal.
        if jax.sharding.get_abstract_mesh().manual_axes:
            return wrapped(varying_as(left, right), varying_as(right, left))
        return wrapped(left, right)

    return apply


def varying_as(array: jax.Array, other: ArrayLike) -> jax.Array:
    """Marks `array` as varying over `other`'s mesh axes. Unlike `pcast`, it works under any map."""
    return array + jax.lax.full_like(other, 0, array.dtype, shape=())


def _apply(x: jax.Array, other: jax.Array, *, function: Binary, transpose: Binary) -> jax.Array:
    return function(x, other)


def _abstract_eval(x: Any, other: Any, *, function: Binary, transpose: Binary) -> Any:
    return jax.make_jaxpr(function)(x, other).out_avals[0]


def _transpose(
    cotangent: Any, x: Any, other: Any, *, function: Binary, transpose: Binary
) -> list[Any]:
    return [transpose(ad.instantiate_zeros(cotangent), other), None]


def _jvp_of_x(tangent: jax.Array, x: jax.Array, other: jax.Array, **functions: Binary) -> Any:
    return _linear_p.bind(tangent, other, **functions)


def _jvp_of_other(
    tangent: jax.Array, x: jax.Array, other: jax.Array, *, function: Binary, transpose: Binary
) -> jax.Array:
    return function(x, tangent)


def _batched(
    operands: Sequence[jax.Array], axes: Sequence[Any], *, function: Binary, transpose: Binary
) -> tuple[jax.Array, int]:
    x_axis, other_axis = axes

    def batched_transpose(cotangent: jax.Array, other: jax.Array) -> jax.Array:
        each = jax.vmap(transpose, (0, other_axis), x_axis or 0)(cotangent, other)
        return each.sum(axis=0) if x_axis is None else each

    batched_function = jax.vmap(function, (x_axis, other_axis))
    return _linear_p.bind(*operands, function=batched_function, transpose=batched_transpose), 0


# `function(x, other)`, seen as linear in x.
_linear_p = Primitive("linear_with_transpose")
_linear_p.def_impl(_apply)
_linear_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_linear_p, mlir.lower_fun(_apply, multiple_results=False))
ad.defjvp(_linear_p, _jvp_of_x, _jvp_of_other)
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batched
