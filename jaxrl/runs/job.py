"""Sets up a wave's programs, logs and files around the driver, for a start or a resume."""

import contextlib
import functools
import importlib
import time

import jax

from jaxrl.core.errors import EnvError
from jaxrl.core.values import or_default
from jaxrl.envs.brax_family import backend_of, physics_of
from jaxrl.envs.host.base import HostEnv
from jaxrl.runs.config import Config
from jaxrl.runs.driver import Driver
from jaxrl.runs.logs.progress import ProgressDisplay
from jaxrl.runs.run import Run
from jaxrl.runs.signals import Stop, StopSignals
from jaxrl.runs.snapshot import Snapshot, saved_part
from jaxrl.runs.standing import this_machine
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.runs.storage.saver import Saver
from jaxrl.runs.warm_start import WarmStart
from jaxrl.runs.wave import Wave
from jaxrl.training import plan, processes
from jaxrl.training.compiled_programs import CompiledPrograms
from jaxrl.training.footprint import SavedPart, check_fits
from jaxrl.training.host.programs import HostPrograms
from jaxrl.training.layout import Layout
from jaxrl.training.loop import Loop
from jaxrl.training.programs import Programs


class TrainingJob:
    """Construction traces the programs and finds bad input; it compiles and writes nothing.

    Args:
        wave: The runs to train.
        layout: Their devices.
        folder: Where their checkpoints go.
        progress: Whether to show it.
        programs: Those of an earlier wave of the same kind and size, to use again.
    """

    def __init__(
        self,
        wave: Wave,
        layout: Layout,
        folder: RunFolder | None,
        *,
        progress: bool,
        programs: Programs | None = None,
    ) -> None:
        self.config, self._wave, self._folder = wave.config, wave, folder
        self.outputs = wave.outputs
        self._shows_progress, began = progress and processes.is_leader(), time.perf_counter()
        if programs:
            programs.take_on(wave.members)
        self.programs = programs or _prepare_programs(
            wave, layout, what_is_saved(wave.config, folder)
        )
        self.loop = self.programs.loop
        self.total_steps = plan.round_up(self.loop, self.config.run.steps)
        self._tracing_seconds = time.perf_counter() - began

    def plan_start(self, first_seed: int | None = None) -> WarmStart:
        """Reads and checks what a run takes over at step 0. A sweep has its own `first_seed`."""
        plan.warn_if_idle(self.config.agent, self.loop, self.config.run.steps)
        return WarmStart(self.config, self.programs, or_default(first_seed, self.config.run.seed))

    def run(self, start: WarmStart | Snapshot, title: str | None = None) -> list[Run]:
        """Trains on from `start`. The folder must be locked."""
        done = start.standing.steps if isinstance(start, Snapshot) else 0
        with contextlib.ExitStack() as stack:
            stack.enter_context(processes.blaming_the_others())
            signals = stack.enter_context(StopSignals())
            display = ProgressDisplay(
                done, self.total_steps, self.outputs[0].curve_so_far, enabled=self._shows_progress
            )
            display.say(self._headline(title, done))
            stack.enter_context(display)
            snapshot = None
            try:
                with signals.at_once():
                    # Before the compilation, since it may fail or ask for a login.
                    with processes.failing_together():
                        for output in self.outputs:
                            output.open_remote(stack)
                    snapshot = self._compile_and_start(start)
                    snapshot.states = self.programs.open(
                        snapshot.states, done, stack, snapshot.standing.env_statistics
                    )
                with processes.failing_together():
                    for output in self.outputs:
                        output.open_files()
                driver = Driver(
                    self.programs,
                    self.config.run,
                    snapshot,
                    names=self._wave.names,
                    loggers=[display, self._wave.log],
                    show=display.show,
                    on_evaluation=self.outputs[0].draw_goals,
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
                if snapshot and snapshot.standing.steps and not processes.are_several():
                    display.say(self._last_words(snapshot.standing.steps))
                raise
            return self.finish(snapshot)

    def finish(self, snapshot: Snapshot) -> list[Run]:
        """Writes what remains of runs that have ended."""
        agents = self.programs.layout.fetch(snapshot.states.agent)
        with processes.failing_together():
            return self._wave.finish(agents, snapshot.best, snapshot.standing, self._folder)

    def _compile_and_start(self, start: WarmStart | Snapshot) -> Snapshot:
        began = time.perf_counter()
        self.programs.compile(
            with_start=isinstance(start, WarmStart), meanwhile=self._import_writers
        )
        # The first exchange gives up on a process that is still compiling after half a minute.
        processes.gather(None)
        if isinstance(start, WarmStart):
            states = jax.block_until_ready(start.apply(self.programs.start()))
            statistics = start.env_statistics
            start = Snapshot.at_start(states, self.programs)
            start.standing.env_statistics = statistics
        start.standing.compile_seconds += self._tracing_seconds + time.perf_counter() - began
        start.standing.machine = this_machine(len(self.programs.layout.devices))
        start.standing.backend = backend_of(self.loop.env)
        if physics := physics_of(self.loop.env):
            start.standing.physics = physics.runs_on()
        if isinstance(self.loop.env, HostEnv):
            start.standing.standardization = self.loop.env.standardization
        return start

    def _import_writers(self) -> None:
        """These take seconds, which would otherwise hold up training or the answer to a signal."""
        if self._folder:
            for module in ("orbax.checkpoint", "tensorboardX", "jaxrl.runs.views.figure"):
                importlib.import_module(module)

    def _open_saver(self, stack: contextlib.ExitStack, /) -> Saver | None:
        if self._folder is None:
            return None
        logs = [output.folder.metrics for output in self.outputs if output.folder]
        saver = Saver(self._folder, self.config.run.keep_checkpoints, logs)
        return stack.enter_context(contextlib.closing(saver))

    def _last_words(self, steps: int) -> str:
        saved = f", and saved; go on with `{self._folder.resume_command}`" if self._folder else ""
        return f"Stopped at step {steps:,}{saved}"

    def _headline(self, title: str | None, done: int) -> str:
        config = self.config
        layout = self.programs.layout
        # The trials of a sweep differ in the other settings.
        details = {} if title else dict(config.env_settings)
        if backend := backend_of(self.loop.env):
            details["backend"] = backend
        title = title or config.title
        if details:
            title += f" ({', '.join(f'{name}={value}' for name, value in details.items())})"
        place = layout.devices[0].device_kind
        if len(layout.devices) > 1:
            place = f"{len(layout.devices)} x {place}"
        if layout.data_parallel:
            place += " in data parallel"
        if processes.are_several():
            place += f", {jax.process_count()} processes"
        return (
            f"{title}: {f'from {done:,} to ' if done else ''}{self.total_steps:,} steps, "
            f"{config.run.num_seeds} seed(s), {config.run.num_envs} environment(s) each, on {place}"
        )


def what_is_saved(config: Config, folder: RunFolder | None) -> SavedPart:
    """Picks what a run's checkpoints will hold of its states."""
    if folder is None:
        return lambda states: None
    return functools.partial(saved_part, with_memory=config.run.checkpoint_replay)


def _prepare_programs(wave: Wave, layout: Layout, saved: SavedPart) -> Programs:
    agent, settings = wave.config.agent, wave.config.run
    loop = Loop(agent, wave.env, settings.num_envs)
    check_fits(agent, loop, layout, saved, settings.eval_episodes)
    arguments = wave.members, loop, layout, settings.eval_episodes
    if isinstance(loop.env, HostEnv):
        return HostPrograms(*arguments, evaluates_early=bool(settings.eval_every))
    return CompiledPrograms(*arguments)
