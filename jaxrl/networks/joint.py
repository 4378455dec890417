"""The default network on the observations of several agents."""

import flax.linen as nn
import jax

from jaxrl.core.types import PyTree
from jaxrl.networks.cnn import Vision
from jaxrl.networks.default import Encoder
from jaxrl.networks.inputs import Inputs
from jaxrl.networks.mlp import Style, dense_layers
from jaxrl.ops.trees import merge_leading_axes


class JointNetwork(nn.Module):
    """Like `Network`, on a `[batch, member, ...]` observation per group, each with an `Encoder`."""

    inputs: tuple[Inputs, ...]
    vision: Vision
    hidden: tuple[int, ...]
    outputs: int
    style: Style

    @nn.compact
    def __call__(self, obs: tuple[PyTree, ...], *further: jax.Array) -> jax.Array:
        rows = len(jax.tree.leaves(obs)[0])
        encoded = [
            Encoder(inputs, self.vision)(merge_leading_axes(group)).reshape(rows, -1)
            for inputs, group in zip(self.inputs, obs, strict=True)
        ]
        return dense_layers([*encoded, *further], self.hidden, self.outputs, self.style, None)
