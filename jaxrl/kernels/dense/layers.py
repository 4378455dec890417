"""A stack of dense layers: plain matmuls, or on a CPU one call forward and one backward."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxrl._platform.precision import Precision, matmul
from jaxrl._platform.transposes import Arrays, Binary, bilinear, linear, varying_alike
from jaxrl.kernels.dense import plans, primitive
from jaxrl.kernels.dense.matmuls import LAYER_NORM_EPSILON
from jaxrl.kernels.dense.plans import Indices, Kept, Stack, Weights

# An `[in, out]` kernel and its bias; then, with LayerNorm, its scale and its shift.
Layer = tuple[jax.Array, ...]


def apply_layers(
    x: jax.Array,
    layers: Sequence[Layer],
    activation: str,
    precision: Precision,
    use_kernel: bool = True,
) -> jax.Array:
    """Maps `[batch, in]` to `[batch, out]`, with `jax.nn`'s activation between the layers.

    Either all hidden layers have LayerNorm before their activation, or none.
    """
    stack = Stack(activation, layer_norm=len(layers[0]) > 2)
    weights = _flat(layers)
    widths = [x.shape[1], *(len(layer[1]) for layer in layers)]
    suits_kernel = use_kernel and primitive.can_take([x, *weights], precision)
    if not (suits_kernel and plans.are_possible(len(x), widths)):
        return _outputs(x, weights, stack, precision)[-1]
    if activation in plans.ACTIVATIONS or len(layers) == 1:
        return _stack(stack, precision, *varying_alike([x, *weights]))
    kernel, bias, *norm = layers[0]
    hidden = activate(apply_layers(x, [(kernel, bias)], activation, precision), norm, activation)
    return apply_layers(hidden, layers[1:], activation, precision)


def activate(x: jax.Array, norm: Arrays, activation: str) -> jax.Array:
    """Applies LayerNorm, if `norm` holds its scale and shift, and then the activation."""
    return _hidden_outputs(x, norm, activation)[-1]


def _flat(layers: Sequence[Sequence[Any]]) -> list[jax.Array]:
    return [part for layer in layers for part in layer if part is not None]


def _outputs(x: jax.Array, weights: Arrays, stack: Stack, precision: Precision) -> Arrays:
    """The outputs of every layer, in the order of `plans.forward`."""
    *hidden, last = stack.layers(Weights, weights)
    outputs = [x]
    for kernel, bias, *norm in hidden:
        x = _product(precision)(outputs[-1], kernel) + bias[None]
        outputs += _hidden_outputs(x, _flat([norm]), stack.activation)
    return [*outputs[1:], _product(precision)(outputs[-1], last.kernel) + last.bias[None]]


def _hidden_outputs(x: jax.Array, norm: Arrays, activation: str) -> Arrays:
    function = getattr(jax.nn, activation)
    if not norm:
        return [function(x)]
    scale, shift = norm
    mean = x.mean(axis=1, keepdims=True)
    variance = jnp.maximum(jnp.square(x).mean(axis=1, keepdims=True) - jnp.square(mean), 0.0)
    inverse_std = jax.lax.rsqrt(variance + LAYER_NORM_EPSILON)
    standardized = (x - mean) * inverse_std
    return [standardized, inverse_std, function(standardized * scale[None] + shift[None])]


@functools.cache
def _product(precision: Precision) -> Binary:
    """A layer's matmul. Left to autodiff, the gradients would multiply unrounded cotangents."""
    forward, of_x, of_kernel = (
        functools.partial(matmul, subscripts, precision=precision)
        for subscripts in ("bi,io->bo", "bo,io->bi", "bo,bi->io")
    )
    return bilinear(forward, of_x, of_kernel) if precision == "bfloat16" else forward


# Plain JAX versions of `plans.forward` and `plans.backward`.


def _forward(x: jax.Array, *weights: jax.Array, stack: Stack, keeps_hidden: bool) -> Arrays:
    outputs = _outputs(x, weights, stack, None)
    return outputs if keeps_hidden else outputs[-1:]


