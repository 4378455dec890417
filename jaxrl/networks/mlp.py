"""The dense layers of the default networks."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl._platform.precision import Precision
from jaxrl.kernels.dense.layers import Layer, activate, apply_layers

# The elementwise activations of `jax.nn`.
Activation = Literal[
    "relu", "tanh", "celu", "elu", "gelu", "hard_sigmoid", "hard_silu", "hard_swish", "hard_tanh",
    "identity", "leaky_relu", "log_sigmoid", "mish", "relu6", "selu", "sigmoid", "silu",
    "soft_sign", "softplus", "sparse_plus", "sparse_sigmoid", "squareplus", "swish",
]  # fmt: skip
HIDDEN_GAIN = math.sqrt(2)


class Style(NamedTuple):
    """The settings shared by all layers of a network.

    Attributes:
        activation: The name of the hidden layers' activation in `jax.nn`.
        layer_norm: Whether LayerNorm precedes the activation (Ba et al. 2016, arXiv:1607.06450).
        precision: The precision of the matmuls.
        use_kernel: Whether a CPU may run the layers in jaxrl's kernel.
    """

    activation: Activation = "relu"
    layer_norm: bool = False
    precision: Precision = None
    use_kernel: bool = True

    def apply(self, x: jax.Array, layers: Sequence[Layer]) -> jax.Array:
        """Maps `[batch, in]` to `[batch, out]`, with the activation between the layers."""
        return apply_layers(x, layers, self.activation, self.precision, self.use_kernel)


def activation_name(given: Any) -> Any:
    """The name of an activation function such as `jax.nn.gelu`. Other values pass through."""
    names = (name for name in get_args(Activation) if getattr(jax.nn, name) is given)
    return next(names, given)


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
        style: The layers' activation, normalisation and precision.
        output_gain: If given, weights start orthogonal, with this gain in the last layer.
        beside: If given, a further `[batch, n]` input for each layer, the last included.
    """
    x = jnp.concatenate([each.astype(jnp.float32) for each in inputs], axis=1)
    widths = *hidden, outputs
    gains = *[None if output_gain is None else HIDDEN_GAIN] * len(hidden), output_gain
    norms = [LayerNorm()(width) if style.layer_norm else () for width in hidden]
    if not beside:
        sizes = zip((x.shape[1], *hidden), widths, gains, (*norms, ()), strict=True)
        layers = [(*Dense(width, gain)(fan_in), *norm) for fan_in, width, gain, norm in sizes]
        return style.apply(x, layers)

    for index, (width, gain) in enumerate(zip(widths, gains, strict=True)):
        x = jnp.concatenate([x, beside[index]], axis=1)
        x = style.apply(x, [Dense(width, gain)(x.shape[1])])
        if index < len(hidden):
            x = activate(x, norms[index], style.activation)
    return x


class MLP(nn.Module):
    """`dense_layers` with ReLUs, on any number of `[batch, n]` inputs."""

    hidden: tuple[int, ...]
    outputs: int
    use_kernel: bool = True

    @nn.compact
    def __call__(self, *inputs: jax.Array) -> jax.Array:
        style = Style(use_kernel=self.use_kernel)
        return dense_layers(inputs, self.hidden, self.outputs, style, None)


def kernel_and_bias(
    layer: nn.Module, shape: tuple[int, ...], gain: float | None
) -> tuple[jax.Array, jax.Array]:
    """Declares a layer's parameters. With a gain they start orthogonal and zero, as PPO's do.

    Without one, both are uniform within 1/sqrt(fan-in), as in the authors' code of DDPG and TD3.
    """
    kernel_init: Callable[..., jax.Array]
    bias_init: Callable[..., jax.Array]
    if gain is None:
        bound = 1 / math.sqrt(math.prod(shape[:-1]))
        kernel_init = bias_init = functools.partial(jax.random.uniform, minval=-bound, maxval=bound)
    else:
        kernel_init, bias_init = orthogonal(gain), nn.initializers.zeros
    kernel = layer.param("kernel", kernel_init, shape, jnp.float32)
    return kernel, layer.param("bias", bias_init, shape[-1:], jnp.float32)


class Dense(nn.Module):
    """Holds a layer's parameters, so that `apply_layers` can take several layers at once."""

    width: int
    gain: float | None

    @nn.compact
    def __call__(self, fan_in: int) -> Layer:
        return kernel_and_bias(self, (fan_in, self.width), self.gain)


class LayerNorm(nn.Module):
    """Holds the parameters of an `nn.LayerNorm`, under its names."""

    @nn.compact
    def __call__(self, width: int) -> Layer:
        scale = self.param("scale", nn.initializers.ones, (width,), jnp.float32)
        return scale, self.param("bias", nn.initializers.zeros, (width,), jnp.float32)


def orthogonal(gain: float) -> Callable[..., jax.Array]:
    """An orthogonal initialiser, sequential under `vmap`: batched QR can stall a CPU's threads."""

    def draw(key: jax.Array, shape: tuple[int, ...], dtype: jnp.dtype) -> jax.Array:
        one = functools.partial(nn.initializers.orthogonal(gain), shape=shape, dtype=dtype)
        kernel: jax.Array = jax.custom_batching.sequential_vmap(lambda key: one(key))(key)
        return kernel

    return draw
