"""Checkpoints that are held in memory: a run's last one if it has no folder, and given networks."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxrl.core.types import PyTree
from jaxrl.runs.progress import Progress
from jaxrl.runs.storage.checkpoint import Checkpoint, as_arrays


class HeldCheckpoint(Checkpoint):
    """The first rows of a `checkpoint_tree`, one for each seed of `progress`, on the host.

    Attributes:
        arrays: By path. On a CPU they share the memory of the tree's, and are read-only.
        changes: The entries of a manifest's `changes`, for the resumes that led here.
    """

    def __init__(self, tree: PyTree, progress: Progress) -> None:
        seeds = len(progress.best_steps)
        self.arrays = {name: np.asarray(x)[:seeds] for name, x in as_arrays(tree).items()}
        self.changes: list[dict[str, Any]] = []
        self.shapes = {name: array.shape for name, array in self.arrays.items()}
        self._dtypes = {name: array.dtype.name for name, array in self.arrays.items()}
        self._progress = copy.deepcopy(progress)

    def __str__(self) -> str:
        return "the run in memory"

    @property
    def progress(self) -> Progress:
        """A copy, since a resumed run changes its own."""
        return copy.deepcopy(self._progress)

    def read(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        # Copies, since XLA may write into the memory of an array that it is given.
        return {name: self.arrays[name].copy() for name in names}
