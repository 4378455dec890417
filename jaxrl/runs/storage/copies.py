"""Writes a run that has ended into a new folder."""

import shutil
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxrl._platform.files import write_json
from jaxrl.core.errors import InputError
from jaxrl.core.spec import EnvSpec
from jaxrl.runs.config.settings import Config
from jaxrl.runs.logs.rows import Row, write_rows
from jaxrl.runs.logs.tensorboard import open_tensorboard
from jaxrl.runs.storage import checkpoint
from jaxrl.runs.storage.folder import LOCK, RunFolder
from jaxrl.runs.storage.held import HeldCheckpoint

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def write_run(
    folder: RunFolder,
    held: HeldCheckpoint,
    config: Config,
    spec: EnvSpec,
    rows: Sequence[Row],
    curve: "Figure",
) -> None:
    """The files that the run would have if it had been trained in this folder."""
    progress = held.progress
    folder.check_free()
    with folder.locked():
        folder.create(config, spec, held.changes)
        with folder.writing("the run"):
            write_rows(folder.metrics, rows)
            open_tensorboard(folder.tensorboard, rows)
            checkpoint.write(folder.checkpoints / str(progress.steps), held.arrays, progress)
            curve.savefig(folder.curve, format="png")
            write_json(folder.summary, progress.summary(config))


def copy_run(source: RunFolder, folder: RunFolder, steps: int) -> None:
    """Copies a folder, which must still be at the run's `steps`."""
    newest = checkpoint.read_newest(source, lambda found: found.progress.steps)
    if newest != steps or source.is_being_written():
        raise InputError(f"the run in {source} has gone on from step {steps:,}; load it again")
    if source.path in folder.path.parents:
        raise InputError(f"{folder} is inside the run's own folder; choose another")
    folder.check_free()
    with folder.locked(), folder.writing("the run"):
        folder.check_free()
        skipped = shutil.ignore_patterns(LOCK)
        shutil.copytree(source.path, folder.path, ignore=skipped, dirs_exist_ok=True)
