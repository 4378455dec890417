"""The figures of a comparison. An algorithm has the same colour in all of them."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl.analysis.plots.curves import X_AXES, Curve, add_legend, draw_curve, line_style, tidy
from jaxrl.analysis.plots.drawing import AS_TYPED, new_figure, shortened
from jaxrl.studies.comparison.collect import Result
from jaxrl.studies.comparison.estimates import Estimates

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


_MAX_COLUMNS, _LEGEND_LETTERS_PER_INCH = 5, 8


def draw_tasks(results: Mapping[tuple[str, str], Result], names: Sequence[str], x: str) -> "Figure":
    """A panel of learning curves for each task."""
    tasks = list(dict.fromkeys(task for task, _ in results))
    rows = math.ceil(len(tasks) / min(max(math.ceil(len(tasks) ** 0.5), 3), _MAX_COLUMNS))
    columns = math.ceil(len(tasks) / rows)
    figure = _figure(max(3.3 * columns, 6), 2.4 * rows + 0.7, names)
    for place, task in enumerate(tasks, 1):
        axes = figure.add_subplot(rows, columns, place)
        for index, name in enumerate(names):
            if result := results.get((task, name)):
                draw_curve(
                    axes, Curve(result.experiment, "eval_return", name, *line_style(index)), x
                )
        title = "\n(".join(map(shortened, task.split(" (", 1)))
        axes.set_title(title, fontsize="medium", **AS_TYPED)
        axes.set_xlim(0, None)
        tidy(axes, x)
        if place > len(tasks) - columns:
            axes.set_xlabel(X_AXES[x].partition(",")[0])
    figure.supylabel("evaluation return (IQM, 95% interval)", fontsize="medium")
    return figure


def draw_aggregates(comparison: Estimates) -> "Figure":
    """The interquartile means, the performance profiles, and the probabilities of improvement."""
    names = comparison.algorithms
    pairs = list(itertools.combinations(range(len(names)), 2))
    count = 2 + bool(pairs)
    figure = _figure(4.2 * count, max(3.4, 1.2 + 0.25 * len(pairs)), names)
    means, profiles, *others = figure.subplots(1, count, squeeze=False)[0]
    estimates = [comparison.aggregates[name]["iqm"] for name in names]
    _draw_intervals(means, [shortened(name) for name in names], estimates, range(len(names)))
    means.set_xlabel("interquartile mean of normalised scores")
    for index, name in enumerate(names):
        profile = comparison.profiles[name]
        colour, dashes = line_style(index)
        profiles.fill_between(
            profile["above"], profile["low"], profile["high"], color=colour, alpha=0.2, lw=0
        )
        profiles.plot(profile["above"], profile["share"], color=colour, ls=dashes)
    profiles.set(xlabel="normalised score", ylabel="share of seeds above it", ylim=(-0.03, 1.03))
    for axes in others:
        labels = [f"{shortened(names[i])} > {shortened(names[j])}" for i, j in pairs]
        estimates = [comparison.improvement[names[i]][names[j]] for i, j in pairs]
        _draw_intervals(axes, labels, estimates, [first for first, _ in pairs])
        axes.axvline(0.5, color="tab:gray", lw=1)
        axes.set(xlabel="probability of improvement", xlim=(-0.03, 1.03))
    for axes in figure.axes:
        tidy(axes, "")
    return figure


def _draw_intervals(
    axes: "Axes", labels: Sequence[str], estimates: Sequence[Any], styles: Sequence[int]
) -> None:
    for row, ((middle, *interval), style) in enumerate(zip(estimates, styles, strict=True)):
        colour, _ = line_style(style)
        axes.plot(interval, [row, row], color=colour, lw=8, alpha=0.35, solid_capstyle="butt")
        axes.plot(middle, row, "o", color=colour)
    axes.set_yticks(np.arange(len(labels)), labels, fontsize="small", **AS_TYPED)
    axes.set_ylim(len(labels) - 0.5, -0.5)


def _figure(width: float, height: float, names: Sequence[str]) -> "Figure":
    """An empty figure with the algorithms' legend below it."""
    from matplotlib.lines import Line2D

    labels = [shortened(name) for name in names]
    fitting = int(width * _LEGEND_LETTERS_PER_INCH / (max(map(len, labels)) + 6))
    columns = min(max(fitting, 1), len(names))
    height += 0.25 * math.ceil(len(names) / columns)
    figure = new_figure(width, height, dpi=110)
    lines = [Line2D([], [], color=x, ls=y) for x, y in map(line_style, range(len(names)))]
    add_legend(figure, lines, labels, loc="outside lower center", ncols=columns)
    return figure
