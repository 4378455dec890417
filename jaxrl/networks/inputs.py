"""Sorts the arrays of an observation into images and vectors, and formats each for a network."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.spaces import ArraySpace, Box, Discrete, MultiDiscrete, PartPath, array_spaces
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import ACTION_MASK, PRIVILEGED, PyTree

# The arrays that a network reads, each as its path in the observation and its space.
Inputs = tuple[tuple[PartPath, ArraySpace], ...]

_SMALLEST_SIDE = 5


def inputs_of(spec: EnvSpec, *, privileged: bool) -> Inputs:
    """A default network's inputs: every part but the action mask, the privileged one optionally."""
    hidden = [(ACTION_MASK,)] if privileged else [(ACTION_MASK,), (PRIVILEGED,)]
    parts = array_spaces(spec.observation_space).items()
    return tuple((path, space) for path, space in parts if path[:1] not in hidden and space.size)


def without_privileged(obs: PyTree) -> PyTree:
    """The observation without its privileged part, as an actor sees it."""
    if not isinstance(obs, dict):
        return obs
    return {name: part for name, part in obs.items() if name != PRIVILEGED}


def part_at(obs: PyTree, path: PartPath) -> jax.Array:
    """The array at `path` in an observation."""
    part: jax.Array = functools.reduce(operator.getitem, path, obs)
    return part


def dotted(path: PartPath) -> str:
    """The dotted name by which settings refer to the part at this path."""
    return ".".join(map(str, path))


def is_image(space: ArraySpace) -> bool:
    """Whether a space is an image: a Box of three axes, four for frame stacks, or two if uint8."""
    has_axes = len(space.shape) in (3, 4) or (len(space.shape) == 2 and space.dtype == np.uint8)
    return isinstance(space, Box) and has_axes and min(image_sides(space)) >= _SMALLEST_SIDE


def image_sides(space: ArraySpace) -> tuple[int, ...]:
    """An image's height and width."""
    return tuple(space.shape[axis] for axis in _side_axes(space.shape))


def is_planes_first(space: ArraySpace) -> bool:
    """Whether an image's first axis holds frames or channels, rather than its height."""
    return -len(space.shape) not in _side_axes(space.shape)


def as_image(space: ArraySpace, batch: jax.Array) -> jax.Array:
    """Images of any layout as `[batch, height, width, channels]`, in their own dtype."""
    batch = jnp.moveaxis(batch, _side_axes(space.shape), (1, 2))
    return batch.reshape(*batch.shape[:3], -1)


def scale_of(space: ArraySpace, batch: jax.Array) -> float:
    """The input scale: one over the upper bound for uint8, or 1 for others, normalised ones too."""
    return 1 / max(int(space.high.max()), 1) if batch.dtype == jnp.uint8 else 1.0


def as_vector(space: ArraySpace, batch: jax.Array) -> jax.Array:
    """A batch as `[batch, features]` floats, with discrete values one-hot encoded."""
    rows = batch.reshape(len(batch), space.size)
    if not isinstance(space, Discrete | MultiDiscrete):
        return rows.astype(jnp.float32) * scale_of(space, rows)
    values = np.concatenate(list(map(np.arange, space.low.flat, (space.high + 1).flat)))
    columns = rows[:, np.repeat(np.arange(space.size), space.counts)]
    return jnp.asarray(columns == values[None], jnp.float32)


def _side_axes(shape: tuple[int, ...]) -> tuple[int, int]:
    """The height and width axes: two equal sides, or else channels are the shorter end axis."""
    if len(shape) == 2:
        return -2, -1
    first, middle, last = shape[-3:]
    channels_last = first == middle or (middle != last and last <= first)
    return (-3, -2) if channels_last else (-2, -1)
