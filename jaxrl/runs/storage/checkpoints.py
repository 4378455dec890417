"""A run's checkpoints: finding the newest whole one, and adding more while it trains."""

import copy
import ctypes
import importlib
import itertools
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from jaxrl.core.errors import InputError
from jaxrl.core.types import PyTree
from jaxrl.runs.standing import Standing
from jaxrl.runs.storage import checkpoint
from jaxrl.runs.storage.checkpoint import FORMER, Checkpoint, DamagedCheckpointError
from jaxrl.runs.storage.files import PARTIAL, sync
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.training import hosts

Content = TypeVar("Content")

# The default cadence: every half minute, unless saving would take over a thirtieth of the time.
_SECONDS_BETWEEN = 30.0
_PAUSE_PER_SECOND_OF_SAVING = 30.0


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


class Saver:
    """Writes checkpoints one at a time, each after the `logs`, and keeps the newest few."""

    def __init__(self, folder: RunFolder, keep: int, logs: Sequence[Path]) -> None:
        self._folder, self._keep, self._logs = folder, keep, logs
        self._pool = ThreadPoolExecutor(1)
        self._job: Future[None] | None = None
        self._due_at = time.monotonic() + _SECONDS_BETWEEN

    def is_due(self) -> bool:
        """Says whether the clock calls for a checkpoint."""
        return self._job is None and time.monotonic() >= self._due_at

    def save(self, tree: PyTree, standing: Standing) -> None:
        """Returns as soon as it has a copy of `tree`, which a thread then writes."""
        self.wait()
        began = time.monotonic()
        if hosts.are_several():
            # A thread's exchanges would mix with those of training.
            self._write(checkpoint.as_arrays(tree), standing, began)
            return
        # Two threads that import the same packages may each see them half done.
        importlib.import_module("orbax.checkpoint")
        arrays = checkpoint.to_host(tree, len(standing.best_steps))
        self._job = self._pool.submit(self._write, arrays, copy.deepcopy(standing), began)

    def check(self) -> None:
        """Raises the error of a save that has failed."""
        if self._job and self._job.done():
            self.wait()

    def wait(self) -> None:
        """Waits for the save under way, and raises its error."""
        job, self._job = self._job, None
        if job:
            job.result()

    def close(self) -> None:
        """Lets the save under way end, come what may."""
        self._pool.shutdown()

    def _write(self, arrays: dict[str, Any], standing: Standing, began: float) -> None:
        folder = self._folder
        write = checkpoint.write_together if hosts.are_several() else checkpoint.write
        with folder.writing("a checkpoint"):
            # A resume does not log again what came before its checkpoint.
            for log in self._logs if hosts.is_leader() else ():
                sync(log)
            write(folder.checkpoints / str(standing.steps), arrays, standing)
            for path in oldest_first(folder)[: -self._keep] if hosts.is_leader() else ():
                checkpoint.remove(path)
        # orbax's garbage keeps the mapping alive, and the arrays may be gigabytes.
        arrays.clear()
        _return_freed_memory()
        pause = _PAUSE_PER_SECOND_OF_SAVING * (time.monotonic() - began)
        self._due_at = time.monotonic() + max(_SECONDS_BETWEEN, pause)


def _steps(path: Path) -> int:
    return int(path.name.removesuffix(FORMER))


def _return_freed_memory() -> None:
    """Each of a save's threads keeps what it has freed under glibc, so saves would add up."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
