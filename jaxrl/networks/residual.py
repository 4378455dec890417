"""FlashSAC's networks: residual blocks with batch norm, whose weights are kept on spheres."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core.types import PyTree
from jaxrl.networks.default import Encoder, Network
from jaxrl.networks.mlp import Dense, orthogonal

_EXPANSION = 4
# Added under the square root of a norm.
_EPSILON = 1e-16


class ResidualNetwork(Network):
    """Batch norm on the input, one block for each entry of `hidden`, RMS norm and a linear head.

    A block of width d is linear to 4d, batch norm, activation, linear to d, batch norm and
    activation, plus its input. Wherever the width changes, a linear map comes before it.
    """

    takes_fused_keys = True

    @nn.compact
    def __call__(self, obs: PyTree, *further: jax.Array) -> jax.Array:
        activate = getattr(jax.nn, self.style.activation)
        x = jnp.concatenate([Encoder(self.inputs, self.vision)(obs), *further], axis=1)
        x = nn.BatchNorm()(x)
        for index, width in enumerate(self.hidden):
            if index == 0 or width != self.hidden[index - 1]:
                x = self._linear(x, width, f"embedding_{index}")
            wide = activate(nn.BatchNorm()(self._linear(x, _EXPANSION * width, f"up_{index}")))
            x += activate(nn.BatchNorm()(self._linear(wide, width, f"down_{index}")))
        x = nn.RMSNorm()(x)
        head = Dense(self.outputs, gain=1.0)(x.shape[1])
        return self.style.apply(x, [head])

    def _linear(self, x: jax.Array, width: int, name: str) -> jax.Array:
        kernel = self.param(name, orthogonal(1.0), (x.shape[1], width), jnp.float32)
        no_bias = jnp.zeros(width, jnp.float32)
        return self.style.apply(x, [(kernel, no_bias)])


def project(params: PyTree) -> PyTree:
    """Rescales a `ResidualNetwork`'s parameters, except for its CNNs and the head's bias.

    Each unit's incoming weights get length 1. A norm's scale, together with any shift, gets length
    sqrt(width).
    """
    projected = dict(params)
    for name, layer in params.items():
        if name.startswith(("embedding_", "up_", "down_")):
            projected[name] = _unit_columns(layer)
        elif name.startswith("Dense_"):
            projected[name] = layer | {"kernel": _unit_columns(layer["kernel"])}
        elif name.startswith(("BatchNorm_", "RMSNorm_")):
            squares = sum(jnp.sum(part**2) for part in layer.values())
            factor = math.sqrt(len(layer["scale"])) * jax.lax.rsqrt(squares + _EPSILON)
            projected[name] = {key: factor * part for key, part in layer.items()}
    return projected


def _unit_columns(kernel: jax.Array) -> jax.Array:
    return kernel * jax.lax.rsqrt(jnp.sum(kernel**2, axis=0, keepdims=True) + _EPSILON)
