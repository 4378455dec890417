"""Transitions as an `.npz` file: one row each, in order of time, in the environment's own units."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.spaces import ArraySpace, Box, map_space
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Transition
from jaxrl.ops.trees import named_leaves, replace_leaves
from jaxrl.runs.storage.destination import saving

# Our name first, then those of common offline datasets.
_NAMES = {
    "obs": ("obs", "observation", "observations"),
    "action": ("action", "actions"),
    "reward": ("reward", "rewards"),
    "next_obs": ("next_obs", "next_observation", "next_observations"),
    "terminated": ("terminated", "terminals", "terminations"),
    "truncated": ("truncated", "timeouts", "truncations"),
}
_ROUNDING = 1e-4


def write_replay_file(path: Path, held: Transition, spec: EnvSpec) -> int:
    """Writes `[time, env]` transitions, one environment after another, and returns their count."""
    goes_on = np.concatenate([held.valid[1:], np.zeros_like(held.valid[:1])])
    held = held._replace(
        action=jax.device_get(spec.to_env_action(held.action)),
        truncated=held.truncated | ~(goes_on | held.terminated),
    )
    valid = held.valid.T
    with saving(path) as file:
        leaves = named_leaves({name: getattr(held, name) for name in _NAMES})
        np.savez(file, **{name: leaf.swapaxes(0, 1)[valid] for name, leaf in leaves.items()})
    return int(valid.sum())


def read_replay_file(path: Path, spec: EnvSpec, length: int, num_envs: int) -> Transition:
    """Reads and checks a file, and lays it out as `[time, env]` for a replay of that size."""
    check_single_agent(spec)
    parts = map_space(lambda part: part, spec.observation_space)
    observed = {"obs": parts, "next_obs": parts}
    arrays = _read_arrays(path, [*named_leaves(observed), "action", "reward", "terminated"])
    count = len(np.atleast_1d(arrays["reward"]))
    if not 0 < count <= length * num_envs:
        cure = f"; the replay takes {length * num_envs:,}, so raise replay_size" if count else ""
        raise InputError(f"{path} holds {count:,} transitions{cure}")

    def checked(name: str, space: ArraySpace, is_bounded: bool = True) -> np.ndarray:
        return _checked(f"{name} in {path}", arrays[name], count, space, is_bounded)

    arrays.setdefault("truncated", np.zeros(count))
    flag = Box(0, 1, (), np.uint8)
    # Environments often leave the bounds that their Box states.
    read = {
        name: checked(name, x, not isinstance(x, Box)) for name, x in named_leaves(observed).items()
    }
    obs, next_obs = (replace_leaves(observed, read)[name] for name in observed)
    terminated = checked("terminated", flag) > 0
    # An n-step window must not run on where the next row is of another episode.
    matches = jax.tree.map(
        lambda x, y: (x[:-1] == y[1:]).all(axis=tuple(range(1, x.ndim))), next_obs, obs
    )
    goes_on = np.append(np.all(jax.tree.leaves(matches), axis=0), False)
    rows: dict[str, Any] = {
        "obs": obs,
        "action": spec.from_env_action(checked("action", spec.action_space)),
        "reward": checked("reward", Box(-np.inf, np.inf, ())),
        "next_obs": next_obs,
        "terminated": terminated,
        "truncated": (checked("truncated", flag) > 0) | ~(goes_on | terminated),
        "valid": np.ones(count, bool),
    }
    return _in_columns(Transition(**rows), num_envs)


def check_single_agent(spec: EnvSpec) -> None:
    """The format has no place for several."""
    if spec.agents:
        raise InputError("a file of transitions holds a single agent's, and this run has several")


def _read_arrays(path: Path, needed: list[str]) -> dict[str, np.ndarray]:
    """The parts of an observation have names such as `obs.image` and `obs.0`."""
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise InputError(f"{path} is not an .npz file; write it with numpy.savez")
            file.seek(0)
            archive = np.load(file, allow_pickle=False)
            found = {
                name: np.asarray(archive[alias])
                for name in [*needed, "truncated"]
                for alias in reversed(_aliases(name))
                if alias in archive
            }
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"cannot read {path}: {cause}") from error
    if missing := [name for name in needed if name not in found]:
        raise InputError(
            f"{path} lacks the array {' and '.join(missing)}; it has {', '.join(archive.files)}"
        )
    return found


def _aliases(name: str) -> list[str]:
    field, dot, part = name.partition(".")
    return [alias + dot + part for alias in _NAMES[field]]


def _checked(
    name: str, array: np.ndarray, count: int, space: ArraySpace, is_bounded: bool
) -> np.ndarray:
    shape = (count, *space.shape)
    # A column of single numbers comes as [n] or as [n, 1].
    is_shaped = [n for n in array.shape if n != 1] == [n for n in shape if n != 1]
    if not is_shaped or array.shape[:1] != (count,) or array.dtype.kind not in "biuf":
        raise InputError(
            f"{name} must be numbers of the shape {shape}, not {array.dtype} of {array.shape}"
        )
    array = array.reshape(shape)
    with np.errstate(all="ignore"):
        cast = array.astype(space.dtype)
    fits = np.isfinite(cast) if space.dtype.kind == "f" else cast == array
    if is_bounded:
        low, high = space.low, space.high
        slack = _ROUNDING * (high - low) if space.dtype.kind == "f" else 0
        fits &= (low - slack <= cast) & (cast <= high + slack)
    if not fits.all():
        row = np.argwhere(~fits)[0, 0]
        raise InputError(
            f"row {row} of {name} is {array[row]}, which is no finite value of {space}"
        )
    return cast


def _in_columns(rows: Transition, num_envs: int) -> Transition:
    """Cuts `[row]` transitions into `num_envs` columns, with holes to fill up the last."""
    length = -(-len(rows.valid) // num_envs)

    def lay_out(leaf: np.ndarray) -> np.ndarray:
        padded = np.zeros((num_envs * length, *leaf.shape[1:]), leaf.dtype)
        padded[: len(leaf)] = leaf
        return padded.reshape(num_envs, length, *leaf.shape[1:]).swapaxes(0, 1)

    columns: Any = jax.tree.map(lay_out, rows)
    columns.truncated[-1] |= columns.valid[-1] & ~columns.terminated[-1]
    return Transition(*columns)
