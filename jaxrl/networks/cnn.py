"""The default encoder of images."""

import dataclasses
import re
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core.errors import InputError
from jaxrl.core.spaces import ArraySpace
from jaxrl.networks.inputs import as_image, image_sides, scale_of
from jaxrl.networks.mlp import HIDDEN_GAIN, Dense, kernel_and_bias
from jaxrl.ops.convolution import convolve


class Convolution(NamedTuple):
    """An unpadded, square convolution."""

    channels: int
    kernel: int
    stride: int


_ATARI = (Convolution(32, 8, 4), Convolution(64, 4, 2), Convolution(32, 3, 1))
_SMALLEST_ATARI_SIDE = 36


@dataclasses.dataclass(frozen=True)
class Vision:
    """How images are encoded. `None` chooses by an image's size."""

    layers: tuple[Convolution, ...] | None = None
    features: int | None = None
    orthogonal: bool = False

    def layout(self, space: ArraySpace) -> tuple[tuple[Convolution, ...], int]:
        """The convolutions and the width of the dense layer after them."""
        side = min(image_sides(space))
        layers: tuple[Convolution, ...]
        if side >= _SMALLEST_ATARI_SIDE:
            layers, features = _ATARI, 512
        elif side >= 16:
            layers, features = (Convolution(16, 4, 2), Convolution(32, 3, 2)), 128
        else:
            # MinAtar's (Young and Tian 2019).
            layers, features = (Convolution(16, 3, 1),), 128
        for layer in self.layers or ():
            if side < layer.kernel:
                raise InputError(f"the images {space} are too small for the cnn's kernels")
            side = (side - layer.kernel) // layer.stride + 1
        return self.layers or layers, self.features or features


def read_convolution(text: str) -> Convolution:
    """Reads "channels/kernel/stride"."""
    if not re.fullmatch(r"[1-9]\d{0,4}(/[1-9]\d{0,2}){2}", text.strip()):
        raise InputError(f"cnn takes layers as channels/kernel/stride, as in 32/8/4, not {text!r}")
    return Convolution(*map(int, text.split("/")))


class CNN(nn.Module):
    """Convolutions and a dense layer, each with a ReLU: `[batch, *space.shape]` to features."""

    space: ArraySpace
    vision: Vision

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        layers, features = self.vision.layout(self.space)
        gain = HIDDEN_GAIN if self.vision.orthogonal else None
        x, scale = as_image(self.space, images), scale_of(self.space, images)
        # Bytes go in as they are, which is a quarter of the memory to move.
        x = x if x.dtype == jnp.uint8 else x.astype(jnp.float32)
        for layer in layers:
            x, scale = nn.relu(Conv(layer, gain)(x, scale)), 1.0
        return nn.relu(Dense(features, gain)(x.reshape(len(x), -1).T)).T


class Conv(nn.Module):
    """A convolution with the parameters of an `nn.Conv`, on `scale` times its input."""

    layer: Convolution
    gain: float | None

    @nn.compact
    def __call__(self, x: jax.Array, scale: float) -> jax.Array:
        channels, size, stride = self.layer
        kernel, bias = kernel_and_bias(self, (size, size, x.shape[-1], channels), self.gain)
        return convolve(x, scale * kernel, stride) + bias[None, None, None]
