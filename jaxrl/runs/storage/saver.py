"""Writes a run's checkpoints while it trains."""

import copy
import ctypes
import importlib
import sys
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jaxrl._platform.files import sync
from jaxrl.core.types import PyTree
from jaxrl.runs.progress import Progress
from jaxrl.runs.storage import checkpoint
from jaxrl.runs.storage.checkpoint import oldest_first
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.training import distributed

# The default cadence: every half minute, unless saving would take over a thirtieth of the time.
_SECONDS_BETWEEN = 30.0
_PAUSE_PER_SECOND_OF_SAVING = 30.0


class Saver:
    """Writes checkpoints one at a time, each after the `logs`, and keeps the newest few."""

    def __init__(self, folder: RunFolder, keep: int, logs: Sequence[Path]) -> None:
        self._folder, self._keep, self._logs = folder, keep, logs
        self._pool = ThreadPoolExecutor(1)
        self._job: Future[None] | None = None
        self._due_at = time.monotonic() + _SECONDS_BETWEEN

    def is_due(self) -> bool:
        """Whether a timed checkpoint is due."""
        return self._job is None and time.monotonic() >= self._due_at

    def save(self, tree: PyTree, progress: Progress) -> None:
        """Copies `tree` to the host and writes it in a thread; with several processes, blocks."""
        self.wait()
        began = time.monotonic()
        if distributed.are_several():
            # A thread's collectives would interleave with training's.
            self._write(checkpoint.as_arrays(tree), progress, began)
            return
        # Two threads that import the same packages may each see them partly initialised.
        importlib.import_module("orbax.checkpoint")
        arrays = checkpoint.to_host(tree, len(progress.best_steps))
        self._job = self._pool.submit(self._write, arrays, copy.deepcopy(progress), began)

    def check(self) -> None:
        """Raises the error of a save that has failed."""
        if self._job and self._job.done():
            self.wait()

    def wait(self) -> None:
        """Waits for the save in progress, and raises its error."""
        job, self._job = self._job, None
        if job:
            job.result()

    def close(self) -> None:
        """Waits for the save in progress, without raising its error."""
        self._pool.shutdown()

    def _write(self, arrays: dict[str, Any], progress: Progress, began: float) -> None:
        folder = self._folder
        write = checkpoint.write_together if distributed.are_several() else checkpoint.write
        with folder.writing("a checkpoint"):
            # A resume does not log the rows before its checkpoint again.
            for log in self._logs if distributed.is_leader() else ():
                sync(log)
            write(folder.checkpoints / str(progress.steps), arrays, progress)
            for path in oldest_first(folder)[: -self._keep] if distributed.is_leader() else ():
                checkpoint.remove(path)
        # orbax's garbage keeps the mapping alive, and the arrays may be gigabytes.
        arrays.clear()
        _return_freed_memory()
        pause = _PAUSE_PER_SECOND_OF_SAVING * (time.monotonic() - began)
        self._due_at = time.monotonic() + max(_SECONDS_BETWEEN, pause)


def _return_freed_memory() -> None:
    """Returns freed memory to the OS. glibc keeps it per thread, so saves would add up."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
