"""Groups runs into experiments, names them, and aggregates their seeds."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrl.agents.registry import run_title
from jaxrl.core.text import as_typed
from jaxrl.training.scores import DROPPED

# Runs that differ in these alone are more seeds of one experiment.
INCIDENTAL = (
    "seed", "num_seeds", "checkpoint_every", "keep_checkpoints", "checkpoint_replay",
    "wandb_project", "devices", "import_path",
)  # fmt: skip


class History(NamedTuple):
    """A run's folder, its stored config, its `[seed, entry]` metrics, and its diverged seeds.

    Runs with the same `label` are one experiment, under that name.
    """

    path: Path | None
    config: dict[str, Any]
    metrics: dict[str, np.ndarray]
    diverged_seeds: Sequence[int] = ()
    label: str | None = None


def stored_seeds(config: dict[str, Any]) -> range:
    """The seeds of a stored config."""
    return range(config["seed"], config["seed"] + config["num_seeds"])


@dataclasses.dataclass
class Experiment:
    """Runs with the same settings and different seeds."""

    runs: list[History]

    @property
    def env_id(self) -> str | None:
        return self.runs[0].config.get("env")

    @property
    def title(self) -> str:
        return run_title(str(self.runs[0].config.get("algorithm")), self.env_id)

    @property
    def seeds(self) -> set[int]:
        return {seed for run in self.runs for seed in stored_seeds(run.config)}

    def count_seeds(self) -> str:
        """The number of seeds, and how many of them diverged."""
        count = sum(run.config["num_seeds"] for run in self.runs)
        stopped = sum(len(run.diverged_seeds) for run in self.runs)
        return f"{count} seed{'s' * (count > 1)}" + (f" ({stopped} diverged)" if stopped else "")

    def series(self, metric: str, x: str) -> list[tuple[np.ndarray, np.ndarray]]:
        """The x and y values of a metric's finite entries, for each seed that has any."""
        return [
            (places[known], values[known])
            for run in self.runs
            if metric in run.metrics
            for places, values in zip(run.metrics[x], self._values(run, metric), strict=True)
            if (known := np.isfinite(values)).any()
        ]

    def have_diverged(self, metric: str) -> list[bool]:
        """Whether each seed in `series` diverged."""
        return [
            seed in run.diverged_seeds
            for run in self.runs
            if metric in run.metrics
            for seed, values in enumerate(self._values(run, metric), run.config["seed"])
            if np.isfinite(values).any()
        ]

    def _values(self, run: History, metric: str) -> np.ndarray:
        """A run's metric. The lowest return fills in for an evaluation with no whole episode."""
        values = run.metrics[metric]
        if not (metric.startswith("eval_return") and DROPPED in run.metrics):
            return values
        pooled = np.concatenate([each.metrics.get(metric, values) for each in self.runs], axis=None)
        lowest = np.fmin.reduce(pooled, initial=np.nan)
        return np.where(np.isnan(values) & (run.metrics[DROPPED] > 0), lowest, values)

    def admits(self, run: History) -> bool:
        """Whether a run only adds seeds. Never for custom code, which is stored by name only."""
        if run.label is not None:
            return run.label == self.runs[0].label
        has_own_code = self.env_id is None or dict in map(type, run.config.values())
        is_alike = _essence(run.config) == _essence(self.runs[0].config)
        return is_alike and not has_own_code and self.seeds.isdisjoint(stored_seeds(run.config))


def group(runs: Sequence[History]) -> list[Experiment]:
    """Groups runs into experiments, in the order of each experiment's first run."""
    experiments: list[Experiment] = []
    for run in runs:
        if home := next((each for each in experiments if each.admits(run)), None):
            home.runs.append(run)
        else:
            experiments.append(Experiment([run]))
    return experiments


def names(experiments: Sequence[Experiment]) -> list[str]:
    """A label for each experiment: its folder's name, or a relative path if two names clash.

    A run without a folder is labelled with the settings that set it apart.
    """
    paths = [path for each in experiments if (path := each.runs[0].path)]
    are_distinct = len({path.name for path in paths}) == len(paths)

    def name(number: int, experiment: Experiment) -> str:
        if (label := experiment.runs[0].label) is not None:
            return label
        path, more = experiment.runs[0].path, len(experiment.runs) - 1
        if path is None:
            return f"{number}: {_differences(experiment, experiments) or experiment.title}"
        base = path.parent if are_distinct else os.path.commonpath([each.parent for each in paths])
        return str(path.relative_to(base)) + (f" and {more} more" if more else "")

    return [name(number, each) for number, each in enumerate(experiments, 1)]


def _differences(experiment: Experiment, experiments: Sequence[Experiment]) -> str:
    """The settings that set an experiment apart. Empty if algorithms or environments differ."""
    if len({each.title for each in experiments}) > 1:
        return ""
    essence, others = _essence(experiment.runs[0].config), [x.runs[0].config for x in experiments]
    differing = (name for name in essence if any(x.get(name) != essence[name] for x in others))
    return ", ".join(f"{name}={as_typed(essence[name])}" for name in differing)


def _essence(config: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name not in INCIDENTAL}
