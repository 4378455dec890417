"""A run's returns on a grid of shifted environments: its robustness."""

import dataclasses
import itertools
import numbers
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl.analysis.html import as_block, as_picture, as_table, escaped
from jaxrl.analysis.plots.curves import tidy
from jaxrl.analysis.plots.drawing import AS_TYPED, check_picture, new_figure, saved, shortened
from jaxrl.analysis.statistics import with_interval
from jaxrl.core.errors import InputError
from jaxrl.core.text import aligned, as_typed
from jaxrl.core.types import PyTree
from jaxrl.envs.families import AnyEnv
from jaxrl.envs.registry import make_env, traced_settings
from jaxrl.runs.config.choices import read_choices
from jaxrl.runs.config.presets import ENV_PREFIX
from jaxrl.runs.config.settings import read_env_settings
from jaxrl.training.scores import DROPPED, EvalResult, mean_scores

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_POINTS = 1000
# Maps an environment and a list of its params, or `None`, to one result per params.
Play = Callable[[AnyEnv, Sequence[PyTree] | None], list[EvalResult]]


@dataclasses.dataclass(frozen=True, repr=False)
class GridScores:
    """The result of `Run.evaluate_grid`. It prints as a table, and shows itself in a notebook.

    Attributes:
        title: The run's title, and the model that the shifts start from.
        rows: For each point, its `settings`, each seed's `eval_return` and `eval_length`, the
            interquartile mean of the returns as `score`, and that mean's 95% `interval`.
    """

    title: str
    rows: list[dict[str, Any]]

    def __repr__(self) -> str:
        return "\n".join([self.title, *aligned(self._cells())])

    def _repr_html_(self) -> str:
        header, *rows = self._cells()
        picture = as_picture("return against the shift", self.plot())
        return as_block(f"<p><b>{escaped(self.title)}</b></p>{picture}{as_table(header, rows)}")

    def plot(self, path: str | Path | None = None) -> "Figure":
        """Draws the score against the first setting, with a curve per combination of the others."""
        check_picture(path)
        first, *others = self.rows[0]["settings"]
        curves: dict[str, list[dict[str, Any]]] = {}
        for row in self.rows:
            label = ", ".join(f"{name}={as_typed(row['settings'][name])}" for name in others)
            curves.setdefault(label, []).append(row)
        figure = new_figure(7, 4)
        axes = figure.subplots()
        for label, rows in curves.items():
            is_numeric = all(isinstance(row["settings"][first], numbers.Real) for row in rows)
            if is_numeric:
                rows.sort(key=lambda row: row["settings"][first])
            shifts = [row["settings"][first] for row in rows]
            if not is_numeric:
                shifts = [shortened(as_typed(shift)).replace("$", r"\$") for shift in shifts]
            scores = [row["score"] for row in rows]
            axes.plot(shifts, scores, marker="o", label=shortened(label).replace("$", r"\$"))
            axes.fill_between(shifts, *np.transpose([x["interval"] for x in rows]), alpha=0.2, lw=0)
        if others:
            axes.legend(frameon=False, fontsize="small")
        has_seeds = len(self.rows[0]["eval_return"]) > 1
        axes.set_ylabel("return\n(interquartile mean, 95% interval)" if has_seeds else "return")
        axes.set_xlabel(shortened(first), **AS_TYPED)
        axes.set_title(shortened(self.title), **AS_TYPED)
        tidy(axes, "")
        return saved(figure, path)

    def _cells(self) -> list[list[str]]:
        cells = [[*self.rows[0]["settings"], "return", "95% interval", "length"]]
        for row in self.rows:
            low, high = row["interval"]
            interval = f"{low:,.1f} to {high:,.1f}" if len(row["eval_return"]) > 1 else "-"
            shifts = map(as_typed, row["settings"].values())
            length = np.mean(row["eval_length"])
            cells.append([*shifts, f"{row['score']:,.1f}", interval, f"{length:,.0f}"])
        if any(DROPPED in row for row in self.rows):
            counts = (f"{sum(row.get(DROPPED, ())):,}" for row in self.rows)
            for line, cell in zip(cells, ["non-finite episodes", *counts], strict=True):
                line.append(cell)
        return cells


def read_grid(grid: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Every combination of the values, as settings for `make_env`."""
    if not (isinstance(grid, Mapping) and grid):
        raise InputError('the grid must map settings to values, as in {"env.mass": [0.5, 1, 2]}')
    choices = {}
    for name, given in grid.items():
        if not name.startswith(ENV_PREFIX):
            raise InputError(f"the grid takes the environment's settings, as env.NAME, not {name}")
        choices[name.removeprefix(ENV_PREFIX)] = read_choices(name, given)
    if np.prod([float(len(values)) for values in choices.values()]) > _MAX_POINTS:
        raise InputError(f"a grid has at most {_MAX_POINTS:,} points")
    points = itertools.product(*choices.values())
    return [read_env_settings(dict(zip(choices, point, strict=True))) for point in points]


def score_grid(
    points: list[dict[str, Any]], env_id: str | None, build: Callable[..., AnyEnv], play: Play
) -> list[dict[str, Any]]:
    """The rows of `GridScores`. Points that differ only in `params` share one compilation."""
    first: Any = build(**points[0])
    if points[0].keys() <= traced_settings(env_id, first).keys():
        results = play(first, [make_env(first, **point).params for point in points])
    else:
        envs = [first, *(build(**point) for point in points[1:])]
        results = [play(env, None)[0] for env in envs]
    rows = []
    for point, result in zip(points, results, strict=True):
        scores = mean_scores(result)
        score, *interval = with_interval(np.array(scores["eval_return"]))
        settings = {ENV_PREFIX + name: value for name, value in point.items()}
        rows.append({"settings": settings, "score": score, "interval": interval} | scores)
    return rows