def _backward(delta: jax.Array, *kept: jax.Array, stack: Stack, wanted: Indices) -> Arrays:
    pulled = {}
    for index, layer in reversed(list(enumerate(stack.layers(Kept, kept)))):
        if layer.scale is not None:
            pulled[index, "scale"] = (delta * layer.standardized).sum(axis=0)
            pulled[index, "shift"] = delta.sum(axis=0)
            delta = _standardizing_jvp(delta * layer.scale[None], layer)
        pulled[index, "kernel"] = layer.input.T @ delta
        pulled[index, "bias"] = delta.sum(axis=0)
        delta = delta @ layer.kernel.T
        delta = _activation_vjp(delta, layer.input, stack.activation) if index else delta
    return [pulled[stack.locate(index)] if index else delta for index in wanted]


def _activation_vjp(x: jax.Array, output: jax.Array, activation: str) -> jax.Array:
    return jnp.where(output > 0, x, 0.0) if activation == "relu" else x * (1 - output**2)


def _standardizing_jvp(x: jax.Array, layer: Kept) -> jax.Array:
    """The JVP of standardising each row. The Jacobian is symmetric, so this is the VJP too."""
    along = (x * layer.standardized).mean(axis=1, keepdims=True)
    projected: jax.Array = x - x.mean(axis=1, keepdims=True) - layer.standardized * along
    return projected * jnp.asarray(layer.inverse_std)


_FORWARD = primitive.Computation(_forward, plans.forward)
_BACKWARD = primitive.Computation(_backward, plans.backward)

# Differentiation.


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _stack(stack: Stack, precision: Precision, *arrays: jax.Array) -> jax.Array:
    return _FORWARD.run(precision, *arrays, stack=stack, keeps_hidden=False)[0]


def _stack_jvp(stack: Stack, precision: Precision, arrays: Arrays, tangents: Sequence[Any]) -> Any:
    x, *weights = arrays
    outputs = iter(_FORWARD.run(precision, *arrays, stack=stack, keeps_hidden=True))
    kept = []
    for layer in stack.layers(Weights, weights):
        of_norm = () if layer.scale is None else (layer.scale, next(outputs), next(outputs))
        kept.append(Kept(x, layer.kernel, *of_norm))
        x = next(outputs)
    moving = tuple(i for i, each in enumerate(tangents) if not isinstance(each, SymbolicZero))
    push, pull = _derivatives(stack, precision, moving)
    return x, linear(push, pull, [tangents[index] for index in moving], _flat(kept))


_stack.defjvp(_stack_jvp, symbolic_zeros=True)


@functools.cache
def _derivatives(stack: Stack, precision: Precision, moving: Indices) -> tuple[Any, Any]:
    """The JVP and the VJP for the arrays at `moving`, given the layers' `Kept`."""

    def push(tangents: Arrays, kept: Arrays) -> jax.Array:
        given = {stack.locate(i): x for i, x in zip(moving, tangents, strict=True) if i}
        change = tangents[0] if 0 in moving else jnp.zeros_like(kept[0])
        for index, layer in enumerate(stack.layers(Kept, kept)):
            change = _activation_vjp(change, layer.input, stack.activation) if index else change
            change = change @ layer.kernel
            if (index, "kernel") in given:
                change += layer.input @ given[index, "kernel"]
            if (index, "bias") in given:
                change += given[index, "bias"][None]
            if layer.scale is not None:
                change = _standardizing_jvp(change, layer) * layer.scale[None]
            if (index, "scale") in given:
                change += layer.standardized * given[index, "scale"][None]
            if (index, "shift") in given:
                change += given[index, "shift"][None]
        return change

    def pull(cotangent: jax.Array, kept: Arrays) -> Arrays:
        return _BACKWARD.run(precision, cotangent, *kept, stack=stack, wanted=moving)

    return push, pull
