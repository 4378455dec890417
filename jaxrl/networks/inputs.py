"""Sorts the arrays of an observation into images and vectors, and brings each into form."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.spaces import ArraySpace, Box, Discrete, MultiDiscrete, PartPath, array_spaces
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import ACTION_MASK, PRIVILEGED, PyTree

# The arrays that a network reads, each with its place in the observation.
Inputs = tuple[tuple[PartPath, ArraySpace], ...]

_SMALLEST_SIDE = 5


def inputs_of(spec: EnvSpec, *, privileged: bool) -> Inputs:
    """What a default network reads: all but the mask, and the privileged part only if it may."""
    hidden = [(ACTION_MASK,)] if privileged else [(ACTION_MASK,), (PRIVILEGED,)]
    parts = array_spaces(spec.observation_space).items()
    return tuple((path, space) for path, space in parts if path[:1] not in hidden and space.size)


def without_privileged(obs: PyTree) -> PyTree:
    """The observation without its privileged part, as an actor sees it."""
    if not isinstance(obs, dict):
        return obs
    return {name: part for name, part in obs.items() if name != PRIVILEGED}


def part_at(obs: PyTree, path: PartPath) -> jax.Array:
    """One array of an observation."""
    part: jax.Array = functools.reduce(operator.getitem, path, obs)
    return part


def dotted(path: PartPath) -> str:
    """The dotted name by which settings refer to the part at this path."""
    return ".".join(map(str, path))


def is_image(space: ArraySpace) -> bool:
    """A Box of three axes, or four for a stack of frames, or of two if it holds bytes."""
    has_axes = len(space.shape) in (3, 4) or (len(space.shape) == 2 and space.dtype == np.uint8)
    return isinstance(space, Box) and has_axes and min(image_sides(space)) >= _SMALLEST_SIDE


def image_sides(space: ArraySpace) -> tuple[int, ...]:
    """The height and width."""
    return tuple(space.shape[axis] for axis in _side_axes(space.shape))


def is_planes_first(space: ArraySpace) -> bool:
    """Says whether an image's first axis is one of frames or channels, and no side."""
    return -len(space.shape) not in _side_axes(space.shape)


def as_image(space: ArraySpace, batch: jax.Array) -> jax.Array:
    """`[batch, height, width, channels]`, whatever the order was, still in its own dtype."""
    batch = jnp.moveaxis(batch, _side_axes(space.shape), (1, 2))
    return batch.reshape(*batch.shape[:3], -1)


def scale_of(space: ArraySpace, batch: jax.Array) -> float:
    """Bytes are divided by their upper bound, unless a normaliser has made floats of them."""
    return 1 / max(int(space.high.max()), 1) if batch.dtype == jnp.uint8 else 1.0


def as_vector(space: ArraySpace, batch: jax.Array) -> jax.Array:
    """`[batch, features]` floats. Each choice among alternatives becomes one-hot."""
    rows = batch.reshape(len(batch), space.size)
    if not isinstance(space, Discrete | MultiDiscrete):
        return rows.astype(jnp.float32) * scale_of(space, rows)
    values = np.concatenate(list(map(np.arange, space.low.flat, (space.high + 1).flat)))
    columns = rows[:, np.repeat(np.arange(space.size), space.counts)]
    return jnp.asarray(columns == values[None], jnp.float32)


def _side_axes(shape: tuple[int, ...]) -> tuple[int, int]:
    """The channels lie beside a square, or else at the shorter end."""
    if len(shape) == 2:
        return -2, -1
    first, middle, last = shape[-3:]
    channels_last = first == middle or (middle != last and last <= first)
    return (-3, -2) if channels_last else (-2, -1)
