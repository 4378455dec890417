"""Trains what remains of a sweep, wave by wave."""

import contextlib
import dataclasses
import shutil
from collections.abc import Callable, Iterator, Sequence

import jax

from jaxrl.core.errors import InputError, RunError
from jaxrl.envs.traits import traits
from jaxrl.runs.execute import make_runner, train_runs
from jaxrl.runs.logs.rows import read_rows
from jaxrl.runs.output import Callback, RunOutput
from jaxrl.runs.run import Run
from jaxrl.runs.runner import Runner
from jaxrl.runs.stop_signals import Stop, StopSignals
from jaxrl.runs.storage.checkpoint import oldest_first, read_newest, tidy, what_is_saved
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.studies.scheduler import Job, Outcome, work_through
from jaxrl.studies.sweeps.record import Record
from jaxrl.studies.sweeps.trials import Part, Trial, group_trials, plan_waves, swept_settings
from jaxrl.training import distributed
from jaxrl.training.footprint import TooLargeError, check_fits, members_that_fit
from jaxrl.training.loop import Loop
from jaxrl.training.scores import DROPPED
from jaxrl.training.sharding import check_available, choose_layout, usual_count
from jaxrl.training.trainer import Trainer

# However small its waves, a sweep lists all members, and keeps the scores of all.
_MAX_MEMBERS = 1_000_000


@dataclasses.dataclass
class _Wave(Job):
    """Parts of the trials of one group, which share their compiled programs."""

    plan: "SweepPlan"
    group: list[Trial]
    parts: list[Part]

    def train(self, number: int, total: int) -> Outcome:
        trials = len({part.trial for part in self.parts})
        return self.plan.train_wave(self, f"Wave {number} of {total}, {trials} trial(s)")


