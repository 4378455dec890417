"""Finds the scalars in what Gymnasium's environments give as `info`."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl.core.types import SUCCESS

_SCALARS = (float, numbers.Real, np.bool_)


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
