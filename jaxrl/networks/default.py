"""The networks that agents build from an observation space."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core.types import PyTree
from jaxrl.networks.cnn import CNN, Vision
from jaxrl.networks.inputs import Inputs, as_vector, is_image, part_at
from jaxrl.networks.mlp import Activation, dense_layers


def images_among(inputs: Inputs, vision: Vision) -> Inputs:
    """Those that go through a CNN: none, if it has no layers."""
    return tuple(part for part in inputs if is_image(part[1]) and vision.layers != ())


class Encoder(nn.Module):
    """Joins the parts of `[batch, ...]` observations into `[batch, features]`.

    Each image has a CNN of its own. The other parts are flattened, and have no parameters.
    """

    inputs: Inputs
    vision: Vision

    @nn.compact
    def __call__(self, obs: PyTree) -> jax.Array:
        images = images_among(self.inputs, self.vision)
        features = [
            CNN(space, self.vision)(part_at(obs, path))
            if (path, space) in images
            else as_vector(space, part_at(obs, path))
            for path, space in self.inputs
        ]
        return jnp.concatenate(features, axis=1)


class Network(nn.Module):
    """An `Encoder`, then `dense_layers` on its features and any further `[batch, n]`."""

    inputs: Inputs
    vision: Vision
    hidden: tuple[int, ...]
    outputs: int
    activation: Activation
    output_gain: float | None = None

    @nn.compact
    def __call__(self, obs: PyTree, *further: jax.Array) -> jax.Array:
        encoded = [Encoder(self.inputs, self.vision)(obs)] if self.inputs else []
        return dense_layers(
            [*encoded, *further], self.hidden, self.outputs, self.activation, self.output_gain
        )
