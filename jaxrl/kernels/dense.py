"""A stack of dense layers: plain matmuls, or on a CPU one call forward and one backward."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxrl._platform.precision import Precision, matmul
from jaxrl._platform.transposes import Arrays, Binary, bilinear, jvp_through, linear, varying_alike
from jaxrl.kernels import dense_plans, matmuls
from jaxrl.kernels.dense_plans import Batch, Indices
from jaxrl.kernels.graph import NoKernelError

# An `[in, out]` kernel and its bias.
Layer = tuple[jax.Array, jax.Array]


def apply_layers(
    x: jax.Array,
    layers: Sequence[Layer],
    activation: str,
    precision: Precision,
    use_kernel: bool = True,
) -> jax.Array:
    """Maps `[batch, in]` to `[batch, out]`, with `jax.nn`'s activation between the layers."""
    weights = list(itertools.chain.from_iterable(layers))
    if not (use_kernel and _suits_kernel([x, *weights], precision)):
        return _outputs(x, weights, activation, precision)[-1]
    if activation in dense_plans.ACTIVATIONS or len(layers) == 1:
        return _stack(activation, precision, *varying_alike([x, *weights]))
    hidden = getattr(jax.nn, activation)(apply_layers(x, layers[:1], activation, precision))
    return apply_layers(hidden, layers[1:], activation, precision)


def runs_on(precision: Precision, use_kernel: bool) -> str:
    """What runs the dense layers of the default networks, and why if the kernel has failed."""
    if not (use_kernel and _has_kernel(precision)):
        return "XLA"
    return f"XLA: {refusal()}" if refusal() else "kernel"


@functools.cache
def refusal() -> str | None:
    """Builds the kernel, or warns and says why it cannot be had."""
    try:
        matmuls.prepare(matmuls.strip())
    except NoKernelError as error:
        warnings.warn(f"XLA runs the dense layers, without a kernel: {error}", stacklevel=1)
        return str(error)
    return None


def _has_kernel(precision: Precision) -> bool:
    return jax.default_backend() == "cpu" and precision != "bfloat16"


def _suits_kernel(arrays: Arrays, precision: Precision) -> bool:
    if not _has_kernel(precision):
        return False
    # A kernel is opaque to XLA's partitioner.
    if jax.sharding.get_abstract_mesh().explicit_axes:
        return False
    if not all(isinstance(size, int) for array in arrays for size in array.shape):
        return False
    widths = [arrays[0].shape[1], *(len(bias) for bias in arrays[2::2])]
    is_float32 = all(array.dtype == jnp.float32 for array in arrays)
    return is_float32 and dense_plans.are_possible(len(arrays[0]), widths)


def _outputs(x: jax.Array, weights: Arrays, activation: str, precision: Precision) -> Arrays:
    """Those of every layer. `weights` has each kernel followed by its bias."""
    outputs = []
    for index in range(0, len(weights), 2):
        x = _product(precision)(x, weights[index]) + weights[index + 1][None]
        x = getattr(jax.nn, activation)(x) if index + 2 < len(weights) else x
        outputs.append(x)
    return outputs


@functools.cache
def _product(precision: Precision) -> Binary:
    """A layer's matmul. Left to autodiff, the gradients would multiply unrounded cotangents."""
    forward, of_x, of_kernel = (
        functools.partial(matmul, subscripts, precision=precision)
        for subscripts in ("bi,io->bo", "bo,io->bi", "bo,bi->io")
    )
    return bilinear(forward, of_x, of_kernel) if precision == "bfloat16" else forward


# The plain forms of the two operations, which `dense_plans` describes.


def _forward(x: jax.Array, *weights: jax.Array, activation: str, keeps_hidden: bool) -> Arrays:
    outputs = _outputs(x, weights, activation, None)
    return outputs if keeps_hidden else outputs[-1:]


def _backward(delta: jax.Array, *kept: jax.Array, activation: str, wanted: Indices) -> Arrays:
    inputs, transposed = _halves(kept)
    pulled = {}
    for layer in reversed(range(len(inputs))):
        pulled[1 + 2 * layer] = inputs[layer].T @ delta
        pulled[2 + 2 * layer] = delta.sum(axis=0)
        delta = delta @ transposed[layer]
        delta = _times_slope(delta, inputs[layer], activation) if layer else delta
    pulled[0] = delta
    return [pulled[index] for index in wanted]


def _times_slope(x: jax.Array, output: jax.Array, activation: str) -> jax.Array:
    return jnp.where(output > 0, x, 0.0) if activation == "relu" else x * (1 - output**2)


def _halves(arrays: Arrays) -> tuple[Arrays, Arrays]:
    return arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]


