"""Matmul precision for networks and physics. Parameters, sums and results are float32."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp

# `None` is JAX's default: float32 on a CPU, TensorFloat-32 on a recent GPU, bfloat16 on a TPU.
Precision = Literal["bfloat16", "tensorfloat32", "float32"] | None


def rounded(operand: jax.Array, precision: Precision) -> jax.Array:
    """Casts to bfloat16 if asked, since a GPU takes JAX's name "bfloat16" for TensorFloat-32."""
    return operand.astype(jnp.bfloat16) if precision == "bfloat16" else operand


def matmul(subscripts: str, left: jax.Array, right: jax.Array, precision: Precision) -> jax.Array:
    """`einsum` of two arrays, at a precision."""
    kind = jnp.result_type(left, right)

    def product(*operands: jax.Array) -> jax.Array:
        operands = tuple(rounded(operand, precision) for operand in operands)
        return jnp.einsum(subscripts, *operands, precision=precision, preferred_element_type=kind)

    def on_cpu(*operands: jax.Array) -> jax.Array:
        """Emulates bfloat16 in float32: on a CPU, XLA runs only some forms of a bfloat16 matmul."""
        operands = tuple(jax.lax.reduce_precision(x.astype(kind), 8, 7) for x in operands)
        return jnp.einsum(subscripts, *operands)

    if precision != "bfloat16":
        return product(left, right)
    result: jax.Array = jax.lax.platform_dependent(left, right, cpu=on_cpu, default=product)
    return result


def at_full_precision(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs physics at the highest matmul precision. Accelerators would round to 10 or 7 bits."""

    @functools.wraps(function)
    def precise(*arguments: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*arguments)

    return precise