class SweepPlan:
    """A sweep's waves. The constructor plans and validates them; it compiles and writes nothing.

    Attributes:
        runs: The finished runs by name, if the sweep has no folder to keep them in.
    """

    def __init__(
        self,
        trials: Sequence[Trial],
        record: Record,
        folder: RunFolder | None,
        *,
        progress: bool,
        callback: Callback | None,
    ) -> None:
        self._trials = trials
        self._record = record
        self._folder = folder
        self._shows_progress = progress
        self._callback = callback
        self.runs: dict[str, Run] = {}
        check_available(record.devices)
        if (members := sum(trial.config.run.num_seeds for trial in trials)) > _MAX_MEMBERS:
            raise InputError(
                f"{len(trials):,} trial(s) with their seeds make {members:,} members, and a sweep "
                f"has at most {_MAX_MEMBERS:,}; lower num_seeds"
            )
        # A wave that has no checkpoint is planned anew, perhaps smaller.
        self._resumed = record.under_way if folder and oldest_first(folder) else []
        self._waves = [
            _Wave(self, group, parts)
            for group in group_trials(trials)
            for parts in self._plan(group)
        ]
        self._waves.sort(key=lambda wave: wave.parts != self._resumed)
        # The last wave's group and trainer, whose programs may serve the next.
        self._last: tuple[list[Trial], Trainer] | None = None
        # Tracing the first wave finds bad input before anything is written.
        self._first = self._prepare(self._waves[0]) if self._waves else None

    def train(self) -> None:
        """Trains until all waves have ended, or a callback says stop. The folder must be locked."""
        self._write(self._drop_what_has_no_checkpoint)
        work_through(self._waves)

    def train_wave(self, wave: _Wave, title: str) -> Outcome:
        """Trains one wave. Its states are freed on return, before the next wave's memory check."""
        runner, outputs = self._first or self._prepare(wave)
        self._first = None
        self._begin(runner, outputs, wave.parts)
        try:
            runs = train_runs(runner, outputs, progress=self._shows_progress, title=title)
        except Stop:
            return Outcome.STOPPED
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise RunError(
                f"{runner.config.run.num_seeds} members do not fit in memory at once; "
                f"{self._how_to_shrink()}"
            ) from error
        self._end(wave.parts, runs)
        self._last = wave.group, runner.trainer
        wants_stop = any(distributed.gather(any(output.wants_stop for output in outputs)))
        return Outcome.STOPPED if wants_stop else Outcome.FINISHED

    def _plan(self, group: list[Trial]) -> list[list[Part]]:
        resumed = [part for part in self._resumed if part.trial in (x.number for x in group)]
        pending = []
        for trial in group:
            rest = self._record.remainder(trial.number)
            taken = sum(part.num_seeds for part in resumed if part.trial == trial.number)
            if taken < rest.num_seeds:
                pending.append(Part(trial.number, rest.seed + taken, rest.num_seeds - taken))
        planned = self._plan_waves(group[0], pending) if pending else []
        return [resumed, *planned] if resumed else planned

    def _plan_waves(self, trial: Trial, pending: list[Part]) -> list[list[Part]]:
        """Plans a group's waves, and checks that the largest fits in memory before any trains."""
        agent, settings, env = trial.config.agent, trial.config.run, trial.env
        loop = Loop(agent, env, settings.num_envs)
        saved = what_is_saved(trial.config, self._folder)
        with distributed.failing_together():
            check_fits(agent, loop, None, saved, settings.eval_episodes)
        devices = usual_count(self._record.devices)
        fitting = members_that_fit(agent, loop, devices, saved, settings.eval_episodes)
        if traits(env).size:
            fitting = settings.num_seeds
        fitting = int(min(distributed.gather(fitting)))
        waves = plan_waves(pending, self._record.wave_size or fitting)
        largest = max(sum(part.num_seeds for part in wave) for wave in waves)
        if largest > fitting:
            layout = choose_layout(self._record.devices, largest, env, data_parallel=False)
            with distributed.failing_together(), self._blaming_the_wave_size():
                check_fits(agent, loop, layout, saved, settings.eval_episodes)
        return waves

    def _prepare(self, wave: _Wave) -> tuple[Runner, list[RunOutput]]:
        outputs = [self._output(part) for part in wave.parts]
        size = sum(part.num_seeds for part in wave.parts)
        layout = choose_layout(self._record.devices, size, outputs[0].env, data_parallel=False)
        group, trainer = self._last or (None, None)
        if trainer and (group is not wave.group or len(trainer.population) != size):
            trainer = None
        with self._blaming_the_wave_size():
            runner = make_runner(outputs, layout, self._folder, swept_settings(wave.group), trainer)
        return runner, outputs

    @contextlib.contextmanager
    def _blaming_the_wave_size(self) -> Iterator[None]:
        try:
            yield
        except TooLargeError as error:
            raise InputError(f"{error.cause}; {self._how_to_shrink()}") from error

    def _how_to_shrink(self) -> str:
        if self._folder and oldest_first(self._folder):
            return f"delete {self._folder.checkpoints}, and resume with a lower --wave-size"
        return "give a lower --wave-size"

    def _output(self, part: Part) -> RunOutput:
        trial, name, callback = self._trials[part.trial], self._record.name(part), self._callback
        settings = trial.config.run.replace(seed=part.seed, num_seeds=part.num_seeds)
        config = dataclasses.replace(trial.config, run=settings)
        output = RunOutput(config, trial.env, self._folder_of(part), callback, name)
        if callback:
            output.callback = lambda row: callback(row | {"trial": part.trial})
        return output

    def _folder_of(self, part: Part) -> RunFolder | None:
        if self._folder is None:
            return None
        return RunFolder(self._folder.path / self._record.name(part), part_of=self._folder)

    def _drop_what_has_no_checkpoint(self, folder: RunFolder) -> None:
        if self._resumed:
            return
        for part in self._record.under_way:
            shutil.rmtree(folder.path / self._record.name(part), ignore_errors=True)
        self._record.under_way = []
        self._record.write_progress(folder)

    def _begin(self, runner: Runner, outputs: list[RunOutput], parts: list[Part]) -> None:
        if parts == self._resumed:
            self._restore(runner, outputs)
            return
        runner.plan_start(self._record.shared["seed"])

        def create(folder: RunFolder) -> None:
            runs = [(output.folder, output) for output in outputs if output.folder]
            for run_folder, _ in runs:
                if run_folder.path.exists():
                    raise InputError(f"{run_folder} is in the sweep's way; move it, then resume")
            self._record.under_way = parts
            self._record.write_progress(folder)
            for run_folder, output in runs:
                run_folder.create(output.config, output.env.spec)

        with StopSignals():
            self._write(create)

    def _restore(self, runner: Runner, outputs: list[RunOutput]) -> None:
        assert self._folder is not None
        remedy = "pass the agent and the environment that the sweep was started with"
        read_newest(self._folder, lambda checkpoint: runner.restore(checkpoint, remedy))
        progress = runner.progress
        for output in outputs:
            assert output.folder is not None
            seeds = output.config.run.seeds
            output.rows = read_rows(output.folder.metrics, seeds, until=progress.logged_steps)
        distributed.require_same({"the checkpoint's step": progress.steps})
        self._write(lambda folder: tidy(folder, progress.steps))

    def _end(self, parts: list[Part], runs: list[Run]) -> None:
        for part, run in zip(parts, runs, strict=True):
            name = self._record.name(part)
            scores = {x: run.summary[x] for x in ("seeds", "eval_return", "diverged_seeds")}
            scores["dropped_episodes"] = sum(run.summary.get(DROPPED, ()))
            self._record.ended.append({"trial": part.trial, "name": name} | scores)
            if self._folder is None:
                self.runs[name] = run
        self._record.under_way = []
        # A signal must not leave half of the wave's checkpoints behind.
        with StopSignals():
            self._write(self._record.write_progress)

    def _write(self, change: Callable[[RunFolder], None]) -> None:
        with distributed.failing_together():
            if self._folder and distributed.is_leader():
                with self._folder.writing("the sweep"):
                    change(self._folder)
