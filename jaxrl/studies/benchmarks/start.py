"""`jaxrl.benchmark`: processes claim the runs of a folder one by one, until none is left."""

import contextlib
import dataclasses
import functools
import sys
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from jaxrl._platform.files import write_json
from jaxrl.core.errors import InputError, RunError
from jaxrl.core.text import printable
from jaxrl.envs.registry import make_env
from jaxrl.runs.config.general_preset import SIZES
from jaxrl.runs.config.stored import encode_value, has_objects
from jaxrl.runs.resume import resume
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.runs.train import configure, train
from jaxrl.studies.benchmarks.cell import ATTEMPT_FILE, CLAIM_FILE, FAILURE_FILE, Cell, overlap
from jaxrl.studies.benchmarks.plan import Request, plan_cells, read_request
from jaxrl.studies.comparison.collect import collect
from jaxrl.studies.comparison.result import Comparison
from jaxrl.studies.fingerprints import keeping_fingerprints
from jaxrl.studies.scheduler import Job, Outcome, work_through
from jaxrl.training import distributed

# The subfolder with the tables and pictures.
RESULTS = "results"
# Shares of a time budget for the pilot run and for training. The rest evaluates and saves.
_PILOT_SHARE, _TRAINING_SHARE = 0.1, 0.85
_ENDLESS = 10**9


def benchmark(
    algorithms: Any = None,
    envs: Any = None,
    *,
    out: str | Path,
    config: str | Path | None = None,
    progress: bool = True,
    **settings: Any,
) -> Comparison:
    """Trains each algorithm on each task, and compares all the runs in the folder.

    Repeating the call resumes after a kill, skips finished runs, and retries failed ones. Several
    processes may call it at once. A run that fails gives a warning, and is listed as `missing`.

    Args:
        algorithms: Names, agents or config files: as a list, as text with commas, or as a dict by
            their names in the table. A dict's value may also be settings, with an `algorithm`.
        envs: IDs or environments, in those forms. Text or a list may also name the suites "brax",
            "dm_control", "minatar" and "mujoco".
        out: The benchmark's folder. Its subfolder `results` gets the tables and figures.
        config: A file of settings for all runs, which may also name the `algorithm`s and `env`s.
        progress: As for `train`.
        **settings: As for `train`, such as `num_seeds` and `steps`. Also `seconds`, a budget for
            each run, to which its steps are fitted unless they are given; and `seeds_per_run`,
            the seeds trained in one batch: by default all, or one under a budget in seconds.
    """
    request = read_request(algorithms, envs, config, settings)
    return run_benchmark(request, RunFolder(out), progress=progress)[0]


def run_benchmark(request: Request, out: RunFolder, *, progress: bool) -> tuple[Comparison, int]:
    """Returns the folder's comparison, and how many of this process's runs have failed."""
    if distributed.are_several():
        raise InputError("a benchmark's processes work apart; leave out jax.distributed.initialize")
    cells = plan_cells(request, out)
    planned: set[tuple[Path, range]] = set()
    failures = 0
    with keeping_fingerprints([each for cell in cells for each in cell.objects.values()]):
        # Another process may take some of a run's seeds, which leaves new runs to do.
        while jobs := _jobs(cells, request, planned, progress=progress):
            planned |= {(job.path, job.seeds) for job in jobs}
            failures += work_through(jobs)
    # The last process to end sees all runs, and writes last.
    with filelock.FileLock(out.path / ".lock"):
        comparison = Comparison(collect(out.given))
        if comparison.rows:
            comparison.save(out.path / RESULTS)
    return comparison, failures


