"""Functions with explicit gradient rules, which still work under every JAX transform.

Autodiff transposes a matmul into forms that are slow on a CPU. A `custom_vjp` could choose the
forms, but would forbid `jvp`, `jacfwd` and `hessian`. So the tangents go through a primitive that
has a custom transpose rule. The primitive occurs only under differentiation.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

Arrays = Sequence[jax.Array]
Binary = Callable[[jax.Array, jax.Array], jax.Array]


def linear(
    function: Callable[[Arrays, Arrays], jax.Array],
    transpose: Callable[[jax.Array, Arrays], Arrays],
    tangents: Arrays,
    others: Arrays,
) -> jax.Array:
    """`function(tangents, others)`, which is transposed as `transpose(cotangent, others)`."""
    result: jax.Array = _linear_p.bind(
        *tangents, *others, count=len(tangents), function=function, transpose=transpose
    )
    return result


def bilinear(function: Binary, left_gradient: Binary, right_gradient: Binary) -> Binary:
    """`function(left, right)`, with its two vector-Jacobian products.

    Args:
        function: Linear in each of its arguments.
        left_gradient: Maps the result's cotangent and `right` to the cotangent of `left`.
        right_gradient: Maps the result's cotangent and `left` to the cotangent of `right`.
    """
    wrapped = jax.custom_jvp(function)
    of_left = functools.partial(
        linear, lambda moving, fixed: function(*moving, *fixed), _as_transpose(left_gradient)
    )
    of_right = functools.partial(
        linear, lambda moving, fixed: function(*fixed, *moving), _as_transpose(right_gradient)
    )

    def jvp(primals: Arrays, tangents: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
        left, right = primals
        d_left, d_right = tangents
        terms = []
        if not isinstance(d_left, SymbolicZero):
            terms.append(of_left([d_left], [right]))
        if not isinstance(d_right, SymbolicZero):
            terms.append(of_right([d_right], [left]))
        return wrapped(left, right), sum(terms[1:], terms[0])

    wrapped.defjvp(jvp, symbolic_zeros=True)
    return lambda left, right: wrapped(*varying_alike([left, right]))


def varying_as(array: jax.Array, other: ArrayLike) -> jax.Array:
    """Marks `array` as varying over `other`'s mesh axes. Unlike `pcast`, it works under any map."""
    return array + jax.lax.full_like(other, 0, array.dtype, shape=())


def varying_alike(arrays: Arrays) -> Arrays:
    """Makes the arrays vary over the same mesh axes, as `shard_map` requires of cotangents."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return arrays
    widest = functools.reduce(varying_as, arrays)
    return [varying_as(array, widest) for array in arrays]


def jvp_through(function: Callable[..., Any], primals: Arrays, tangents: Sequence[Any]) -> Any:
    """A primitive's JVP rule: `jax.jvp` of a plain function, skipping symbolic zero tangents."""
    moving = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}

    def of_moving(given: dict[int, Any]) -> Any:
        return function(*(given.get(i, primal) for i, primal in enumerate(primals)))

    def as_symbolic(change: jax.Array) -> Any:
        return ad.Zero(jax.typeof(change)) if change.dtype == jax.float0 else change

    results, changes = jax.jvp(of_moving, [{i: primals[i] for i in moving}], [moving])
    return results, jax.tree.map(as_symbolic, changes)


def _as_transpose(gradient: Binary) -> Callable[[jax.Array, Arrays], Arrays]:
    return lambda cotangent, others: [gradient(cotangent, *others)]


def _apply(*operands: jax.Array, count: int, function: Any, transpose: Any) -> Any:
    return function(operands[:count], operands[count:])


def _abstract_eval(*operands: Any, count: int, function: Any, transpose: Any) -> Any:
    return jax.make_jaxpr(function)(operands[:count], operands[count:]).out_avals[0]


def _transpose(cotangent: Any, *operands: Any, count: int, function: Any, transpose: Any) -> Any:
    pulled = transpose(ad.instantiate_zeros(cotangent), operands[count:])
    pairs = zip(operands[:count], pulled, strict=True)
    wanted = [each if ad.is_undefined_primal(operand) else None for operand, each in pairs]
    return [*wanted, *(None for _ in operands[count:])]


def _jvp(primals: Arrays, tangents: Sequence[Any], **params: Any) -> Any:
    return jvp_through(functools.partial(_apply, **params), primals, tangents)


def _batched(
    operands: Arrays, axes: Sequence[Any], *, count: int, function: Any, transpose: Any
) -> tuple[jax.Array, int]:
    moving_axes, other_axes = tuple(axes[:count]), tuple(axes[count:])

    def batched_transpose(cotangent: jax.Array, others: Arrays) -> Arrays:
        pulled = jax.vmap(transpose, (0, other_axes))(cotangent, others)
        return [
            each.sum(axis=0) if axis is None else jnp.moveaxis(each, 0, axis)
            for each, axis in zip(pulled, moving_axes, strict=True)
        ]

    batched_function = jax.vmap(function, (moving_axes, other_axes))
    return linear(batched_function, batched_transpose, operands[:count], operands[count:]), 0


_linear_p = Primitive("linear_with_transpose")
_linear_p.def_impl(_apply)
_linear_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_linear_p, mlir.lower_fun(_apply, multiple_results=False))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batched
