"""`jaxrl.compare`, and what it returns."""

import functools
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jaxrl._platform.files import check_file, saving, to_json
from jaxrl.core.errors import InputError, missing_extra
from jaxrl.core.values import read_path, read_value
from jaxrl.runs.comparison import figures, formats, statistics
from jaxrl.runs.comparison.collect import Collection, collect
from jaxrl.runs.comparison.normalize import check_reference, choose_scale, read_reference
from jaxrl.runs.comparison.tables import notes, tables
from jaxrl.runs.views.drawing import check_picture, save
from jaxrl.runs.views.experiments import score_of_seeds
from jaxrl.training.scores import DROPPED

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Reference = Mapping[str, Any] | str | Path | None
Axis = Literal["steps", "seconds"]

_TEXTS, _PICTURES = (".md", ".tex", ".csv", ".json"), (".png", ".pdf", ".svg")
_PROFILE_POINTS = 51


def compare(runs: Any, *, reference: Reference = None) -> "Comparison":
    """Tabulates the final evaluations of finished runs, by task and algorithm.

    Runs that differ in their seeds alone are pooled. Those of one ID on other physics, settings or
    time limits get rows of their own, and other settings of an algorithm get columns of their own.

    Args:
        runs: Runs, or folders with runs at any depth; or a dict of those, by their column's name.
        reference: By task, the return that is normalised to 1, or those for 0 and 1 as a pair. It
            may be a TOML, YAML or JSON file. Default: the bounds on Playground's control suite, and
            elsewhere the lowest evaluation and the best seed of these runs.
    """
    collection = collect(runs)
    if not collection.results:
        causes = [f"{each['run']} is {each['reason']}" for each in collection.missing[:1]]
        raise InputError("; ".join(["found no finished run to compare", *causes]))
    return Comparison(collection, reference)


class Comparison:
    """The result of `jaxrl.compare` or `jaxrl.benchmark`. It prints as its tables.

    An estimate is `[value, low, high]`, with a 95% bootstrap interval, which is NaN for one seed.
    The aggregates follow Agarwal et al. 2021, arXiv:2108.13264.

    Attributes:
        tasks: The names of the rows.
        algorithms: The names of the columns.
        rows: A dict for each task and algorithm: the `iqm` of its seeds' returns with its `low` and
            `high`, their `mean`, `std` and `median`, how many `seeds` there are, have `diverged`
            and ran `out_of_time`, the mean `steps`, `seconds` and `compile_seconds` of their
            runs, and the `dropped_episodes` of their last evaluations.
        seeds: A dict for each seed, with its `steps`, `eval_return` and `normalized` score.
        scales: By task, the `low` and `high` returns that are normalised to 0 and 1.
        shared_tasks: Those that all algorithms have, over which they are aggregated.
        missing: The `run` and the `reason`, for each that is failed, unfinished or unreadable.
    """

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
        self.scales = {task: choose_scale(task, own, given) for task, own in by_task.items()}
        self.shared_tasks = [x for x in self.tasks if len(by_task[x]) == len(self.algorithms)]
        self._scores = {
            key: self.scales[key[0]].normalize(result.by_seed("eval_return"))
            for key, result in self._results.items()
        }
        self.rows = [self._row(*key) for key in self._results]
        self.seeds = [entry for key in self._results for entry in self._seeds(*key)]

    def __repr__(self) -> str:
        return formats.as_text(tables(self), notes(self))

    def _repr_html_(self) -> str:
        return formats.as_html(tables(self), notes(self))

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

    def to_markdown(self) -> str:
        """The tables and their notes."""
        return formats.as_markdown(tables(self), notes(self))

    def to_latex(self) -> str:
        """The tables, for the package booktabs."""
        return formats.as_latex(tables(self), notes(self))

    def to_csv(self) -> str:
        """The `rows`. A name that a spreadsheet would run as a formula gets an apostrophe first."""
        return formats.as_csv(self.rows)

    def to_json(self) -> str:
        """All attributes and estimates, with null for NaN."""
        names = "tasks", "algorithms", "shared_tasks", "rows", "seeds", "missing"
        content = {name: getattr(self, name) for name in names}
        content["scales"] = {task: scale._asdict() for task, scale in self.scales.items()}
        content |= {name: getattr(self, name) for name in ("aggregates", "improvement", "profiles")}
        return to_json(content, indent=2) + "\n"

    def to_pandas(self, *, by_seed: bool = False) -> Any:
        """A frame of the `rows`, or of the `seeds`. It needs the extra pandas."""
        try:
            import pandas
        except ImportError as error:
            raise missing_extra("a frame", "pandas") from error
        return pandas.DataFrame(self.seeds if by_seed else self.rows)

    def plot(self, path: str | Path | None = None, *, x: Axis = "steps") -> "Figure":
        """Draws a panel of evaluation returns for each task, with a colour for each algorithm."""
        check_picture(path)
        if not self.rows:
            raise InputError("no run has finished, so there is nothing to draw")
        figure = figures.draw_tasks(self._results, self.algorithms, read_value("x", x, Axis))
        if path is not None:
            save(figure, path)
        return figure

    def plot_aggregates(self, path: str | Path | None = None) -> "Figure":
        """Draws the interquartile means, the profiles and the probabilities of improvement."""
        check_picture(path)
        if not self.shared_tasks:
            raise InputError("no task has all the algorithms, so there are no aggregates to draw")
        figure = figures.draw_aggregates(self)
        if path is not None:
            save(figure, path)
        return figure

    def save(self, path: str | Path, *, x: Axis = "steps") -> list[Path]:
        """Writes a file in the format of its suffix, or a folder of all, and returns the files.

        The suffix is .md, .tex, .csv or .json, or for the curves .png, .pdf or .svg.
        """
        place, x = read_path(path), read_value("x", x, Axis)
        if place.suffix.lower() in _PICTURES:
            self.plot(path, x=x)
            return [place]
        if place.suffix.lower() in _TEXTS:
            return [self._write(path)]
        if place.suffix[1:].isalpha() and not place.is_dir():
            known = ", ".join(_TEXTS + _PICTURES)
            raise InputError(
                f"cannot tell a format from {path}; end it in {known}, or name a folder"
            )
        files = [self._write(check_file(Path(path, f"results{suffix}"))) for suffix in _TEXTS]
        pictures = {"curves": self.plot(x=x)}
        if self.shared_tasks:
            pictures["aggregates"] = self.plot_aggregates()
        for name, suffix in itertools.product(("curves", "aggregates"), (".png", ".pdf")):
            file = place / f"{name}{suffix}"
            if name in pictures:
                save(pictures[name], file)
                files.append(file)
            else:
                # It would be of other runs than the tables beside it.
                file.unlink(missing_ok=True)
        return files

    def _write(self, path: str | Path) -> Path:
        writers = self.to_markdown, self.to_latex, self.to_csv, self.to_json
        text = writers[_TEXTS.index(Path(path).suffix.lower())]()
        with saving(path) as file:
            file.write(text.encode())
        return read_path(path)

    @property
    def _shared_scores(self) -> dict[str, list[np.ndarray]]:
        names = self.algorithms if self.shared_tasks else []
        return {name: [self._scores[task, name] for task in self.shared_tasks] for name in names}

    def _row(self, task: str, name: str) -> dict[str, Any]:
        result = self._results[task, name]
        returns = result.by_seed("eval_return")
        iqm, low, high = score_of_seeds(returns)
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
