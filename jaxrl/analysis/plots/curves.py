"""Learning curves, of one run or several."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from jaxrl.analysis.experiments import Experiment, History, group, names
from jaxrl.analysis.plots.drawing import AS_TYPED, check_picture, new_figure, saved, shortened
from jaxrl.analysis.statistics import with_interval
from jaxrl.core.errors import InputError, refuse_unknown
from jaxrl.core.values import or_default, read_value

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

X_AXES = {"steps": "environment steps", "seconds": "wall-clock seconds, without compilation"}
_QUANTITIES = {"eval_return": "evaluation return", "episode_return": "training return"}
_SUCCESS_BESIDE = {"eval_return": "eval_success_rate", "episode_return": "success_rate"}
_MAX_POINTS, _MAX_MARKERS, _MAX_INNER_LEGEND = 500, 30, 4
_MAX_AGENT_PANELS, _DASHES = 6, ("-", "--", ":")


class Curve(NamedTuple):
    """One metric of an experiment, and how it is drawn."""

    experiment: Experiment
    metric: str
    label: str
    colour: str
    dashes: str = "-"


def draw(
    runs: Sequence[History], path: str | Path | None, *, metric: str | None, x: str
) -> "Figure":
    """Plots the training and evaluation returns of one experiment, or compares several.

    Success rates get a panel if all runs report them, and so do per-agent returns.
    """
    check_picture(path)
    x = read_value("x", x, Literal["steps", "seconds"])
    if not runs:
        raise InputError("name at least one run to plot")
    if metric is not None:
        refuse_unknown("metric", [metric], {name for run in runs for name in run.metrics})
    experiments = group(runs)
    title, quantity, curves = (_describe if len(experiments) == 1 else _compare)(
        experiments, metric
    )
    has_success = metric is None and all("eval_success_rate" in run.metrics for run in runs)
    of_agents = [] if metric else _of_agents(runs, curves)
    further = has_success + len(of_agents)

    figure = new_figure(7, 4 + 2.5 * further)
    panels = figure.subplots(1 + further, sharex=True, squeeze=False)[:, 0]
    lines = _draw_panel(panels[0], quantity, curves, x)
    if has_success:
        rates = [curve._replace(metric=_SUCCESS_BESIDE[curve.metric]) for curve in curves]
        _draw_panel(panels[1], "success rate", rates, x)
        panels[1].set_ylim(-0.03, 1.03)
    for axes, (label, agent_curves) in zip(panels[1 + has_success :], of_agents, strict=True):
        drawn = _draw_panel(axes, label, agent_curves, x)
        if len(experiments) == 1:
            agents = [shortened(curve.label) for curve in agent_curves]
            add_legend(axes, drawn, agents, fontsize="small", ncols=-(-len(agent_curves) // 6))
    labels = [curve.label for curve in curves]
    if len(curves) > _MAX_INNER_LEGEND:
        figure.set_figheight(figure.get_figheight() + 0.22 * len(lines))
        add_legend(figure, lines, labels, loc="outside lower center")
    elif len(curves) > 1:
        add_legend(panels[0], lines, labels)
    panels[0].set_title(shortened(title), **AS_TYPED)
    panels[-1].set(xlabel=X_AXES[x], xlim=(0, None))
    return saved(figure, path)


def _draw_panel(axes: "Axes", quantity: str, curves: list[Curve], x: str) -> list[Any]:
    has_seeds = any(len(curve.experiment.seeds) > 1 for curve in curves)
    axes.set_ylabel(
        shortened(quantity) + "\n(interquartile mean, 95% interval)" * has_seeds, **AS_TYPED
    )
    tidy(axes, x)
    return [draw_curve(axes, curve, x) for curve in curves]


def tidy(axes: "Axes", x: str) -> None:
    """Sets a panel's grid and frame, and abbreviates step counts on the x axis."""
    from matplotlib.ticker import EngFormatter

    if x == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)