@dataclasses.dataclass
class _Job(Job):
    """A run that is still to do."""

    cell: Cell
    seeds: range
    progress: bool

    def __post_init__(self) -> None:
        self.owner = self.cell
        self._folder = self.cell.folder(self.seeds.start)
        self.path = self._folder.path
        self._mark = self.path / ATTEMPT_FILE
        self.last_attempt = self._read_mark()

    def __str__(self) -> str:
        first, last = self.seeds[0], self.seeds[-1]
        return f"{self.cell}, " + (f"seed {first}" if first == last else f"seeds {first} to {last}")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[bool]:
        """Tries to claim the run while the context lasts, and yields whether that succeeded."""
        with contextlib.ExitStack() as stack:
            try:
                self.cell.path.mkdir(parents=True, exist_ok=True)
                # The record is written under the claim's lock, so that no other gets in between.
                with self.cell.locked():
                    is_mine = self._claim(stack)
            except OSError as error:
                raise RunError(f"cannot write in {self.cell.path}: {error.strerror}") from error
            yield is_mine

    def _claim(self, stack: contextlib.ExitStack) -> bool:
        """Fails if another process has any of the seeds, or has tried the run in the meantime."""
        if any(overlap(run, self.seeds) and run != self.seeds for run in self.cell.begun()):
            return False
        if self._read_mark() != self.last_attempt:
            return False
        self.path.mkdir(exist_ok=True)
        try:
            stack.enter_context(filelock.FileLock(self.path / CLAIM_FILE, timeout=0))
        except filelock.Timeout:
            return False
        if self._folder.summary.exists():
            return False
        self.cell.write_record()
        write_json(self._mark, {"seed": self.seeds.start, "num_seeds": len(self.seeds)})
        return True

    def train(self, number: int, total: int) -> Outcome:
        """Trains the run. An error is written to its folder."""
        if self.progress:
            print(printable(f"[{number}/{total}] {self}"), file=sys.stderr)
        for seed in self.seeds:
            (self.cell.folder(seed).path / FAILURE_FILE).unlink(missing_ok=True)
        try:
            if self._folder.config.exists():
                self._resume()
            else:
                self._start()
        except Exception as error:
            kind = "" if isinstance(error, InputError | RunError) else f"{type(error).__name__}: "
            cause = kind + " ".join(str(error).split())
            report = f"{cause}\n\n{traceback.format_exc()}"
            (self.path / FAILURE_FILE).write_text(report, "utf-8", "backslashreplace")
            warnings.warn(f"{self} failed: {cause}", stacklevel=2)
            return Outcome.FAILED
        return Outcome.FINISHED

    def _start(self) -> None:
        cell = self.cell
        settings: dict[str, Any] = cell.settings_of_new_runs() | {
            "seed": self.seeds.start,
            "num_seeds": len(self.seeds),
        }
        if cell.seconds and "steps" not in settings:
            # All seeds get the same steps, so that they stay one experiment.
            fit = functools.partial(_steps_within, cell.seconds, cell, settings)
            settings = (
                _sizes_of_pilot(cell, settings) | settings | {"steps": cell.fitted_steps(fit)}
            )
        train(cell.algorithm, cell.env, out=self.path, progress=self.progress, **settings)

    def _resume(self) -> None:
        cell, env = self.cell, self.cell.env
        if isinstance(env, str):
            is_lost = has_objects(encode_value(list(cell.env_settings.values())))
            env = make_env(env, **cell.env_settings) if is_lost else None
        devices = {name: value for name, value in cell.settings.items() if name == "devices"}
        resume(self.path, agent=cell.agent, env=env, progress=self.progress, **devices)

    def _read_mark(self) -> int:
        return self._mark.stat().st_mtime_ns if self._mark.exists() else 0


def _jobs(
    cells: list[Cell], request: Request, planned: set[tuple[Path, range]], *, progress: bool
) -> list[_Job]:
    """The unfinished runs that this process has not `planned` before."""
    jobs = [
        _Job(cell, seeds, progress)
        for cell in cells
        for seeds in cell.unfinished(request.seeds, request.seeds_per_run)
        if (cell.folder(seeds.start).path, seeds) not in planned
    ]
    # A run that takes its process down with it, as by filling the memory, must not block the rest.
    return sorted(jobs, key=lambda job: job.last_attempt)


def _steps_within(seconds: float, cell: Cell, settings: dict[str, Any]) -> int:
    """The steps that fit in `seconds`, from a pilot run, so that schedules end on time."""
    brief: dict[str, Any] = settings | {"steps": _ENDLESS, "max_seconds": _PILOT_SHARE * seconds}
    brief.update(stop_at_return=None, eval_every=0, eval_episodes=1, wandb_project=None)
    pilot = train(cell.algorithm, cell.env, progress=False, **brief)
    speeds = pilot.metrics["steps_per_second"][0] / len(pilot.seeds)
    is_timed = np.isfinite(speeds)
    steps = pilot.metrics["steps"][0, is_timed]
    return extrapolate(steps, steps / speeds[is_timed], _TRAINING_SHARE * seconds)


def _sizes_of_pilot(cell: Cell, settings: dict[str, Any]) -> dict[str, Any]:
    """The pilot's sizes, since a general preset's would follow the fitted steps and alter speed."""
    config, _ = configure(cell.algorithm, cell.env, None, settings | {"steps": _ENDLESS})
    values = config.agent.as_dict() | config.run.as_dict()
    return {name: values[name] for name in SIZES if name in values}


def extrapolate(steps: np.ndarray, seconds: np.ndarray, until: float) -> int:
    """The steps at time `until`, at the speed of the second half, since the warm-up is faster."""
    halfway = np.interp(seconds[-1] / 2, [0, *seconds], [0, *steps])
    pace = (steps[-1] - halfway) / (seconds[-1] / 2)
    return max(round(float(f"{steps[-1] + pace * (until - seconds[-1]):.3g}")), 1)
