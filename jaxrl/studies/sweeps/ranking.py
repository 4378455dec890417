"""A sweep's ranking as text, as HTML and as a figure."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl.analysis.html import as_block, as_picture, as_table, escaped
from jaxrl.analysis.plots.curves import tidy
from jaxrl.analysis.plots.drawing import AS_TYPED, check_picture, new_figure, saved, shortened
from jaxrl.core.text import aligned, as_typed
from jaxrl.runs.config.stored import OBJECT

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Ranking = Sequence[dict[str, Any]]

_MAX_ROWS, _MAX_PANELS = 20, 4
# Values that span more than this factor get a logarithmic axis.
_WIDE_SPAN = 15


def as_lines(ranking: Ranking, swept: Sequence[str]) -> list[str]:
    """The best trials, in aligned columns."""
    lines = aligned(_cells(ranking[:_MAX_ROWS], swept))
    return lines + [f"and {len(ranking) - _MAX_ROWS} more"] * (len(ranking) > _MAX_ROWS)


def as_page(heading: str, ranking: Ranking, swept: Sequence[str], picture: "Figure | None") -> str:
    """HTML with the figure and all trials. All text is escaped."""
    header, *rows = _cells(ranking, swept)
    return as_block(
        f"<p><b>{escaped(heading)}</b></p>{as_picture('ranking', picture) if picture else ''}"
        f"<details{' open' * (len(rows) <= _MAX_ROWS)}><summary>Ranking</summary>"
        f"{as_table(header, rows)}</details>"
    )


def draw(title: str, ranking: Ranking, swept: Sequence[str], path: str | Path | None) -> "Figure":
    """Draws the best trials with their seeds, and below them all scores against each setting."""
    check_picture(path)
    best, names = ranking[:_MAX_ROWS], swept[:_MAX_PANELS]
    heights = 1.2 + 0.25 * len(best), 2.6
    figure = new_figure(8, sum(heights))
    above, below = np.ravel(np.array(figure.subfigures(2, height_ratios=heights)))
    _draw_best(above.subplots(), best)
    panels = below.subplots(1, len(names), sharey=True, squeeze=False)[0]
    for axes, name in zip(panels, names, strict=True):
        _draw_against(axes, ranking, name)
    panels[0].set_ylabel("score")
    above.suptitle(shortened(f"{title}, {len(ranking[0]['seeds'])} seed(s)"), **AS_TYPED)
    for axes in figure.axes:
        tidy(axes, "")
    return saved(figure, path)


def _cells(ranking: Ranking, swept: Sequence[str]) -> list[list[str]]:
    """The header, and a row for each trial."""
    sizes = [abs(entry["score"]) for entry in ranking if math.isfinite(entry["score"])]
    decimals = 1 if max(sizes, default=0) >= 10 else 3
    rows = [["rank", "trial", "score", "95% interval", *swept, ""]]
    for rank, entry in enumerate(ranking, 1):
        score, low, high = (f"{x:,.{decimals}f}" for x in (entry["score"], *entry["interval"]))
        interval = f"{low} to {high}" if len(entry["seeds"]) > 1 else "-"
        values = [_shown(entry["settings"][name]) for name in swept]
        faults = {
            "diverged": len(entry["diverged_seeds"]),
            "non-finite episode(s)": entry["dropped_episodes"],
        }
        note = ", ".join(f"{count} {fault}" for fault, count in faults.items() if count)
        rows.append([str(rank), str(entry["trial"]), score, interval, *values, note])
    return rows


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return str(value[OBJECT])
    return f"{value:.6g}" if isinstance(value, float) else as_typed(value)


def _colour(entry: dict[str, Any]) -> str:
    return "tab:red" if entry["diverged_seeds"] else "C0"


def _draw_best(axes: "Axes", ranking: Ranking) -> None:
    labels = []
    for row, entry in enumerate(ranking):
        axes.plot(entry["eval_return"], [row] * len(entry["seeds"]), "|", color="tab:gray")
        axes.plot(entry["interval"], [row, row], color=_colour(entry), lw=5, alpha=0.3)
        axes.plot(entry["score"], row, "o", color=_colour(entry))
        values = ", ".join(f"{name}={_shown(x)}" for name, x in entry["settings"].items())
        note = " (diverged)" * bool(entry["diverged_seeds"])
        labels.append(shortened(f"{entry['trial']}: {values}") + note)
    axes.set_yticks(range(len(labels)), labels, fontsize="small", **AS_TYPED)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.set_xlabel("evaluation return\n(interquartile mean, 95% interval, seeds)")


def _draw_against(axes: "Axes", ranking: Ranking, name: str) -> None:
    in_order = sorted(ranking, key=lambda entry: entry["trial"])
    values = [entry["settings"][name] for entry in in_order]
    if not all(type(value) in (int, float) for value in values):
        labels = list(dict.fromkeys(map(_shown, values)))
        values = [labels.index(_shown(value)) for value in values]
        axes.set_xticks(range(len(labels)), map(shortened, labels), **AS_TYPED)
        axes.set_xlim(-0.5, len(labels) - 0.5)
    elif 0 < _WIDE_SPAN * min(values) < max(values):
        axes.set_xscale("log")
    axes.scatter(values, [x["score"] for x in in_order], c=list(map(_colour, in_order)), s=16)
    axes.set_xlabel(shortened(name), **AS_TYPED)