def line_style(index: int) -> tuple[str, str]:
    """The colour and the dashes of an experiment."""
    return f"C{index % 10}", _DASHES[index // 10 % 3]


def _describe(experiments: list[Experiment], metric: str | None) -> tuple[str, str, list[Curve]]:
    (only,) = experiments
    title = f"{or_default(only.runs[0].label, only.title)}, {only.count_seeds()}"
    if metric:
        return title, metric, [Curve(only, metric, metric, "C0")]
    training = Curve(only, "episode_return", "training, with exploration", "tab:gray")
    evaluation = Curve(only, "eval_return", "evaluation, deterministic", "C0")
    return title, "episode return", [training, evaluation]


def _compare(experiments: list[Experiment], metric: str | None) -> tuple[str, str, list[Curve]]:
    title = ", ".join(dict.fromkeys(each.env_id or "custom" for each in experiments))
    if metric is None:
        # One evaluation makes no curve.
        longest = [
            max((len(x) for x, _ in each.series("eval_return", "steps")), default=0)
            for each in experiments
        ]
        metric = "eval_return" if min(longest) > 1 else "episode_return"
    curves = []
    for index, (name, each) in enumerate(zip(names(experiments), experiments, strict=True)):
        label = f"{shortened(name)}, {each.count_seeds()}"
        curves.append(Curve(each, metric, label, *line_style(index)))
    return title, _QUANTITIES.get(metric, metric), curves


def _of_agents(runs: Sequence[History], curves: list[Curve]) -> list[tuple[str, list[Curve]]]:
    """Labelled panels: one with all agents of a single experiment, or else one for each agent."""
    last = curves[-1]
    shared = [
        name
        for name in runs[0].metrics
        if name.startswith(f"{last.metric}/") and all(name in run.metrics for run in runs)
    ]
    agents = {name: name.partition("/")[2] for name in shared}
    if any(curve.experiment is not last.experiment for curve in curves):
        return [
            (agents[name], [curve._replace(metric=name) for curve in curves])
            for name in shared[:_MAX_AGENT_PANELS]
        ]
    # Agents with a shared reward have one curve, so the dashes differ too.
    named_curves = [
        Curve(last.experiment, name, agents[name], f"C{index % 10}", _DASHES[index % 3])
        for index, name in enumerate(shared)
    ]
    return [("evaluation return by agent", named_curves)] if named_curves else []


def draw_curve(axes: "Axes", curve: Curve, x: str) -> Any:
    """Draws the seeds' interquartile mean and its interval, interpolated onto a common grid."""
    series = curve.experiment.series(curve.metric, x)
    grid = np.unique(np.concatenate([[], *(places for places, _ in series)]))
    if len(grid) > _MAX_POINTS:
        grid = grid[np.linspace(0, len(grid) - 1, _MAX_POINTS).astype(int)]
    values = np.array([np.interp(grid, *seed, left=np.nan, right=np.nan) for seed in series])
    # A seed that finished sooner keeps its last value, or the curve would end on the slowest alone.
    ends = [steps[-1] for steps, _ in curve.experiment.series(curve.metric, "steps")]
    # A diverged seed keeps its last value too, to avoid survivorship bias.
    stopped = curve.experiment.have_diverged(curve.metric)
    for row, (places, logged), end, has_diverged in zip(values, series, ends, stopped, strict=True):
        if end == max(ends) or has_diverged:
            row[grid > places[-1]] = logged[-1]
    points = [with_interval(column[np.isfinite(column)]) for column in values.T]
    middle, low, high = np.reshape(points, (-1, 3)).T
    axes.fill_between(grid, low, high, color=curve.colour, alpha=0.2, lw=0)
    marker = "o" if len(grid) <= _MAX_MARKERS else ""
    return axes.plot(grid, middle, color=curve.colour, marker=marker, ms=4, ls=curve.dashes)[0]


def add_legend(place: "Axes | Figure", lines: list[Any], labels: list[str], **style: Any) -> None:
    """Adds a legend whose labels are shown verbatim."""
    # The labels are set afterwards: matplotlib hides those that start with an underscore.
    legend = place.legend(lines, ["-"] * len(lines), frameon=False, **style)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **AS_TYPED)