def _run(
    plain: Callable[..., Arrays], precision: Precision, *arrays: jax.Array, **static: Any
) -> Arrays:
    params = {"plain": plain, "precision": precision, "static": tuple(static.items())}
    results: Arrays = _matmuls_p.bind(*arrays, batch=(), **params)
    return results


# Differentiation.


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _stack(activation: str, precision: Precision, *arrays: jax.Array) -> jax.Array:
    return _run(_forward, precision, *arrays, activation=activation, keeps_hidden=False)[0]


def _stack_jvp(
    activation: str, precision: Precision, arrays: Arrays, tangents: Sequence[Any]
) -> Any:
    *hidden, output = _run(_forward, precision, *arrays, activation=activation, keeps_hidden=True)
    moving = tuple(i for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero))
    push, pull = _derivatives(activation, precision, moving)
    kept = [arrays[0], *hidden, *arrays[1::2]]
    return output, linear(push, pull, [tangents[index] for index in moving], kept)


_stack.defjvp(_stack_jvp, symbolic_zeros=True)


@functools.cache
def _derivatives(activation: str, precision: Precision, moving: Indices) -> tuple[Any, Any]:
    """The JVP and the VJP for the arrays at `moving`, given the layers' inputs and kernels."""

    def push(tangents: Arrays, kept: Arrays) -> jax.Array:
        given = dict(zip(moving, tangents, strict=True))
        change = given.get(0, jnp.zeros_like(kept[0]))
        for layer, (x, kernel) in enumerate(zip(*_halves(kept), strict=True)):
            change = (_times_slope(change, x, activation) if layer else change) @ kernel
            if 1 + 2 * layer in given:
                change += x @ given[1 + 2 * layer]
            if 2 + 2 * layer in given:
                change += given[2 + 2 * layer][None]
        return change

    def pull(cotangent: jax.Array, kept: Arrays) -> Arrays:
        inputs, kernels = _halves(kept)
        transposed = [kernel.T for kernel in kernels]
        arrays = cotangent, *inputs, *transposed
        return _run(_backward, precision, *arrays, activation=activation, wanted=moving)

    return push, pull


# One of the two operations. Every operand and result has the leading axes `batch`.
_matmuls_p = core.Primitive("matmuls")
_matmuls_p.multiple_results = True


def _as_plain(
    *arrays: jax.Array, batch: Batch, plain: Any, precision: Precision, static: Any
) -> Any:
    function = functools.partial(plain, **dict(static))
    for _ in batch:
        function = jax.vmap(function)
    with jax.default_matmul_precision(precision):
        return function(*arrays)


def _as_planned(
    *arrays: jax.Array, batch: Batch, plain: Any, precision: Precision, static: Any
) -> Any:
    plan: Any = dense_plans.forward if plain is _forward else dense_plans.backward
    return plan(arrays, batch, **dict(static))


@functools.lru_cache(maxsize=256)
def _result_types(*types: Any, **params: Any) -> Any:
    return jax.make_jaxpr(functools.partial(_as_plain, **params))(*types).out_avals


def _lower_for_cpu(context: Any, *arrays: Any, **params: Any) -> Any:
    # An exported program must run without jaxrl.
    is_exported = context.module_context.lowering_parameters.for_export
    is_plain = is_exported or not math.prod(params["batch"]) or refusal()
    return mlir.lower_fun(_as_plain if is_plain else _as_planned)(context, *arrays, **params)


def _batched(axis: Any, arrays: Arrays, dims: Sequence[Any], **params: Any) -> Any:
    if all(dim is None for dim in dims):
        results = _matmuls_p.bind(*arrays, **params)
        return results, [None] * len(results)
    # Where the weights are shared, XLA makes one large matmul of it.
    if dims[-1] is None or axis.explicit_mesh_axis:
        results = jax.vmap(functools.partial(_as_plain, **params), tuple(dims))(*arrays)
        return results, [0] * len(results)
    pairs = zip(arrays, dims, strict=True)
    arrays = [batching.bdim_at_front(array, dim, axis.size) for array, dim in pairs]
    results = _matmuls_p.bind(*arrays, **params | {"batch": (axis.size, *params["batch"])})
    return results, [0] * len(results)


def _jvp(arrays: Arrays, tangents: Sequence[Any], **params: Any) -> Any:
    return jvp_through(functools.partial(_as_plain, **params), arrays, tangents)


_matmuls_p.def_impl(_as_plain)
_matmuls_p.def_abstract_eval(_result_types)
batching.fancy_primitive_batchers[_matmuls_p] = _batched
ad.primitive_jvps[_matmuls_p] = _jvp
mlir.register_lowering(_matmuls_p, mlir.lower_fun(_as_plain))
mlir.register_lowering(_matmuls_p, _lower_for_cpu, "cpu")
