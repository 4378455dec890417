"""A run's checkpoints: arrays in orbax, by path, beside a JSON index with checksums."""

import contextlib
import dataclasses
import functools
import itertools
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from jaxrl._platform.files import PARTIAL, read_json, sync, to_json, write_json
from jaxrl.agents.state import AgentState
from jaxrl.core.errors import InputError
from jaxrl.core.types import PyTree
from jaxrl.ops.trees import host_zeros, is_key, named_leaves, replace_leaves
from jaxrl.runs.config.settings import Config
from jaxrl.runs.progress import Progress
from jaxrl.runs.storage.arrays import read_store, write_store
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.runs.storage.migrations import ADDED_LATER, WIDENED
from jaxrl.training import distributed
from jaxrl.training.footprint import SavedPart
from jaxrl.training.loop import RunState
from jaxrl.training.metrics import MetricSums

# Paths in a checkpoint.
AGENT, MEMORY = "state.agent", "state.memory"

FORMER = ".former"
_INDEX = "checkpoint.json"
Content = TypeVar("Content")


class DamagedCheckpointError(InputError):
    """A checkpoint is not as it was written."""

    def __init__(self, path: Path, cause: object) -> None:
        first_line = str(cause).partition("\n")[0][:200]
        super().__init__(f"the checkpoint {path} is damaged: {first_line}")


def saved_part(states: RunState, *, with_memory: bool) -> RunState:
    """The part of the run states that a checkpoint holds."""
    states = states.replace(collector=states.collector.replace(cached_starts=None))
    return states if with_memory else states.replace(memory=None)


def what_is_saved(config: Config, folder: RunFolder | None) -> SavedPart:
    """Picks what a run's checkpoints will hold of its states."""
    if folder is None:
        return lambda states: None
    return functools.partial(saved_part, with_memory=config.run.checkpoint_replay)


def checkpoint_tree(
    states: RunState, sums: MetricSums, best: AgentState, logged: AgentState, progress: Progress
) -> dict[str, PyTree]:
    """All that a checkpoint holds. The keys are part of the stored format."""
    tree = {"state": states, "tally": sums, "best": best}
    return tree if progress.steps == progress.logged_steps else tree | {"logged": logged}


def as_arrays(tree: PyTree) -> dict[str, Any]:
    """All leaves by path, with keys as their data."""
    leaves = named_leaves(tree)
    return {name: jax.random.key_data(x) if is_key(x) else x for name, x in leaves.items()}


def to_host(tree: PyTree, seeds: int) -> dict[str, np.ndarray]:
    """Copies of all leaves without the devices' padding, which stay good after a donation."""
    return {name: np.array(array, order="C")[:seeds] for name, array in as_arrays(tree).items()}


def write(path: Path, arrays: dict[str, np.ndarray], progress: Progress) -> None:
    """Writes a checkpoint. The folder appears only once it is whole and on the disk."""
    partial = _begin(path)
    try:
        _write_stores(partial, arrays, together=False)
        _publish(partial, path, arrays, progress)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_together(path: Path, arrays: dict[str, Any], progress: Progress) -> None:
    """`write` for all processes at once, each with its parts. Any padding is stored too."""
    with distributed.failing_together():
        if distributed.is_leader():
            _begin(path)
    partial = path.with_name(path.name + PARTIAL)
    _write_stores(partial, arrays, together=True)
    # Each has read a little of it back, which must be over before it is renamed.
    distributed.gather(None)
    with distributed.failing_together():
        if distributed.is_leader():
            _publish(partial, path, arrays, progress)


