"""`jaxrl.compare`, and what it returns."""

import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from jaxrl._platform.files import saving, to_json
from jaxrl.analysis.plots.drawing import check_picture, saved
from jaxrl.core.errors import InputError, missing_extra
from jaxrl.core.values import read_path, read_value
from jaxrl.studies.comparison import figures, formats
from jaxrl.studies.comparison.collect import collect
from jaxrl.studies.comparison.estimates import Estimates, Reference
from jaxrl.studies.comparison.tables import notes, tables

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Axis = Literal["steps", "seconds"]

_TEXTS, _PICTURES = (".md", ".tex", ".csv", ".json"), (".png", ".pdf", ".svg")


def compare(runs: Any, *, reference: Reference = None) -> "Comparison":
    """Tabulates the final evaluations of finished runs, by task and algorithm.

    Runs that differ only in their seeds are pooled. Runs of one ID with other physics, settings or
    time limits get rows of their own, and other settings of an algorithm get columns of their own.

    Args:
        runs: Runs, or folders with runs at any depth; or a dict of either, by column name.
        reference: By task, the return that is normalised to 1, or the pair for 0 and 1. It
            may be a TOML, YAML or JSON file. Default: the bounds on Playground's control suite, and
            elsewhere the lowest evaluation and the best seed of these runs.
    """
    collection = collect(runs)
    if not collection.results:
        causes = [f"{each['run']} is {each['reason']}" for each in collection.missing[:1]]
        raise InputError("; ".join(["found no finished run to compare", *causes]))
    return Comparison(collection, reference)


class Comparison(Estimates):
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
        shared_tasks: The tasks that all algorithms have, over which scores are aggregated.
        missing: The `run` and the `reason`, for each failed, unfinished or unreadable run.
    """

    def __repr__(self) -> str:
        return formats.as_text(tables(self), notes(self))

    def _repr_html_(self) -> str:
        return formats.as_html(tables(self), notes(self))

    def to_markdown(self) -> str:
        """The tables and their notes as Markdown."""
        return formats.as_markdown(tables(self), notes(self))

    def to_latex(self) -> str:
        """The tables as LaTeX, for the package booktabs."""
        return formats.as_latex(tables(self), notes(self))

    def to_csv(self) -> str:
        """The `rows` as CSV. An apostrophe escapes a name that would run as a formula."""
        return formats.as_csv(self.rows)

    def to_json(self) -> str:
        """All attributes and estimates as JSON, with null for NaN."""
        names = "tasks", "algorithms", "shared_tasks", "rows", "seeds", "missing"
        content = {name: getattr(self, name) for name in names}
        content["scales"] = {task: scale._asdict() for task, scale in self.scales.items()}
        content |= {name: getattr(self, name) for name in ("aggregates", "improvement", "profiles")}
        return to_json(content, indent=2) + "\n"

    def to_pandas(self, *, by_seed: bool = False) -> Any:
        """A DataFrame of the `rows`, or of the `seeds`. It needs the extra pandas."""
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
        return saved(figure, path)

    def plot_aggregates(self, path: str | Path | None = None) -> "Figure":
        """Draws the interquartile means, the profiles and the probabilities of improvement."""
        check_picture(path)
        if not self.shared_tasks:
            raise InputError("no task has all the algorithms, so there are no aggregates to draw")
        return saved(figures.draw_aggregates(self), path)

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
        files = [self._write(Path(path, f"results{suffix}")) for suffix in _TEXTS]
        pictures = {"curves": self.plot(x=x)}
        if self.shared_tasks:
            pictures["aggregates"] = self.plot_aggregates()
        for name, suffix in itertools.product(("curves", "aggregates"), (".png", ".pdf")):
            file = place / f"{name}{suffix}"
            if name in pictures:
                saved(pictures[name], file)
                files.append(file)
            else:
                # A leftover figure would show other runs than the tables beside it.
                file.unlink(missing_ok=True)
        return files

    def _write(self, path: str | Path) -> Path:
        writers = self.to_markdown, self.to_latex, self.to_csv, self.to_json
        text = writers[_TEXTS.index(Path(path).suffix.lower())]()
        with saving(path) as file:
            file.write(text.encode())
        return read_path(path)
