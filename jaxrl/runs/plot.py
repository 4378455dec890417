"""The learning curve."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CURVES = {
    "episode_return": ("training, with exploration", "tab:gray", None),
    "eval_return": ("evaluation, noise-free", "tab:blue", "o"),
}


def learning_curve(metrics: dict[str, np.ndarray], title: str) -> "Figure":
    """Draws `[seed, entry]` returns: the mean over seeds, and a band from worst to best."""
    # Not pyplot: its global state would pick a back end and keep every figure alive.
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(7, 4), dpi=130, layout="constrained")
    axes = figure.subplots()
    for name, (label, colour, marker) in _CURVES.items():
        known = np.isfinite(metrics[name]).any(axis=0)
        steps, returns = metrics["steps"][0, known], np.ma.masked_invalid(metrics[name][:, known])
        if known.any():
            axes.plot(steps, returns.mean(0), color=colour, marker=marker, ms=4, label=label)
            axes.fill_between(steps, returns.min(0), returns.max(0), color=colour, alpha=0.2, lw=0)
            axes.legend(frameon=False)
    seeds = len(metrics["steps"])
    suffix = f": mean and range of {seeds} seeds" if seeds > 1 else ""
    axes.set_title(title + suffix, parse_math=False)
    axes.set(xlabel="environment steps", ylabel="episode return", xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    return figure
