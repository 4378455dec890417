"""The layout of an agent's flat action, for any action space. Only `EnvSpec` builds one.

The discrete parts come first, as indices from 0, and then the continuous ones, in [-1, 1]. Each
kind is in the order of `array_spaces`.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.spaces import (
    ArraySpace,
    Box,
    Choices,
    Discrete,
    MultiDiscrete,
    Space,
    array_spaces,
    map_space,
)
from jaxrl.core.types import PyTree


class Mixed(ArraySpace):
    """Vectors of floats: an index for each of `counts`, then `continuous` numbers in [-1, 1]."""

    def __init__(self, counts: Sequence[int], continuous: int) -> None:
        self.counts = tuple(counts)
        self.continuous = continuous
        low = [0] * len(counts) + [-1] * continuous
        high = [count - 1 for count in counts] + [1] * continuous
        super().__init__(low, high)

    def __repr__(self) -> str:
        return f"Mixed({list(self.counts)}, {self.continuous})"


class ActionLayout:
    """Maps between agents' actions and the values of `space`, behind any leading axes.

    Args:
        space: The environment's action space.
        is_joint: Whether all discrete elements are one choice among their combinations.

    Attributes:
        flat_space: The space that agents act in.
        shape: The shape of an agent's action.
    """

    def __init__(self, space: Space, is_joint: bool) -> None:
        self._space = space
        self._is_joint = is_joint
        self._is_plain = isinstance(space, ArraySpace) and not is_joint
        self._counts = choice_counts(space)
        parts = array_spaces(space).values()
        continuous = sum(part.size for part in parts if not isinstance(part, Choices))
        counts = (math.prod(self._counts),) if is_joint else self._counts
        self._indices = len(counts)
        self.flat_space: ArraySpace
        if isinstance(space, ArraySpace) and not is_joint:
            self.flat_space = space
        elif counts and continuous:
            self.flat_space = Mixed(counts, continuous)
        elif continuous:
            self.flat_space = Box(-1, 1, (continuous,))
        else:
            self.flat_space = Discrete(counts[0]) if len(counts) == 1 else MultiDiscrete(counts)
        self.shape = () if isinstance(self.flat_space, Discrete) else (self.flat_space.size,)

    def to_env(self, action: jax.Array) -> PyTree:
        """An array, or plain dicts and tuples of arrays, in the environment's bounds and dtypes."""
        leading = action.shape[: action.ndim - len(self.shape)]
        if self._is_plain:
            return _to_part(self.flat_space, action, leading)
        action = action.reshape(*leading, self.flat_space.size)
        choices = action[..., : self._indices].astype(jnp.int32)
        if self._is_joint:
            choices = unravel(choices[..., 0], self._counts)
        unread = {True: choices, False: action[..., self._indices :]}

        def read(part: ArraySpace) -> jax.Array:
            is_choice = isinstance(part, Choices)
            rest = unread[is_choice]
            unread[is_choice] = rest[..., part.size :]
            return _to_part(part, rest[..., : part.size], leading)

        return map_space(read, self._space)

    def from_env(self, action: PyTree) -> Any:
        """The inverse of `to_env`, in NumPy or JAX as the action is."""
        columns: dict[bool, list[Any]] = {True: [], False: []}

        def write(part: ArraySpace, value: Any) -> None:
            columns[isinstance(part, Choices)].append(_from_part(part, value))

        map_space(write, self._space, action)
        choices, continuous = columns[True], columns[False]
        is_on_host = not any(isinstance(x, jax.Array) for x in choices + continuous)
        numpy: Any = np if is_on_host else jnp
        if self._is_joint:
            choices = [ravel(numpy.concatenate(choices, axis=-1), self._counts)[..., None]]
        dtype = np.float32 if continuous else np.int32
        flat = numpy.concatenate([x.astype(dtype) for x in choices + continuous], axis=-1)
        return flat.reshape((*flat.shape[:-1], *self.shape))


def choice_counts(space: Space) -> tuple[int, ...]:
    """The number of alternatives of each element of the space's discrete parts."""
    parts = array_spaces(space).values()
    return tuple(count for part in parts if isinstance(part, Choices) for count in part.counts)


def ravel(choices: Any, counts: Sequence[int]) -> Any:
    """The `[...]` index of each combination of `[..., len(counts)]` choices, in row-major order."""
    index = choices[..., 0]
    for axis in range(1, len(counts)):
        index = index * counts[axis] + choices[..., axis]
    return index


def unravel(index: jax.Array, counts: Sequence[int]) -> jax.Array:
    """The inverse of `ravel`."""
    choices = []
    for count in reversed(counts[1:]):
        # `divmod` would add corrections for negative numbers to an exported policy.
        rest = jax.lax.div(index, np.int32(count))
        choices.append(index - rest * count)
        index = rest
    return jnp.stack([index, *reversed(choices)], axis=-1)


def _to_part(space: ArraySpace, action: jax.Array, leading: tuple[int, ...]) -> jax.Array:
    action = action.reshape(*leading, *space.shape) if leading + space.shape else action.sum()
    # Bounds of the whole batch's shape would be allocated while a run is only being weighed.
    shape = (1,) * len(leading) + space.shape
    low, high = (bound.reshape(shape) for bound in (space.low, space.high))
    if isinstance(space, Choices):
        return jnp.asarray(action + low if low.any() else action, space.dtype)
    low, high = low.astype(np.float32), high.astype(np.float32)
    if space.dtype.kind == "f":
        scaled = (high + low) / 2 + action * ((high - low) / 2)
    else:
        # Each integer gets an equal share of [-1, 1].
        scaled = jnp.floor(low + (action + 1) * ((high - low + 1) / 2))
    return jnp.clip(scaled, low, high).astype(space.dtype)


def _from_part(space: ArraySpace, action: Any) -> Any:
    """`[..., space.size]` indices, or numbers in [-1, 1]."""
    shape = (*action.shape[: action.ndim - len(space.shape)], space.size)
    if isinstance(space, Choices):
        return (action - space.low).astype(np.int32).reshape(shape)
    low, high = space.low.astype(float), space.high.astype(float)
    width = high - low + (space.dtype.kind != "f")
    unit = (action - (high + low) / 2) / np.where(width > 0, width / 2, 1)
    return unit.clip(-1, 1).astype(np.float32).reshape(shape)
