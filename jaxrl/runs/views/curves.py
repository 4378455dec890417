"""Learning curves, of one run or several."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from jaxrl.core.errors import InputError, refuse_unknown
from jaxrl.core.text import printable
from jaxrl.core.values import read_value
from jaxrl.runs.config import describe
from jaxrl.runs.views.intervals import with_interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_RETURNS = {"episode_return": "training, with exploration", "eval_return": "evaluation, noise-free"}
_AXES = {"steps": "environment steps", "seconds": "wall-clock seconds, without compilation"}
# Runs that differ in these alone are more seeds of one experiment.
_INCIDENTAL = (
    "seed", "num_seeds", "checkpoint_every", "keep_checkpoints", "checkpoint_replay",
    "wandb_project",
)  # fmt: skip
_MAX_POINTS, _MAX_MARKERS, _MAX_LABEL = 500, 30, 60


class Curves(NamedTuple):
    """A run's folder, its stored config, and its `[seed, entry]` metrics."""

    path: Path | None
    config: dict[str, Any]
    metrics: dict[str, np.ndarray]

    @property
    def title(self) -> str:
        return describe(str(self.config.get("algorithm")), self.config.get("env"))

    @property
    def seeds(self) -> range:
        return range(self.config["seed"], self.config["seed"] + self.config["num_seeds"])


def draw(
    runs: Sequence[Curves], path: str | Path | None, *, metric: str | None, x: str
) -> "Figure":
    """One experiment gets its training and evaluation returns, and several their evaluations."""
    from matplotlib.ticker import EngFormatter

    from jaxrl.runs.views.figure import Figure

    x = read_value("x", x, Literal["steps", "seconds"])
    if not runs:
        raise InputError("name at least one run to plot")
    if metric is not None:
        refuse_unknown("metric", [metric], {name for run in runs for name in run.metrics})
    figure = Figure(figsize=(7, 4), dpi=130, layout="constrained")
    axes, groups = figure.subplots(), _experiments(runs)
    if len(groups) > 1:
        wanted = [(group, metric or "eval_return") for group in groups]
        labels = [
            f"{name}, {_count_seeds(group)}"
            for name, group in zip(_names(groups), groups, strict=True)
        ]
        title = " and ".join(dict.fromkeys(run.config.get("env") or "custom" for run in runs))
    else:
        wanted = [(groups[0], name) for name in ([metric] if metric else _RETURNS)]
        labels = [] if metric else list(_RETURNS.values())
        title = f"{runs[0].title}, {_count_seeds(groups[0])}"
    colours = (
        ["tab:gray", "C0"] if len(groups) == 1 and not metric else [f"C{n}" for n in range(10)]
    )
    lines = [
        _draw_band(axes, _series(group, name, x), colours[n % len(colours)], n // len(colours))
        for n, (group, name) in enumerate(wanted)
    ]
    if labels:
        # The labels are set afterwards: matplotlib hides those that start with an underscore.
        place = "best" if len(lines) <= 4 else "outside lower center"
        owner: Any = axes if place == "best" else figure
        legend = owner.legend(
            lines, ["-"] * len(lines), frameon=False, loc=place, ncols=1 if place == "best" else 2
        )
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set(text=_plain(label), parse_math=False, usetex=False)
    axes.set_title(_plain(title), parse_math=False, usetex=False)
    quantity = metric or ("evaluation return" if len(groups) > 1 else "episode return")
    if any(_seed_count(group) > 1 for group in groups):
        quantity += "\n(interquartile mean, 95% interval)"
    axes.set_ylabel("\n".join(map(_plain, quantity.split("\n"))), parse_math=False, usetex=False)
    axes.set(xlabel=_AXES[x], xlim=(0, None))
    if x == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    if path is not None:
        _save(figure, Path(path).expanduser())
    return figure


def _experiments(runs: Sequence[Curves]) -> list[list[Curves]]:
    """Groups the runs that are further seeds of one another."""

    def essence(run: Curves) -> dict[str, Any]:
        return {name: value for name, value in run.config.items() if name not in _INCIDENTAL}

    def belongs(run: Curves, group: list[Curves]) -> bool:
        # Code of the user's own is stored by name only, and may have changed under that name.
        is_known = run.config.get("env") and dict not in map(type, run.config.values())
        is_new = not any(set(run.seeds) & set(other.seeds) for other in group)
        return bool(is_known and is_new and essence(run) == essence(group[0]))

    groups: list[list[Curves]] = []
    for run in runs:
        if home := next((group for group in groups if belongs(run, group)), None):
            home.append(run)
        else:
            groups.append([run])
    return groups


def _names(groups: list[list[Curves]]) -> list[str]:
    """The folders' names, with as many parents as it takes to tell them apart."""
    paths = [group[0].path for group in groups]
    parents = [path.resolve().parent for path in paths if path]
    is_distinct = len({path.resolve().name for path in paths if path}) == len(parents)
    names = []
    for number, (path, group) in enumerate(zip(paths, groups, strict=True), 1):
        if path is None:
            name = f"{number}: {group[0].title}"
        else:
            base = path.resolve().parent if is_distinct else os.path.commonpath(parents)
            name = str(path.resolve().relative_to(base))
        names.append(name + (f" and {len(group) - 1} more" if len(group) > 1 else ""))
    return names


def _seed_count(group: list[Curves]) -> int:
    return sum(len(run.seeds) for run in group)


def _count_seeds(group: list[Curves]) -> str:
    """Also says how many diverged, since from there on the curve is that of the others."""
    count = _seed_count(group)
    last_rows = [run.metrics["updates"][:, -1] for run in group if "updates" in run.metrics]
    stopped = sum(int(np.isnan(row).sum()) for row in last_rows)
    return f"{count} seed{'s' * (count > 1)}" + (f" ({stopped} diverged)" if stopped else "")


def _series(group: list[Curves], metric: str, x: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each seed's known points."""
    return [
        (places[np.isfinite(values)], values[np.isfinite(values)])
        for run in group
        for places, values in zip(run.metrics[x], run.metrics.get(metric, ()), strict=False)
        if np.isfinite(values).any()
    ]


def _draw_band(
    axes: "Axes", series: list[tuple[np.ndarray, np.ndarray]], colour: str, style: int
) -> Any:
    """Seeds may have their points at different places, so each is read off between its own."""
    grid = np.unique(np.concatenate([[], *(places for places, _ in series)]))
    if len(grid) > _MAX_POINTS:
        grid = grid[np.linspace(0, len(grid) - 1, _MAX_POINTS).astype(int)]
    values = np.array([np.interp(grid, *seed, left=np.nan, right=np.nan) for seed in series])
    points = [with_interval(column[np.isfinite(column)]) for column in values.T]
    middle, low, high = np.reshape(points, (-1, 3)).T
    axes.fill_between(grid, low, high, color=colour, alpha=0.2, lw=0)
    marker, dashes = "o" if len(grid) <= _MAX_MARKERS else "", ("-", "--", ":")[style % 3]
    return axes.plot(grid, middle, color=colour, marker=marker, ms=4, ls=dashes)[0]


def _plain(text: str) -> str:
    text, half = printable(text), _MAX_LABEL // 2
    return text if len(text) <= _MAX_LABEL else f"{text[:half]}…{text[-half:]}"


def _save(figure: "Figure", path: Path) -> None:
    formats = figure.canvas.get_supported_filetypes()
    if path.suffix.lower().removeprefix(".") not in formats:
        raise InputError(f"cannot tell a picture format from {path}; end it in .png, .svg or .pdf")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
