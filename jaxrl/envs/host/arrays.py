"""Converts between Gymnasium's values and arrays: observations, actions, masks and infos."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from jaxrl.core.actions import choice_counts
from jaxrl.core.errors import InputError
from jaxrl.core.observations import cast_exactly, check_choices
from jaxrl.core.signals import SUCCESS
from jaxrl.core.spaces import ArraySpace, Dict, MultiBinary, Space, map_space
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


def as_own_actions(space: Any, actions: PyTree) -> PyTree:
    """Casts actions to Gymnasium's dtypes, and clips any that rounding put out of bounds."""
    if isinstance(actions, dict):
        # In the space's order of keys, which an environment may rely on.
        return {name: as_own_actions(part, actions[name]) for name, part in space.items()}
    if isinstance(actions, tuple):
        return tuple(map(as_own_actions, space, actions))
    converted = actions.astype(space.dtype)
    if isinstance(space, gymnasium.spaces.Box) and converted.dtype != actions.dtype:
        return converted.clip(space.low, space.high)
    return converted


def single_actions(space: Any, actions: PyTree, indices: Iterable[int]) -> dict[int, Any]:
    """The rows of `as_own_actions`, by index."""
    actions = as_own_actions(space, actions)
    return {index: _row(space, actions, index) for index in indices}


def _row(space: Any, actions: PyTree, index: int) -> PyTree:
    if isinstance(actions, dict):
        return {name: _row(space[name], part, index) for name, part in actions.items()}
    if isinstance(actions, tuple):
        return tuple(_row(*pair, index) for pair in zip(space, actions, strict=True))
    # The ellipsis keeps a Box's action an array, even one without axes.
    return actions[index, ...] if isinstance(space, gymnasium.spaces.Box) else actions[index]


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
    return sum(choice_counts(spec.action_space))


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
    """One copy's flags. They may come in `mask_parts`, and `None` allows all."""
    if mask is None:
        return np.ones(size, np.int8)
    return np.asarray(np.concatenate([np.ravel(part) for part in mask_parts(mask)]) != 0, np.int8)


def mask_parts(mask: Any) -> list[Any]:
    """The arrays of a mask that is nested as for Gymnasium's `sample`, with `None` for a Box."""
    if isinstance(mask, Mapping):
        mask = tuple(mask[name] for name in sorted(mask))
    if isinstance(mask, tuple):
        return [array for part in mask for array in mask_parts(part)]
    return [] if mask is None else [mask]


def mask_row(masks: Any, index: int) -> Any:
    """One copy's mask from a vector environment's info, whose dicts gain a `_name` per `name`."""
    if not isinstance(masks, Mapping):
        return masks[index]
    return {name: mask_row(part, index) for name, part in masks.items() if f"_{name}" in masks}


def can_take_mask(spec: EnvSpec) -> bool:
    """Whether a mask from beside the observations has a use."""
    return mask_size(spec) > 0 and not spec.has_part(ACTION_MASK)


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
