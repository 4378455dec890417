"""The default network.

Inside it, activations are `[feature, batch]`. XLA's quick CPU kernel takes a product only if it
contracts the last axis of the left operand, and in this layout the gradient of the weights does.
"""

import math
from collections.abc import Callable
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

Activation = Literal["relu", "tanh", "leaky_relu", "swish", "elu"]


class MLP(nn.Module):
    """Dense layers on the flattened and joined inputs: `[batch, ...]` each, to `[batch, outputs]`.

    Its parameters are those of `nn.Dense` layers: `Dense_i` has an `[in, out]` kernel and a bias.

    Attributes:
        hidden: The hidden layers' widths.
        outputs: The width of the last layer, which is linear.
        activation: The name of the hidden layers' activation in `jax.nn`.
        output_gain: If given, weights start orthogonal, with gain sqrt(2) in hidden layers and this
            gain in the last, and biases at 0. Otherwise both start uniform within 1/sqrt(fan-in),
            as in the authors' code of DDPG and TD3.
    """

    hidden: tuple[int, ...]
    outputs: int
    activation: Activation = "relu"
    output_gain: float | None = None

    @nn.compact
    def __call__(self, *inputs: jax.Array) -> jax.Array:
        x = jnp.concatenate([part.reshape(len(part), -1).astype(jnp.float32).T for part in inputs])
        hidden_gain = None if self.output_gain is None else math.sqrt(2)
        for width in self.hidden:
            x = getattr(jax.nn, self.activation)(Dense(width, hidden_gain)(x))
        return Dense(self.outputs, self.output_gain)(x).T


class Dense(nn.Module):
    """An affine layer from `[in, batch]` to `[width, batch]`."""

    width: int
    gain: float | None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel_init: Callable[..., jax.Array]
        bias_init: Callable[..., jax.Array]
        if self.gain is None:
            kernel_init = bias_init = _symmetric_uniform(1 / math.sqrt(len(x)))
        else:
            kernel_init, bias_init = nn.initializers.orthogonal(self.gain), nn.initializers.zeros
        kernel = self.param("kernel", kernel_init, (len(x), self.width), jnp.float32)
        bias = self.param("bias", bias_init, (self.width,), jnp.float32)
        return _product(kernel, x) + bias[:, None]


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
