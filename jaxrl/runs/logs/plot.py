"""`jaxrl.plot`."""

import contextlib
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from jaxrl._platform.files import read_json
from jaxrl.analysis.experiments import History, stored_seeds
from jaxrl.analysis.plots.curves import draw
from jaxrl.core.errors import InputError
from jaxrl.runs.logs.display import NotebookPicture
from jaxrl.runs.logs.rows import as_metrics, read_rows
from jaxrl.runs.run import Run
from jaxrl.runs.storage.checkpoint import read_newest
from jaxrl.runs.storage.folder import RunFolder

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Runs = Iterable[Run | str | Path] | Run | str | Path
_SECONDS_BETWEEN_DRAWINGS = 1.0


def plot(
    runs: Runs | Mapping[Any, Runs],
    path: str | Path | None = None,
    *,
    metric: str | None = None,
    x: Literal["steps", "seconds"] = "steps",
    follow: bool = False,
) -> "Figure":
    """Draws runs on one figure: the interquartile mean over seeds, with a 95% bootstrap interval.

    Args:
        runs: Runs or their folders, finished or not. Runs that differ only in their seeds make
            one curve. In a dict, each label has one curve, of a run or of several.
        path: Where to save the figure, if anywhere.
        metric: A name from `metrics.jsonl`. Default: the returns.
        x: Environment steps, or wall-clock seconds without compilation.
        follow: Draws again every second, in a notebook's cell and to `path`, until no other
            process trains in these folders.
    """
    labelled = _labelled(runs)
    folders = [RunFolder(run) for _, run in labelled if follow and not isinstance(run, Run)]
    with NotebookPicture() as picture:
        while True:
            # Asked first, so that the last figure has every row.
            goes_on = any(folder.is_being_written() for folder in folders)
            histories = [read_history(run)._replace(label=label) for label, run in labelled]
            is_logged = metric is None or any(metric in each.metrics for each in histories)
            if not goes_on:
                return draw(histories, path, metric=metric, x=x)
            if is_logged:
                picture.show(draw(histories, path, metric=metric, x=x))
            time.sleep(_SECONDS_BETWEEN_DRAWINGS)


def _labelled(runs: Runs | Mapping[Any, Runs]) -> list[tuple[str | None, Run | str | Path]]:
    if not isinstance(runs, Mapping):
        return [(None, run) for run in ([runs] if isinstance(runs, Run | str | Path) else runs)]
    by_label = {str(label): _labelled(each) for label, each in runs.items()}
    if empty := [label for label, each in by_label.items() if not each]:
        raise InputError(f"the label {empty[0]!r} has no run to plot")
    return [(label, run) for label, each in by_label.items() for _, run in each]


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
