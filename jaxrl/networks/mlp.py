"""The default networks."""

import math
from collections.abc import Callable
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

Activation = Literal["relu", "tanh", "leaky_relu", "swish", "elu"]


class MLP(nn.Module):
    """Dense layers on the flattened and joined inputs: `[batch, ...]` each, to `[batch, outputs]`.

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
        x = jnp.concatenate([part.reshape(len(part), -1).astype(jnp.float32) for part in inputs], 1)
        for width in self.hidden:
            x = getattr(jax.nn, self.activation)(self._dense(x, width, math.sqrt(2)))
        return self._dense(x, self.outputs, self.output_gain)

    def _dense(self, x: jax.Array, width: int, gain: float | None) -> jax.Array:
        if self.output_gain is None:
            uniform = _symmetric_uniform(1 / math.sqrt(x.shape[-1]))
            return nn.Dense(width, kernel_init=uniform, bias_init=uniform)(x)
        return nn.Dense(width, kernel_init=nn.initializers.orthogonal(gain))(x)


def _symmetric_uniform(bound: float) -> Callable[..., jax.Array]:
    return lambda key, shape, dtype: jax.random.uniform(key, shape, dtype, -bound, bound)
