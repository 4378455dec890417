"""The default encoder of images."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl._platform.precision import Precision
from jaxrl.core.errors import InputError
from jaxrl.core.spaces import ArraySpace, PartPath
from jaxrl.core.spec import EnvSpec
from jaxrl.core.values import read_value
from jaxrl.kernels.dense.convolution import apply_convolution
from jaxrl.networks.inputs import as_image, dotted, image_sides, inputs_of, is_image, scale_of
from jaxrl.networks.mlp import HIDDEN_GAIN, Activation, Dense, Style, kernel_and_bias


class Convolution(NamedTuple):
    """An unpadded, square convolution."""

    channels: int
    kernel: int
    stride: int


Layers = tuple[Convolution, ...]

_ATARI = (Convolution(32, 8, 4), Convolution(64, 4, 2), Convolution(32, 3, 1))
_SMALLEST_ATARI_SIDE = 36


@dataclasses.dataclass(frozen=True)
class Vision:
    """The configuration of the image encoder. A setting of None is chosen by the image's size.

    Attributes:
        layers: The convolutions of every image that `by_key` does not name.
        features: The width of the dense layer after them; 0 for none.
        orthogonal: Whether the weights have orthogonal initialisation.
        activation: The activation of all these layers.
        by_key: Layers for the parts of an observation with these dotted paths.
        precision: The precision of the matmuls and convolutions.
        use_kernel: Whether a CPU may run the layers in jaxrl's kernel.
        layer_norm: Whether each layer's channels are normalised before its activation.
    """

    layers: Layers | None = None
    features: int | None = None
    orthogonal: bool = False
    activation: Activation = "relu"
    by_key: tuple[tuple[str, Layers], ...] = ()
    precision: Precision = None
    use_kernel: bool = True
    layer_norm: bool = False

    def of_part(self, path: PartPath) -> "Vision":
        """This configuration, with the layers for one part of the observation."""
        layers = dict(self.by_key).get(dotted(path), self.layers)
        return dataclasses.replace(self, layers=layers, by_key=())

    def check_keys(self, spec: EnvSpec) -> None:
        """Refuses keys of `by_key` that name no image, since their layers would go unused."""
        parts = (part for each in spec.each_agent for part in inputs_of(each, privileged=True))
        images = sorted({dotted(path) for path, space in parts if is_image(space)} - {""})
        for key in (key for key, _ in self.by_key if key not in images):
            raise InputError(
                f"cnn has layers for {key!r}, but the observation's images by key are: "
                f"{', '.join(images) or 'none'}"
            )

    def layout(self, space: ArraySpace) -> tuple[Layers, int]:
        """The convolutions and the width of the dense layer after them."""
        side = min(image_sides(space))
        layers: Layers
        if side >= _SMALLEST_ATARI_SIDE:
            layers, features = _ATARI, 512
        elif side >= 16:
            layers, features = (Convolution(16, 4, 2), Convolution(32, 3, 2)), 128
        else:
            # MinAtar's network (Young and Tian 2019).
            layers, features = (Convolution(16, 3, 1),), 128
        for layer in self.layers or ():
            if side < layer.kernel:
                raise InputError(f"the images {space} are too small for the cnn's kernels")
            side = (side - layer.kernel) // layer.stride + 1
        return self.layers or layers, features if self.features is None else self.features


def read_layers(entries: Sequence[str]) -> tuple[Layers | None, tuple[tuple[str, Layers], ...]]:
    """Parses a `Vision`'s `layers` and `by_key`. An entry like "map:8/4/2" starts a new key."""
    groups: dict[str | None, Layers] = {}
    key = None
    for entry in entries:
        named, colon, layer = entry.rpartition(":")
        if colon:
            key = named.strip()
            if key in groups:
                raise InputError(f"cnn names {key!r} twice; name it before its first layer only")
        convolutions = () if colon and not layer.strip() else (_read_convolution(layer),)
        groups[key] = (*groups.get(key, ()), *convolutions)
    by_key = tuple((key, layers) for key, layers in groups.items() if key is not None)
    return groups.get(None, None if entries else ()), by_key


def _read_convolution(text: str) -> Convolution:
    """Reads "channels/kernel/stride"."""
    if not re.fullmatch(r"[1-9]\d{0,4}(/[1-9]\d{0,2}){2}", text.strip()):
        raise InputError(f"cnn takes layers as channels/kernel/stride, as in 32/8/4, not {text!r}")
    return Convolution(*map(int, text.split("/")))


class CNN(nn.Module):
    """Convolutions and a dense layer, each activated: `[batch, *space.shape]` to features."""

    space: ArraySpace
    vision: Vision

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        layers, features = self.vision.layout(self.space)
        gain = HIDDEN_GAIN if self.vision.orthogonal else None
        x, scale = as_image(self.space, images), scale_of(self.space, images)
        # uint8 images stay uint8, which moves a quarter of the memory of float32.
        x = x if x.dtype == jnp.uint8 else x.astype(jnp.float32)
        precision = self.vision.precision
        use_kernel = self.vision.use_kernel

        def activate(x: jax.Array) -> jax.Array:
            x = nn.LayerNorm()(x) if self.vision.layer_norm else x
            activated: jax.Array = getattr(jax.nn, self.vision.activation)(x)
            return activated

        # The CPU's kernel applies a ReLU while the sums are in its registers.
        has_plain_relu = self.vision.activation == "relu" and not self.vision.layer_norm
        for layer in layers:
            x = Conv(layer, gain, precision, use_kernel)(x, scale, relu=has_plain_relu)
            x = x if has_plain_relu else activate(x)
            scale = 1.0
        flat = x.reshape(len(x), -1)
        if not features:
            return flat
        dense = Dense(features, gain)(flat.shape[1])
        style = Style(precision=precision, use_kernel=use_kernel)
        return activate(style.apply(flat, [dense]))


class Conv(nn.Module):
    """A convolution with the parameters of an `nn.Conv`, on `scale` times its input."""

    layer: Convolution
    gain: float | None
    precision: Precision
    use_kernel: bool

    @nn.compact
    def __call__(self, x: jax.Array, scale: float, *, relu: bool) -> jax.Array:
        channels, size, stride = self.layer
        kernel, bias = kernel_and_bias(self, (size, size, x.shape[-1], channels), self.gain)
        layer = scale * kernel, bias
        return apply_convolution(
            x, layer, stride, self.precision, relu=relu, use_kernel=self.use_kernel
        )


def keyed_entries(by_key: Mapping[str, Any]) -> str:
    """Formats `{"map": ["8/4/2", "16/3/1"]}` in the command line's syntax."""
    return ",".join(
        f"{key}:{','.join(read_value('cnn', layers, tuple[str, ...]))}"
        for key, layers in by_key.items()
    )
