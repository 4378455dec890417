"""The networks that agents build from an observation space."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.types import PyTree
from jaxrl.networks.cnn import CNN, Vision
from jaxrl.networks.inputs import Inputs, as_vector, is_image, part_at
from jaxrl.networks.mlp import HIDDEN_GAIN, Style, dense_layers
from jaxrl.ops.trees import merge_leading_axes


def images_among(inputs: Inputs, vision: Vision) -> Inputs:
    """The image parts that go through a CNN: all but those configured with no layers."""
    return tuple(
        (path, x) for path, x in inputs if is_image(x) and vision.of_part(path).layers != ()
    )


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
            CNN(space, self.vision.of_part(path))(part_at(obs, path))
            if (path, space) in images
            else as_vector(space, part_at(obs, path))
            for path, space in self.inputs
        ]
        return jnp.concatenate(features, axis=1)


class Network(nn.Module):
    """An `Encoder`, then `dense_layers` on its features and any further `[batch, n]` inputs.

    With `repeats_further`, the further inputs enter every dense layer, and the last layer takes the
    absolute values of their `unsigned` columns.
    """

    takes_fused_keys = True

    inputs: Inputs
    vision: Vision
    hidden: tuple[int, ...]
    outputs: int
    style: Style
    output_gain: float | None = None
    repeats_further: bool = False
    unsigned: tuple[int, ...] = ()

    @property
    def has_convolutions(self) -> bool:
        """Whether any of its inputs goes through a CNN."""
        return bool(images_among(self.inputs, self.vision))

    @nn.compact
    def __call__(self, obs: PyTree, *further: jax.Array) -> jax.Array:
        encoded = [Encoder(self.inputs, self.vision)(obs)] if self.inputs else []
        layout = self.hidden, self.outputs, self.style, self.output_gain
        if not self.repeats_further:
            return dense_layers([*encoded, *further], *layout)
        joined = jnp.concatenate(further, axis=1)
        is_unsigned = np.isin(np.arange(joined.shape[1]), self.unsigned)
        last = jnp.where(is_unsigned[None], jnp.abs(joined), joined)
        return dense_layers(encoded, *layout, beside=[*[joined] * len(self.hidden), last])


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


class Trunk(nn.Module):
    """A shared trunk: an `Encoder` and hidden layers, with an activation after the last too."""

    takes_fused_keys = True

    inputs: Inputs
    vision: Vision
    hidden: tuple[int, ...]
    style: Style

    @nn.compact
    def __call__(self, obs: PyTree) -> jax.Array:
        encoded = Encoder(self.inputs, self.vision)(obs)
        x = dense_layers([encoded], self.hidden[:-1], self.hidden[-1], self.style, HIDDEN_GAIN)
        x = nn.LayerNorm()(x) if self.style.layer_norm else x
        features: jax.Array = getattr(jax.nn, self.style.activation)(x)
        return features
