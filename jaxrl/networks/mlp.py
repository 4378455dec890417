"""The dense layers of the default networks.

Inside them, activations are `[feature, batch]`. XLA's fast CPU kernel takes a matmul only if it
contracts the last axis of the left operand, and in this layout the gradient of the weights does.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl._platform.bilinear import Binary, bilinear
from jaxrl._platform.precision import Precision, matmul

Activation = Literal["relu", "tanh", "leaky_relu", "swish", "elu"]
HIDDEN_GAIN = math.sqrt(2)


class Style(NamedTuple):
    """What all layers of a network have in common.

    Attributes:
        activation: The name of the hidden layers' activation in `jax.nn`.
        layer_norm: Whether they are normalised before it (Ba et al. 2016, arXiv:1607.06450).
        precision: That of the matmuls.
    """

    activation: Activation = "relu"
    layer_norm: bool = False
    precision: Precision = None


def dense_layers(
    inputs: Sequence[jax.Array],
    hidden: tuple[int, ...],
    outputs: int,
    style: Style,
    output_gain: float | None,
    beside: Sequence[jax.Array] = (),
) -> jax.Array:
    """Within a compact module: joins `[batch, n]` inputs, and maps them to `[batch, outputs]`.

    The parameters are those of `nn.Dense` layers: `Dense_i` has an `[in, out]` kernel and a bias.

    Args:
        inputs: The features.
        hidden: The hidden layers' widths.
        outputs: The width of the last layer, which is linear.
        style: That of the layers.
        output_gain: If given, weights start orthogonal, with this gain in the last layer.
        beside: If given, a further `[batch, n]` input for each layer, the last included.
    """

    def entering(layer: int, x: jax.Array) -> jax.Array:
        return jnp.concatenate([x, beside[layer].T]) if beside else x

    # Folded into the first layer's matmuls, this transpose would cost them the fast kernel.
    x = jax.lax.optimization_barrier(jnp.concatenate([x.astype(jnp.float32).T for x in inputs]))
    hidden_gain = None if output_gain is None else HIDDEN_GAIN
    for layer, width in enumerate(hidden):
        x = Dense(width, hidden_gain, style.precision)(entering(layer, x))
        if style.layer_norm:
            x = nn.LayerNorm(reduction_axes=0, feature_axes=0)(x)
        x = getattr(jax.nn, style.activation)(x)
    return Dense(outputs, output_gain, style.precision)(entering(-1, x)).T


class MLP(nn.Module):
    """`dense_layers` with ReLUs, on any number of `[batch, n]` inputs."""

    hidden: tuple[int, ...]
    outputs: int

    @nn.compact
    def __call__(self, *inputs: jax.Array) -> jax.Array:
        return dense_layers(inputs, self.hidden, self.outputs, Style(), None)


def kernel_and_bias(
    layer: nn.Module, shape: tuple[int, ...], gain: float | None
) -> tuple[jax.Array, jax.Array]:
    """Declares a layer's parameters. With a gain they start orthogonal and zero, as PPO's do.

    Without one, both are uniform within 1/sqrt(fan-in), as in the authors' code of DDPG and TD3.
    """
    kernel_init: Callable[..., jax.Array]
    bias_init: Callable[..., jax.Array]
    if gain is None:
        kernel_init = bias_init = _symmetric_uniform(1 / math.sqrt(math.prod(shape[:-1])))
    else:
        kernel_init, bias_init = _orthogonal(gain), nn.initializers.zeros
    kernel = layer.param("kernel", kernel_init, shape, jnp.float32)
    return kernel, layer.param("bias", bias_init, shape[-1:], jnp.float32)


class Dense(nn.Module):
    """An affine layer from `[in, batch]` to `[width, batch]`."""

    width: int
    gain: float | None
    precision: Precision = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel, bias = kernel_and_bias(self, (len(x), self.width), self.gain)
        return _layer_matmul(self.precision)(kernel, x) + bias[:, None]


@functools.cache
def _layer_matmul(precision: Precision) -> Binary:
    """kernel.T @ x. Left to autodiff, one of a layer's three matmuls misses the fast kernel."""

    def forward(kernel: jax.Array, x: jax.Array) -> jax.Array:
        # The barrier keeps XLA from folding the transpose back into the matmul.
        return matmul("oi,ib->ob", jax.lax.optimization_barrier(kernel.T), x, precision)

    def kernel_gradient(cotangent: jax.Array, x: jax.Array) -> jax.Array:
        return matmul("ib,ob->io", x, cotangent, precision)

    def input_gradient(cotangent: jax.Array, kernel: jax.Array) -> jax.Array:
        return matmul("io,ob->ib", kernel, cotangent, precision)

    return bilinear(forward, kernel_gradient, input_gradient)


def _orthogonal(gain: float) -> Callable[..., jax.Array]:
    """Seed by seed: on a CPU, batched QR decompositions can wait for each other's threads."""

    def draw(key: jax.Array, shape: tuple[int, ...], dtype: jnp.dtype) -> jax.Array:
        one = functools.partial(nn.initializers.orthogonal(gain), shape=shape, dtype=dtype)
        kernel: jax.Array = jax.custom_batching.sequential_vmap(lambda key: one(key))(key)
        return kernel

    return draw


def _symmetric_uniform(bound: float) -> Callable[..., jax.Array]:
    return lambda key, shape, dtype: jax.random.uniform(key, shape, dtype, -bound, bound)
