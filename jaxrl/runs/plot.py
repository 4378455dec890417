"""`jaxrl.plot`."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from jaxrl._platform.files import read_json
from jaxrl.analysis.experiments import History, stored_seeds
from jaxrl.analysis.plots.curves import draw
from jaxrl.core.errors import InputError
from jaxrl.runs.logs.rows import as_metrics, read_rows
from jaxrl.runs.run import Run
from jaxrl.runs.storage.checkpoint import read_newest
from jaxrl.runs.storage.folder import RunFolder

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot(
    runs: Iterable[Run | str | Path] | Run | str | Path,
    path: str | Path | None = None,
    *,
    metric: str | None = None,
    x: Literal["steps", "seconds"] = "steps",
) -> "Figure":
    """Draws runs on one figure: the interquartile mean over seeds, with a 95% bootstrap interval.

    Args:
        runs: Runs or their folders, finished or not. Runs that differ only in their seeds make
            one curve.
        path: Where to save the figure, if anywhere.
        metric: A name from `metrics.jsonl`. Default: the returns.
        x: Environment steps, or wall-clock seconds without compilation.
    """
    runs = [runs] if isinstance(runs, Run | str | Path) else runs
    return draw([read_history(run) for run in runs], path, metric=metric, x=x)


def read_history(run: Run | str | Path) -> History:
    """A run's config and metrics. Reading a folder needs no checkpoint and no user code."""
    if isinstance(run, Run):
        return History(run.path, run.config, run.metrics, run.summary["diverged_seeds"])
    folder = RunFolder(run)
    folder.read_manifest()
    config = read_json(folder.config)
    with folder.expecting_keys(folder.config):
        seeds = stored_seeds(config)
    metrics = as_metrics(read_rows(folder.metrics, seeds), seeds)
    return History(folder.path, config, metrics, _diverged_seeds(folder))


def _diverged_seeds(folder: RunFolder) -> list[int]:
    with contextlib.suppress(InputError):
        return list(read_json(folder.summary).get("diverged_seeds", []))
    with contextlib.suppress(InputError):
        return read_newest(folder, lambda newest: newest.progress.diverged_seeds)
    return []
