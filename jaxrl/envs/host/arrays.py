"""Converts between Gymnasium's values and arrays: observations, actions, masks and infos."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.observations import cast_exactly, check_choices
from jaxrl.core.signals import SUCCESS
from jaxrl.core.spaces import ArraySpace, Choices, Dict, MultiBinary, Space, map_space
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import ACTION_MASK, OBSERVATION, PyTree

_SCALARS = (float, numbers.Real, np.bool_)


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
    converted = actions.astype(space.dtype)
    if isinstance(space, gymnasium.spaces.Box) and converted.dtype != actions.dtype:
        return converted.clip(space.low, space.high)
    return converted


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


def mask_size(spec: EnvSpec) -> int:
    """The number of flags in a mask."""
    assert isinstance(spec.action_space, Choices)
    return sum(spec.action_space.counts)


def with_mask_space(spec: EnvSpec) -> EnvSpec:
    """The spec of observations that a mask has joined."""
    space = spec.observation_space
    parts = space.spaces if isinstance(space, Dict) else {OBSERVATION: space}
    joined = Dict(parts | {ACTION_MASK: MultiBinary(mask_size(spec))})
    return EnvSpec(joined, spec.action_space, spec.max_episode_steps)


def with_mask(obs: Any, mask: Any) -> dict[str, Any]:
    """An observation, or a batch of them, that a mask has joined."""
    return {**(obs if isinstance(obs, Mapping) else {OBSERVATION: obs}), ACTION_MASK: mask}


def flat_mask(mask: Any, size: int) -> np.ndarray:
    """One copy's flags. A MultiDiscrete's may come as a tuple, and `None` allows all."""
    if mask is None:
        return np.ones(size, np.int8)
    parts = mask if isinstance(mask, tuple) else [mask]
    return np.asarray(np.concatenate([np.ravel(part) for part in parts]) != 0, np.int8)


def can_take_mask(spec: EnvSpec) -> bool:
    """Whether a mask from beside the observations has a use."""
    return isinstance(spec.action_space, Choices) and not spec.has_part(ACTION_MASK)


def scalars_of(infos: Mapping[int, Mapping[Any, Any]], count: int) -> dict[str, np.ndarray]:
    """The scalars of single copies' possibly nested infos, by the copies' indices."""
    columns: dict[str, np.ndarray] = {}

    def enter(index: int, info: Mapping[Any, Any], prefix: str) -> None:
        for key, value in info.items():
            if (number := _as_number(key, value)) is not None:
                if (name := f"{prefix}{key}") not in columns:
                    columns[name] = np.array([np.nan] * count)
                columns[name][index] = number
            elif isinstance(value, Mapping):
                enter(index, value, f"{prefix}{key}/")

    for index, info in infos.items():
        enter(index, info, "")
    return columns


def scalar_columns(info: Mapping[Any, Any], count: int) -> dict[str, np.ndarray]:
    """The scalars of a vector environment's info, in which `_name` says who gave a `name`."""
    columns: dict[str, np.ndarray] = {}
    for key, value in info.items():
        if str(key).startswith("_") or key in ("final_obs", "final_info"):
            continue
        found = {}
        if isinstance(value, Mapping):
            found = {f"{key}/{name}": x for name, x in scalar_columns(value, count).items()}
        elif getattr(value, "shape", None) == (count,) and value.dtype.kind in "biuf":
            found = {str(key): value}
        elif getattr(value, "shape", ())[:1] == (count,):
            # Gymnasium gathers NumPy's booleans as objects, and arrays in rows.
            found = scalars_of({index: {key: item} for index, item in enumerate(value)}, count)
        columns |= {
            name: np.where(info.get(f"_{key}", True), x, np.nan) for name, x in found.items()
        }
    return columns


def _as_number(key: Any, value: Any) -> Any:
    """A scalar, or an array of one element. Several success flags give their mean."""
    if isinstance(value, _SCALARS):
        return value
    is_success = key == SUCCESS and (hasattr(value, "shape") or isinstance(value, list | tuple))
    if not (is_success or getattr(value, "shape", None) in ((), (1,), (1, 1))):
        return None
    array = np.asarray(value)
    return array.mean() if array.size and array.dtype.kind in "biuf" else None