def _begin(path: Path) -> Path:
    partial = path.with_name(path.name + PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    return partial


def _write_stores(partial: Path, arrays: dict[str, Any], *, together: bool) -> None:
    # orbax refuses empty arrays, and the index says all about them.
    for store, names in _by_store(name for name in arrays if arrays[name].size).items():
        write_store(partial / store, {name: arrays[name] for name in names}, together=together)


def _publish(partial: Path, path: Path, arrays: dict[str, Any], progress: Progress) -> None:
    files, seeds = sorted(x for x in partial.rglob("*") if x.is_file()), len(progress.best_steps)
    index = {
        "standing": dataclasses.asdict(progress),
        "arrays": {name: [x.dtype.name, (seeds, *x.shape[1:])] for name, x in arrays.items()},
        "files": {file.relative_to(partial).as_posix(): _checksum(file) for file in files},
    }
    write_json(partial / _INDEX, sealed(index))
    for part in partial.rglob("*"):
        sync(part)
    # The same step can be saved twice, and a whole checkpoint must be in sight all along.
    former = path.with_name(path.name + FORMER)
    if path.exists():
        remove(former)
        path.rename(former)
    partial.rename(path)
    sync(path.parent)
    remove(former)


def sealed(index: dict[str, Any]) -> dict[str, Any]:
    """The index with a checksum of its own."""
    content = {name: entry for name, entry in index.items() if name != "crc32"}
    return content | {"crc32": zlib.crc32(to_json(content).encode())}


def remove(path: Path) -> None:
    """Removes a checkpoint, if it is there, such that a kill leaves no half of it in sight."""
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(path.rename(path.with_name(f"{path.name}.old{PARTIAL}")))


class Checkpoint:
    """An opened checkpoint. Arrays are read when asked for.

    They go through the host, which frees a checkpoint from the devices that wrote it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            index = read_json(path / _INDEX)
            self._progress = Progress.from_json(index["standing"])
            self.shapes = {name: tuple(shape) for name, (_, shape) in index["arrays"].items()}
            self._dtypes = {name: dtype for name, (dtype, _) in index["arrays"].items()}
            self._checksums = dict(index["files"])
        except (InputError, KeyError, TypeError, ValueError, AttributeError) as error:
            raise DamagedCheckpointError(path, f"its {_INDEX} cannot be read") from error
        if index != sealed(index):
            raise DamagedCheckpointError(path, f"its {_INDEX} has changed")
        if str(self.progress.steps) != path.name.removesuffix(FORMER):
            raise DamagedCheckpointError(path, f"it says that it is of step {self.progress.steps}")

    def __str__(self) -> str:
        return f"the checkpoint {self.path}"

    @property
    def progress(self) -> Progress:
        """The run's counters and scores."""
        return self._progress

    def has(self, part: str) -> bool:
        """Whether any array's path starts with `part`."""
        return any(name.startswith(f"{part}.") for name in self.shapes)

    def predates(self, name: str) -> bool:
        """Whether the checkpoint was written before the format had an array at this path."""
        return name not in self.shapes and ADDED_LATER.fullmatch(name) is not None

    def read(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """The arrays at these paths."""
        shapes = {name: self.shapes[name] for name in names}
        arrays = {name: np.empty(0, self._dtypes[name]) for name in shapes}
        for store, filled in _by_store(name for name in shapes if all(shapes[name])).items():
            try:
                self._verify(store)
                arrays |= read_store(self.path / store, filled)
            except (MemoryError, DamagedCheckpointError):
                raise
            except Exception as error:  # orbax and tensorstore raise plain `Exception`s too.
                raise DamagedCheckpointError(self.path, error) from error
        return {name: arrays[name][: shape[0]].reshape(shape) for name, shape in shapes.items()}

    def restore(self, like: PyTree, remedy: str) -> PyTree:
        """Reads the leaves that `like` describes, on the host. `remedy` is for one that misfits."""
        leaves = named_leaves(like)
        wanted = {name: leaf for name, leaf in leaves.items() if not self.predates(name)}
        for name, leaf in wanted.items():
            stored = jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf
            dtypes = self._dtypes.get(name), stored.dtype.name
            is_alike = dtypes[0] == dtypes[1] or dtypes in WIDENED
            if self.shapes.get(name) != stored.shape or not is_alike:
                raise InputError(
                    f"{self} has no {name} "
                    f"of type {stored.dtype.name}{list(stored.shape)}; {remedy}"
                )
        arrays: dict[str, Any] = self.read(wanted)
        for name, leaf in wanted.items():
            if is_key(leaf):
                arrays[name] = jax.random.wrap_key_data(arrays[name], dtype=leaf.dtype)
            else:
                arrays[name] = arrays[name].astype(leaf.dtype, copy=False)
        added = host_zeros({name: leaf for name, leaf in leaves.items() if name not in wanted})
        return replace_leaves(like, arrays | added)

    def _verify(self, store: str) -> None:
        """The store has no checksums of its own on the arrays' content."""
        for name, checksum in self._checksums.items():
            file = self.path / name
            if name.startswith(f"{store}/") and not (
                file.is_file() and _checksum(file) == checksum
            ):
                raise DamagedCheckpointError(self.path, f"{name} is missing or has changed")


def _by_store(names: Iterable[str]) -> dict[str, list[str]]:
    """The replay buffer is stored apart, so that a policy opens without a look at it."""
    stores: dict[str, list[str]] = {}
    for name in names:
        stores.setdefault("memory" if name.startswith(f"{MEMORY}.") else "arrays", []).append(name)
    return stores


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while piece := file.read(2**20):
            checksum = zlib.crc32(piece, checksum)
    return checksum


def oldest_first(folder: RunFolder) -> list[Path]:
    """The folders of the run's checkpoints."""
    paths = [p for p in folder.checkpoints.glob("*") if p.name.removesuffix(FORMER).isdecimal()]
    return sorted(paths, key=lambda path: (_steps(path), path.suffix != FORMER))


def read_newest(folder: RunFolder, read: Callable[[Checkpoint], Content]) -> Content:
    """Applies `read` to the newest checkpoint that is not damaged, and warns of those that are."""
    damage: list[DamagedCheckpointError] = []
    for path in reversed(oldest_first(folder)):
        try:
            content = read(Checkpoint(path))
        except DamagedCheckpointError as error:
            if not path.exists():  # The run is under way, and has just replaced it.
                return read_newest(folder, read)
            damage.append(error)
            continue
        for fault in damage:
            warnings.warn(f"{fault}; using the one of step {_steps(path):,}", stacklevel=2)
        return content
    if damage:
        raise InputError(f"{damage[0]}; no other is whole, but --config can rerun the run")
    if folder.summary.exists():
        raise InputError(f"the run in {folder} has lost its checkpoints, but --config can rerun it")
    raise InputError(f"the run in {folder} has no checkpoint yet")


def tidy(folder: RunFolder, steps: int) -> None:
    """Drops half-written checkpoints, and sets those beyond `steps` aside as damaged."""
    for path in folder.checkpoints.glob(f"*{PARTIAL}"):
        shutil.rmtree(path)
    for path in oldest_first(folder):
        if _steps(path) > steps:
            names = (path.with_name(f"{path.name}.damaged-{n}") for n in itertools.count(1))
            path.rename(next(name for name in names if not name.exists()))


def _steps(path: Path) -> int:
    return int(path.name.removesuffix(FORMER))
