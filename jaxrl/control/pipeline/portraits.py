"""Phase portraits."""

import itertools
import math
from collections.abc import Mapping

import numpy as np

from jaxrl.analysis.plots.figure import Figure
from jaxrl.control.simulation import Trajectories
from jaxrl.envs.tasks.plants.plant import Plant

_COLUMNS = 4
_DRAWN_EPISODES = 25
_STYLES = {
    True: {"color": "tab:blue", "marker": ".", "s": 8, "label": "safe initial state"},
    False: {"color": "tab:red", "marker": "x", "s": 16, "label": "unsafe initial state"},
}


def draw_portraits(plant: Plant, episodes: Mapping[str, Trajectories]) -> Figure:
    """One panel per controller, in the plane that best separates the unsafe initial states."""
    rows = math.ceil(len(episodes) / _COLUMNS)
    figure = Figure(figsize=(3.2 * _COLUMNS, 3.1 * rows + 0.4), layout="constrained")
    plane = _telling_plane(plant, episodes)
    names = [*(["step"] if len(plane) == 1 else []), *(plant.state_names[x] for x in plane)]
    first = None
    for number, (name, played) in enumerate(episodes.items(), 1):
        axes = figure.add_subplot(rows, _COLUMNS, number, sharex=first, sharey=first)
        first, points = first or axes, played.states[..., plane]
        if len(plane) == 1:
            points = np.stack([np.indices(points.shape[:2])[1], points[..., 0]], axis=-1)
        for is_safe, style in _STYLES.items():
            chosen = points[played.is_safe == is_safe]
            axes.plot(*chosen[:_DRAWN_EPISODES].T, color=style["color"], linewidth=0.5, alpha=0.4)
            axes.scatter(chosen[:, 0, 0], chosen[:, 0, 1], zorder=3, **style)  # type: ignore[arg-type]
        title = f"{name}: {played.is_safe.mean():.1%} safe"
        axes.set(title=title, xlabel=names[0], ylabel=names[1])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def _telling_plane(plant: Plant, episodes: Mapping[str, Trajectories]) -> list[int]:
    """The dimensions in which unsafe initial states lie farthest from the centre."""
    low, high = plant.starts.low, plant.starts.high
    unsafe = np.concatenate([each.states[~each.is_safe, 0] for each in episodes.values()])
    spread = np.abs(unsafe - (high + low) / 2).sum(axis=0) / np.where(high > low, high - low, 1)
    planes = itertools.combinations(range(len(low)), min(len(low), 2))
    return max(map(list, planes), key=lambda plane: spread[plane].sum())
