"""The dense layers of the default networks.

Inside them, activations are `[feature, batch]`. XLA's quick CPU kernel takes a product only if it
contracts the last axis of the left operand, and in this layout the gradient of the weights does.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.ops.replicas import varying_alike

Activation = Literal["relu", "tanh", "leaky_relu", "swish", "elu"]
HIDDEN_GAIN = math.sqrt(2)


def dense_layers(
    inputs: Sequence[jax.Array],
    hidden: tuple[int, ...],
    outputs: int,
    activation: Activation,
    output_gain: float | None,
    beside: Sequence[jax.Array] = (),
) -> jax.Array:
    """Within a compact module: joins `[batch, n]` inputs, and maps them to `[batch, outputs]`.

    The parameters are those of `nn.Dense` layers: `Dense_i` has an `[in, out]` kernel and a bias.

    Args:
        inputs: The features.
        hidden: The hidden layers' widths.
        outputs: The width of the last layer, which is linear.
        activation: The name of the hidden layers' activation in `jax.nn`.
        output_gain: If given, weights start orthogonal, with this gain in the last layer.
        beside: If given, a further `[batch, n]` input for each layer, the last included.
    """

    def entering(layer: int, x: jax.Array) -> jax.Array:
        return jnp.concatenate([x, beside[layer].T]) if beside else x

    x = jnp.concatenate([part.astype(jnp.float32).T for part in inputs])
    hidden_gain = None if output_gain is None else HIDDEN_GAIN
    for layer, width in enumerate(hidden):
        x = getattr(jax.nn, activation)(Dense(width, hidden_gain)(entering(layer, x)))
    return Dense(outputs, output_gain)(entering(-1, x)).T


class MLP(nn.Module):
    """`dense_layers` with ReLUs, on any number of `[batch, n]` inputs."""

    hidden: tuple[int, ...]
    outputs: int

    @nn.compact
    def __call__(self, *inputs: jax.Array) -> jax.Array:
        return dense_layers(inputs, self.hidden, self.outputs, "relu", None)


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
        kernel_init, bias_init = nn.initializers.orthogonal(gain), nn.initializers.zeros
    kernel = layer.param("kernel", kernel_init, shape, jnp.float32)
    return kernel, layer.param("bias", bias_init, shape[-1:], jnp.float32)


class Dense(nn.Module):
    """An affine layer from `[in, batch]` to `[width, batch]`."""

    width: int
    gain: float | None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel, bias = kernel_and_bias(self, (len(x), self.width), self.gain)
        return _product(*varying_alike(kernel, x)) + bias[:, None]


# Left to autodiff, one of a layer's three products always misses the quick kernel. The price of
# spelling them out is that forward-mode differentiation does not pass through this network.
@jax.custom_vjp
def _product(kernel: jax.Array, x: jax.Array) -> jax.Array:
    """kernel.T @ x. The barrier keeps XLA from folding the transpose back into the product."""
    transposed: jax.Array = jax.lax.optimization_barrier(kernel.T)
    return transposed @ x


def _product_gradients(inputs: tuple[jax.Array, ...], slope: jax.Array) -> tuple[jax.Array, ...]:
    kernel, x = inputs
    return jnp.einsum("ib,ob->io", x, slope), kernel @ slope


_product.defvjp(lambda kernel, x: (_product(kernel, x), (kernel, x)), _product_gradients)


def _symmetric_uniform(bound: float) -> Callable[..., jax.Array]:
    return lambda key, shape, dtype: jax.random.uniform(key, shape, dtype, -bound, bound)
