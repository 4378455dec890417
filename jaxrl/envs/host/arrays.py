"""Turns what Gymnasium's environments give into NumPy arrays of a spec, and actions back."""

from collections.abc import Iterable, Sequence
from typing import Any

import gymnasium
import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.observations import cast_exactly, check_choices
from jaxrl.core.spaces import ArraySpace, Space, map_space
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import PyTree


def stack(space: Space, observations: Sequence[Any]) -> PyTree:
    """`[env, ...]` arrays from one observation of each copy."""
    return map_space(lambda part, *values: _cast(part, values, len(values)), space, *observations)


def copy_batch(space: Space, batch: Any, count: int) -> PyTree:
    """A copy of batched observations, since a vector environment may write into its own again."""
    return map_space(lambda part, values: _cast(part, values, count), space, batch)


def with_rows(space: Space, batch: PyTree, rows: np.ndarray, new: PyTree) -> PyTree:
    """A copy of `batch` with `new` at the indices `rows`."""

    def write(_: ArraySpace, old: np.ndarray, values: np.ndarray) -> np.ndarray:
        written = old.copy()
        written[rows] = values
        return written

    return map_space(write, space, batch, new)


def as_own_actions(space: gymnasium.Space[Any], actions: np.ndarray) -> np.ndarray:
    """Casts actions to the space's dtype, and clips any that rounding put out of bounds."""
    own = actions.astype(space.dtype)
    if isinstance(space, gymnasium.spaces.Box) and own.dtype != actions.dtype:
        return own.clip(space.low, space.high)
    return own


def single_actions(
    space: gymnasium.Space[Any], actions: np.ndarray, indices: Iterable[int]
) -> dict[int, Any]:
    """The rows of `as_own_actions`, by index."""
    actions, is_box = as_own_actions(space, actions), isinstance(space, gymnasium.spaces.Box)
    # The ellipsis keeps a Box's action an array, even one without axes.
    return {index: actions[index, ...] if is_box else actions[index] for index in indices}


def check_first_obs(spec: EnvSpec, obs: Any) -> None:
    """Refuses an environment whose first observation is not of its own space."""
    try:
        check_choices(spec, stack(spec.observation_space, [obs]))
    except (ValueError, TypeError) as error:
        raise InputError(f"the observation from reset does not fit its space: {error}") from error


def _cast(space: ArraySpace, values: Any, count: int) -> np.ndarray:
    if space.size == 1 and isinstance(values, tuple):
        # One copy may give a plain number while another gives an array.
        values = [np.reshape(x, space.shape) if np.size(x) == 1 else x for x in values]
    array = cast_exactly(space, values)
    if array.shape[1:] != space.shape or len(array) != count:
        raise ValueError(f"it observes the shape {array.shape[1:]} in {space}")
    return array
