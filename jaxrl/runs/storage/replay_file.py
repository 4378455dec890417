"""Transitions as an `.npz` file: one row each, in order of time, in the environment's own units."""

import contextlib
import io
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl._platform.files import check_file, saving
from jaxrl.core.errors import InputError
from jaxrl.core.spaces import ArraySpace, Box, Space, map_space
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Transition
from jaxrl.memory.frames import Frames
from jaxrl.memory.replay import Cursor, ReplayState, contents
from jaxrl.ops.trees import named_leaves, replace_leaves
from jaxrl.runs.storage.checkpoint import MEMORY, Checkpoint, read_newest
from jaxrl.runs.storage.folder import RunFolder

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
# NumPy reads as long a header as a file claims, and only then refuses one of over 10,000 bytes.
_HEADER_BYTES = 2**14


# What a member of the archive says of its array: the member's name, the shape and the dtype.
_Header = tuple[str, tuple[int, ...], np.dtype]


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
    """Reads and checks a file, and lays it out as `[time, env]` for a buffer of that size."""
    check_single_agent(spec)
    parts = map_space(lambda part: part, spec.observation_space)
    observed = {"obs": parts, "next_obs": parts}
    flag = Box(0, 1, (), np.uint8)
    acted = {"action": map_space(lambda part: part, spec.action_space)}
    spaces = named_leaves(observed | acted) | {
        "reward": Box(-np.inf, np.inf, ()),
        "terminated": flag,
        "truncated": flag,
    }
    arrays = _read_arrays(path, spaces, length * num_envs)
    count = len(arrays["reward"])
    arrays.setdefault("truncated", np.zeros(count))

    def checked(name: str, is_bounded: bool = True) -> np.ndarray:
        return _checked(f"{name} in {path}", arrays[name], spaces[name], is_bounded)

    # Environments often leave the bounds that their Box states.
    read = {
        name: checked(name, not isinstance(x, Box)) for name, x in named_leaves(observed).items()
    }
    obs, next_obs = (replace_leaves(observed, read)[name] for name in observed)
    action = replace_leaves(acted, {name: checked(name) for name in named_leaves(acted)})["action"]
    terminated = checked("terminated") > 0
    # An n-step window must not run on where the next row is of another episode.
    matches = jax.tree.map(
        lambda x, y: (x[:-1] == y[1:]).all(axis=tuple(range(1, x.ndim))), next_obs, obs
    )
    goes_on = np.append(np.all(jax.tree.leaves(matches), axis=0), np.False_)
    rows: dict[str, Any] = {
        "obs": obs,
        "action": spec.from_env_action(action),
        "reward": checked("reward"),
        "next_obs": next_obs,
        "terminated": terminated,
        "truncated": (checked("truncated") > 0) | ~(goes_on | terminated),
        "valid": np.ones(count, bool),
    }
    return _in_columns(Transition(**rows), num_envs)


def check_single_agent(spec: EnvSpec) -> None:
    """The format has no place for several."""
    if spec.agents:
        raise InputError("a file of transitions holds a single agent's, and this run has several")


def _read_arrays(path: Path, spaces: dict[str, ArraySpace], capacity: int) -> dict[str, np.ndarray]:
    """Checks all headers first: a small file can claim, or unpack to, arrays of any size."""
    with _opened(path) as archive:
        headers = _read_headers(path, archive, list(spaces))
        _, reward_shape, _ = headers["reward"]
        count = (reward_shape or (1,))[0]
        if count < 1:
            raise InputError(f"{path} holds {count:,} transitions")
        if count > capacity:
            raise InputError(
                f"{path} holds {count:,} transitions; the replay buffer takes {capacity:,}, so "
                "raise replay_size"
            )
        for name, header in headers.items():
            _check_header(f"{name} in {path}", header, (count, *spaces[name].shape))
        arrays = {}
        for name, (member_name, _, _) in headers.items():
            with archive.open(member_name) as member:
                array = np.lib.format.read_array(member, allow_pickle=False)
            arrays[name] = array.reshape(count, *spaces[name].shape)
    return arrays


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    """Names the file if opening or reading it fails."""
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise InputError(f"{path} is not an .npz file; write it with numpy.savez")
            with zipfile.ZipFile(file) as archive:
                yield archive
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"cannot read {path}: {cause}") from error


