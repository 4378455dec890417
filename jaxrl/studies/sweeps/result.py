"""A sweep's result, fresh from training or opened from its folder."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl._platform.files import replacing, write_json
from jaxrl.agents.base import Agent
from jaxrl.agents.registry import run_title
from jaxrl.analysis.statistics import with_interval
from jaxrl.core.errors import InputError
from jaxrl.envs.registry import EnvLike
from jaxrl.runs.loading import load
from jaxrl.runs.policy import Policy
from jaxrl.runs.run import Run, as_selected
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.studies.sweeps import ranking as views
from jaxrl.studies.sweeps.record import BEST, PICTURE, RANKING, Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Sweep:
    """The result of `jaxrl.sweep`, `jaxrl.resume_sweep` or `jaxrl.load_sweep`.

    It prints as the ranked table.

    Attributes:
        ranking: The trials that have ended, best first. Each has its number as `trial`, the swept
            `settings`, the interquartile mean of its seeds' last evaluations as `score`, that
            mean's 95% `interval`, its `seeds`, their `eval_return`, its `diverged_seeds`, the
            `dropped_episodes` of those evaluations, and the names of its `runs`. Trials in which a
            seed diverged come last.
        finished: Whether all trials have ended.
        path: The sweep's folder, or `None` if it was not saved.
    """

    def __init__(
        self, record: Record, folder: RunFolder | None, runs: dict[str, Run], **own_code: Any
    ) -> None:
        self._record, self._runs, self._own_code = record, runs, own_code
        self._title = run_title(record.shared["algorithm"], record.shared["env"])
        self.ranking = _rank(record)
        self.finished = len(self.ranking) == len(record.trials)
        self.path = folder.path if folder else None

    def __repr__(self) -> str:
        return "\n".join([self._heading(), *views.as_lines(self.ranking, self._record.swept)])

    def _repr_html_(self) -> str:
        picture = self.plot() if self.ranking else None
        return views.as_page(self._heading(), self.ranking, self._record.swept, picture)

    @property
    def has_winner(self) -> bool:
        """Whether any trial has a score."""
        return bool(self.ranking) and not math.isnan(self.ranking[0]["score"])

    @property
    def best_config(self) -> dict[str, Any]:
        """All settings of the best trial, as in `best.json`."""
        return self._record.config(self._entry(None)["trial"])

    def run(self, trial: int | None = None, seed: int | None = None) -> Run:
        """A trial's run, by default the best trial's.

        The best trial's run is scored on fresh initial states by default, as `Run.best` is.
        A trial whose seeds did not fit in one wave has several runs: this is the one with `seed`.
        """
        entry = self._entry(trial)
        if seed is not None and seed not in entry["seeds"]:
            first, last = entry["seeds"][0], entry["seeds"][-1]
            raise InputError(f"the sweep has the seeds {first} to {last}, not {seed}")
        name = next(
            run["name"]
            for run in self._record.ended
            if run["trial"] == entry["trial"] and seed in (None, *run["seeds"])
        )
        run = self._runs[name] if self.path is None else load(self.path / name, **self._own_code)
        return as_selected(run) if entry is self.ranking[0] else run

    def policy(self, trial: int | None = None, seed: int | None = None) -> Policy:
        """The deterministic policy of a member, by default the best trial's first seed."""
        return self.run(trial, seed).policy(seed)

    def plot(self, path: str | Path | None = None) -> "Figure":
        """Draws the best trials' scores, and all scores against each setting; saves to `path`."""
        if not self.ranking:
            raise InputError("no trial has ended yet")
        return views.draw(self._title, self.ranking, self._record.swept, path)

    def _entry(self, trial: int | None) -> dict[str, Any]:
        if trial is None and self.ranking and not self.has_winner:
            raise InputError(
                "no trial has a score: evaluation episodes kept giving NaN or infinity"
            )
        for entry in self.ranking:
            if trial in (None, entry["trial"]):
                return entry
        if trial is not None and trial not in range(len(self._record.trials)):
            last = len(self._record.trials) - 1
            raise InputError(f"the sweep has the trials 0 to {last}, not {trial!r}")
        raise InputError(f"{'no trial has' if trial is None else 'that trial has not'} ended yet")

    def _heading(self) -> str:
        count = f"{len(self.ranking)} of " * (not self.finished) + str(len(self._record.trials))
        return (
            f"{self._title}: {count} trial(s), {self._record.shared['num_seeds']} seed(s) each, "
            "by the interquartile mean of their last evaluations"
        )


def load_sweep(path: str | Path, *, agent: Agent[Any] | None = None, env: EnvLike = None) -> Sweep:
    """Opens a sweep, finished or not. `agent` and `env` are as for `load`."""
    folder = RunFolder(path)
    return Sweep(Record.read(folder), folder, {}, agent=agent, env=env)


def write_outcome(sweep: Sweep, folder: RunFolder) -> None:
    """Writes the ranking, its figure and the best config."""
    with folder.writing("the ranking"):
        with replacing(folder.path / PICTURE) as file:
            sweep.plot().savefig(file, format="png")
        if sweep.has_winner:
            write_json(folder.path / BEST, sweep.best_config)
        write_json(folder.path / RANKING, {"ranking": sweep.ranking})


def _rank(record: Record) -> list[dict[str, Any]]:
    by_trial: dict[int, list[dict[str, Any]]] = {}
    for run in record.ended:
        by_trial.setdefault(run["trial"], []).append(run)
    entries = [_entry_of(record, trial, runs) for trial, runs in sorted(by_trial.items())]
    whole = [entry for entry in entries if len(entry["seeds"]) == record.shared["num_seeds"]]
    return sorted(
        whole, key=lambda x: (math.isnan(x["score"]), bool(x["diverged_seeds"]), -x["score"])
    )


def _entry_of(record: Record, trial: int, runs: list[dict[str, Any]]) -> dict[str, Any]:
    def joined(name: str) -> list[Any]:
        return [value for run in runs for value in run[name]]

    config, returns = record.config(trial), np.array(joined("eval_return"), float)
    score, *interval = with_interval(returns)
    return {
        "trial": trial,
        "settings": {name: config.get(name) for name in record.swept},
        "score": score,
        "interval": interval,
        "seeds": joined("seeds"),
        "eval_return": returns.tolist(),
        "diverged_seeds": joined("diverged_seeds"),
        "dropped_episodes": sum(run.get("dropped_episodes", 0) for run in runs),
        "runs": [run["name"] for run in runs],
    }
