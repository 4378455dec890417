"""Sets up a run's programs, logs and files around the driver, for a start or a resume."""

import contextlib
import functools
import importlib
import time
from collections.abc import Callable
from typing import Any

import jax

from jaxrl.core.errors import EnvError, InputError
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.registry import AnyEnv
from jaxrl.runs.config import Config
from jaxrl.runs.driver import Driver
from jaxrl.runs.logs import wandb
from jaxrl.runs.logs.progress import ProgressDisplay
from jaxrl.runs.logs.rows import Logger, Row, append_rows, write_rows
from jaxrl.runs.logs.tensorboard import TensorBoardLog
from jaxrl.runs.run import Run
from jaxrl.runs.signals import Stop, StopSignals
from jaxrl.runs.snapshot import Snapshot, saved_part
from jaxrl.runs.standing import this_machine
from jaxrl.runs.storage.checkpoints import Saver
from jaxrl.runs.storage.files import replacing, write_json
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.runs.warm_start import WarmStart
from jaxrl.training import plan
from jaxrl.training.footprint import check_fits
from jaxrl.training.host_programs import HostPrograms
from jaxrl.training.loop import Loop
from jaxrl.training.programs import CompiledPrograms, Programs

Callback = Callable[[dict[str, Any]], object]


class TrainingJob:
    """Construction traces the programs and finds bad input; it compiles and writes nothing."""

    def __init__(
        self,
        config: Config,
        env: AnyEnv,
        folder: RunFolder | None,
        *,
        progress: bool,
        callback: Callback | None,
    ) -> None:
        if not (callback is None or callable(callback)):
            raise InputError(f"callback must be a function of a row, not {callback!r}")
        if config.run.wandb_project:
            wandb.check_installed()
        self.config, self._env, self._folder = config, env, folder
        self._shows_progress, self._callback = progress, callback
        began, settings = time.perf_counter(), config.run
        self.loop = Loop(config.agent, env, settings.num_envs)
        saved = functools.partial(saved_part, with_memory=settings.checkpoint_replay)
        check_fits(config.agent, self.loop, settings.num_seeds, saved if folder else lambda _: None)
        self.programs = _trace_programs(config, self.loop)
        self.total_steps = plan.round_up(self.loop, settings.steps)
        self._tracing_seconds = time.perf_counter() - began

    def plan_start(self) -> WarmStart:
        """Reads and checks what a run takes over at step 0."""
        plan.warn_if_idle(self.config.agent, self.loop, self.config.run.steps)
        return WarmStart(self.config, self.loop, self.programs.shapes)

    def run(self, start: WarmStart | Snapshot, rows: list[Row]) -> Run:
        """Trains on from `start`, and adds to its logged `rows`. The folder must be locked."""
        done = start.standing.steps if isinstance(start, Snapshot) else 0
        with contextlib.ExitStack() as stack:
            signals = stack.enter_context(StopSignals())
            display = ProgressDisplay(done, self.total_steps, enabled=self._shows_progress)
            stack.enter_context(display).say(self._headline(done))
            snapshot = None
            try:
                with signals.at_once():
                    # Before the compilation, since it may fail or ask for a login.
                    remote = self._open_wandb(stack, rows)
                    snapshot = self._compile_and_start(start)
                    snapshot.states = self.programs.open(snapshot.states, stack)
                driver = Driver(
                    self.loop,
                    self.programs,
                    self.config.run,
                    snapshot,
                    loggers=self._open_logs(rows, [display, *remote]),
                    show=display.show,
                    saver=self._open_saver(stack),
                    signals=signals,
                )
                # What it took over may be gone by the time of a resume.
                if isinstance(start, WarmStart) and start.takes_anything:
                    driver.save()
                driver.run()
            except Stop:
                display.say(self._last_words(snapshot.standing.steps if snapshot else done))
                raise
            except EnvError:
                if snapshot and snapshot.standing.steps:
                    display.say(self._last_words(snapshot.standing.steps))
                raise
            return self.finish(snapshot, rows)

    def finish(self, snapshot: Snapshot, rows: list[Row]) -> Run:
        """Writes the picture and the summary of a run that has ended."""
        agents, folder = snapshot.states.agent, self._folder
        run = Run(self.config, self._env, agents, snapshot.best, snapshot.standing, rows, folder)
        if folder:
            with folder.writing("the summary"):
                with replacing(folder.curve) as file:
                    run.plot().savefig(file, format="png")
                write_json(folder.summary, run.summary)
        return run

    def _compile_and_start(self, start: WarmStart | Snapshot) -> Snapshot:
        began = time.perf_counter()
        self.programs.compile(
            with_start=isinstance(start, WarmStart), meanwhile=self._import_writers
        )
        if isinstance(start, WarmStart):
            states = jax.block_until_ready(start.apply(self.programs.start()))
            start = Snapshot.at_start(states, self.programs, self.config.run.num_seeds)
        start.standing.compile_seconds += self._tracing_seconds + time.perf_counter() - began
        start.standing.machine = this_machine()
        return start

    def _import_writers(self) -> None:
        """These take seconds, which would otherwise hold up training or the answer to a signal."""
        if self._folder:
            for module in ("orbax.checkpoint", "tensorboardX", "jaxrl.runs.views.figure"):
                importlib.import_module(module)

    def _open_saver(self, stack: contextlib.ExitStack, /) -> Saver | None:
        if self._folder is None:
            return None
        saver = Saver(self._folder, self.config.run.keep_checkpoints)
        return stack.enter_context(contextlib.closing(saver))

    def _open_wandb(self, stack: contextlib.ExitStack, rows: list[Row]) -> list[Logger]:
        if not self.config.run.wandb_project:
            return []
        return [stack.enter_context(wandb.WandbLog(self.config, self._folder, rows))]

    def _open_logs(self, rows: list[Row], others: list[Logger]) -> list[Logger]:
        """The files come first, so that they are complete whatever a later logger raises."""
        loggers: list[Logger] = [_open_files(self._folder, rows)] if self._folder else []
        loggers += [rows.extend, *others]
        if self._callback is not None:
            loggers.append(functools.partial(_call_per_row, self._callback))
        return loggers

    def _last_words(self, steps: int) -> str:
        saved = f", and saved; go on with `{self._folder.resume_command}`" if self._folder else ""
        return f"Stopped at step {steps:,}{saved}"

    def _headline(self, done: int) -> str:
        config, settings = self.config, self.config.run
        details = ", ".join(f"{name}={value}" for name, value in config.env_settings.items())
        return (
            f"{config.title}{f' ({details})' if details else ''}: "
            f"{f'from {done:,} to ' if done else ''}{self.total_steps:,} steps, "
            f"{settings.num_seeds} seed(s), {settings.num_envs} environment(s) each, "
            f"on {jax.devices()[0].device_kind}"
        )


def _trace_programs(config: Config, loop: Loop) -> Programs:
    settings = config.run
    arguments = config.agent, loop, settings.seeds, settings.eval_episodes
    if isinstance(loop.env, HostEnv):
        return HostPrograms(*arguments, evaluates_early=bool(settings.eval_every))
    return CompiledPrograms(*arguments)


def _open_files(folder: RunFolder, earlier: list[Row]) -> Logger:
    with folder.writing("the logs"):
        write_rows(folder.metrics, earlier)
        tensorboard = TensorBoardLog(folder.tensorboard, earlier)

    def log(rows: list[Row]) -> None:
        with folder.writing("the logs"):
            append_rows(folder.metrics, rows)
            tensorboard(rows)

    return log


def _call_per_row(callback: Callback, rows: list[Row]) -> None:
    for row in rows:
        callback(dict(row))
