"""The numbers of a comparison, which its tables and figures show."""

import functools
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.analysis import statistics
from jaxrl.analysis.statistics import with_interval
from jaxrl.studies.comparison.collect import Collection
from jaxrl.studies.comparison.normalize import check_reference, choose_scale, read_reference
from jaxrl.training.scores import DROPPED

Reference = Mapping[str, Any] | str | Path | None

_PROFILE_POINTS = 51


class Estimates:
    """Scores by task and algorithm, and their aggregates. `Comparison` documents the attributes."""

    def __init__(self, collection: Collection, reference: Reference = None) -> None:
        self._results, self.missing = collection
        self.tasks = list(dict.fromkeys(task for task, _ in self._results))
        self.algorithms = list(dict.fromkeys(name for _, name in self._results))
        given = read_reference(reference)
        by_task = {
            task: [result for (row, _), result in self._results.items() if row == task]
            for task in self.tasks
        }
        check_reference(given, by_task)
        self.scales = {task: choose_scale(task, x, given) for task, x in by_task.items()}
        self.shared_tasks = [x for x in self.tasks if len(by_task[x]) == len(self.algorithms)]
        self._scores = {
            key: self.scales[key[0]].normalize(result.by_seed("eval_return"))
            for key, result in self._results.items()
        }
        self.rows = [self._row(*key) for key in self._results]
        self.seeds = [entry for key in self._results for entry in self._seeds(*key)]

    @functools.cached_property
    def aggregates(self) -> dict[str, dict[str, list[float]]]:
        """By algorithm, estimates of the `iqm`, `median`, `mean` and `optimality_gap`."""
        return {
            name: {
                kind: statistics.bootstrap(statistic, scores).tolist()
                for kind, statistic in statistics.AGGREGATES.items()
            }
            for name, scores in self._shared_scores.items()
        }

    @functools.cached_property
    def improvement(self) -> dict[str, dict[str, list[float]]]:
        """`improvement[a][b]` estimates the probability that a seed of a beats one of b."""
        scores = self._shared_scores
        found: dict[str, dict[str, list[float]]] = {}
        for first, second in itertools.combinations(scores, 2):
            estimate = statistics.bootstrap(statistics.improvement, scores[first], scores[second])
            found.setdefault(first, {})[second] = estimate.tolist()
            found.setdefault(second, {})[first] = (1 - estimate[[0, 2, 1]]).tolist()
        return found

    @functools.cached_property
    def profiles(self) -> dict[str, dict[str, list[float]]]:
        """By algorithm, the `share` of seeds `above` each score, with its `low` and `high`."""
        everything = np.concatenate([[0, 1], *itertools.chain(*self._shared_scores.values())])
        above = np.linspace(everything.min(), everything.max(), _PROFILE_POINTS)
        statistic = functools.partial(statistics.profile, thresholds=above)
        found = {}
        for name, scores in self._shared_scores.items():
            share, low, high = statistics.bootstrap(statistic, scores).tolist()
            found[name] = {"above": above.tolist(), "share": share, "low": low, "high": high}
        return found

    @property
    def _shared_scores(self) -> dict[str, list[np.ndarray]]:
        names = self.algorithms if self.shared_tasks else []
        return {name: [self._scores[task, name] for task in self.shared_tasks] for name in names}

    def _row(self, task: str, name: str) -> dict[str, Any]:
        result = self._results[task, name]
        returns = result.by_seed("eval_return")
        iqm, low, high = with_interval(returns)
        are_several = len(returns) > 1
        return {
            "task": task,
            "algorithm": name,
            "iqm": iqm,
            "low": low if are_several else np.nan,
            "high": high if are_several else np.nan,
            "mean": float(returns.mean()),
            "std": float(returns.std(ddof=1)) if are_several else np.nan,
            "median": float(np.median(returns)),
            "seeds": len(returns),
            "diverged": sum(len(summary["diverged_seeds"]) for summary in result.summaries),
            "out_of_time": sum(
                len(x["seeds"]) for x in result.summaries if x.get("stopped_by") == "max_seconds"
            ),
            "steps": round(result.by_seed("steps").mean()),
            "action_repeat": result.action_repeat,
            "seconds": float(result.by_seed("wall_seconds").mean()),
            "compile_seconds": float(result.by_seed("compile_seconds").mean()),
            "dropped_episodes": sum(sum(x.get(DROPPED, ())) for x in result.summaries),
        }

    def _seeds(self, task: str, name: str) -> list[dict[str, Any]]:
        result = self._results[task, name]
        columns = map(result.by_seed, ("seeds", "steps", "eval_return"))
        return [
            {"task": task, "algorithm": name, "seed": int(seed), "steps": int(steps)}
            | {"eval_return": float(value), "normalized": float(score)}
            for seed, steps, value, score in zip(*columns, self._scores[task, name], strict=True)
        ]