def _read_headers(path: Path, archive: zipfile.ZipFile, names: list[str]) -> dict[str, _Header]:
    """The parts of an observation or an action have names such as `obs.image` and `obs.0`."""
    members = {member.removesuffix(".npy"): member for member in archive.namelist()}
    headers = {}
    for name in names:
        if found := [members[alias] for alias in _aliases(name) if alias in members]:
            headers[name] = _read_header(archive, found[0])
    if missing := [name for name in names if name not in headers and name != "truncated"]:
        raise InputError(
            f"{path} lacks the array {' and '.join(missing)}; it has {', '.join(members)}"
        )
    return headers


def _read_header(archive: zipfile.ZipFile, member: str) -> _Header:
    with archive.open(member) as file:
        start = io.BytesIO(file.read(_HEADER_BYTES))
    if np.lib.format.read_magic(start) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(start)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(start)
    return member, shape, dtype


def _aliases(name: str) -> list[str]:
    field, dot, part = name.partition(".")
    return [alias + dot + part for alias in _NAMES[field]]


def _check_header(name: str, header: _Header, shape: tuple[int, ...]) -> None:
    _, found, dtype = header
    # A column of single numbers comes as [n] or as [n, 1].
    is_shaped = [n for n in found if n != 1] == [n for n in shape if n != 1]
    if not is_shaped or found[:1] != shape[:1] or dtype.kind not in "biuf":
        raise InputError(f"{name} must be numbers of the shape {shape}, not {dtype} of {found}")


def _checked(name: str, array: np.ndarray, space: ArraySpace, is_bounded: bool) -> np.ndarray:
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
    """Cuts `[row]` transitions into `num_envs` columns, with invalid ones to fill up the last."""
    length = -(-len(rows.valid) // num_envs)

    def lay_out(leaf: np.ndarray) -> np.ndarray:
        padded = np.zeros((num_envs * length, *leaf.shape[1:]), leaf.dtype)
        padded[: len(leaf)] = leaf
        return padded.reshape(num_envs, length, *leaf.shape[1:]).swapaxes(0, 1)

    columns: Any = jax.tree.map(lay_out, rows)
    columns.truncated[-1] |= columns.valid[-1] & ~columns.terminated[-1]
    return Transition(*columns)


def export_replay(
    source: RunFolder | Checkpoint, spec: EnvSpec, seed_index: int, path: Path
) -> int:
    """Writes a seed's replay buffer to a new `.npz` file, and returns its length."""
    if check_file(path).exists():
        raise InputError(f"{path} exists already; choose another name")

    def read(checkpoint: Checkpoint) -> Transition:
        if not checkpoint.has(f"{MEMORY}.storage"):
            raise InputError(
                "the run has no replay buffer: its agent uses none, "
                "or it was trained with checkpoint_replay=false"
            )
        arrays = checkpoint.read(name for name in checkpoint.shapes if name.startswith(MEMORY))
        of_seed = {name.removeprefix(f"{MEMORY}."): x[seed_index] for name, x in arrays.items()}
        return _held(spec.observation_space, of_seed)

    check_single_agent(spec)
    held = read_newest(source, read) if isinstance(source, RunFolder) else read(source)
    return write_replay_file(path, held, spec)


def _held(space: Space, arrays: dict[str, Any]) -> Transition:
    """The transitions in a buffer's arrays, which are named by their dotted paths."""
    leaf: Any = 0
    obs, frames, kept = map_space(lambda _: leaf, space), None, None
    if "frames.ages" in arrays:
        frames = Frames(space, arrays["frames.ages"].shape[-1])
        obs, kept = frames.without_stacks(obs), jax.eval_shape(lambda: frames.init(1, 1))
    rows = Transition(obs, leaf, leaf, obs, leaf, leaf, leaf)
    layout = ReplayState(rows, Cursor(leaf, leaf), frames=kept)
    return contents(replace_leaves(layout, arrays), frames)
