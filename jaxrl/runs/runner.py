"""Trains a run chunk by chunk, with evaluation, divergence checks and checkpoints in between."""

import contextlib
import importlib
import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.agents.state import AgentState
from jaxrl.core.errors import EnvError, InputError, RunError
from jaxrl.core.values import or_default
from jaxrl.envs.adapters.brax_family import backend_of, physics_of
from jaxrl.envs.families import AnyEnv
from jaxrl.envs.randomization import model_name, ranges_of
from jaxrl.envs.traits import traits
from jaxrl.kernels.dense import primitive as dense_kernel
from jaxrl.memory.replay import warn_if_frames_overflow
from jaxrl.ops.trees import replace_rows
from jaxrl.runs import divergence
from jaxrl.runs.cadence import Cadence
from jaxrl.runs.config.settings import Config
from jaxrl.runs.logs.rows import Row, make_rows
from jaxrl.runs.progress import CALLBACK, Progress, this_machine
from jaxrl.runs.reuse import make_trainer
from jaxrl.runs.stop_signals import Stop, StopSignals
from jaxrl.runs.storage.checkpoint import (
    Checkpoint,
    checkpoint_tree,
    saved_part,
)
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.runs.storage.held import HeldCheckpoint
from jaxrl.runs.storage.restore import read_states
from jaxrl.runs.storage.saver import Saver
from jaxrl.runs.storage.warm_start import plan_warm_start
from jaxrl.runs.waiting import Point, Waiting
from jaxrl.training import distributed, plan
from jaxrl.training.collect import SUCCESS_RATE
from jaxrl.training.loop import RunState
from jaxrl.training.metrics import MetricSums
from jaxrl.training.population import Population
from jaxrl.training.scores import EvalResult, as_scored, mean_scores, with_failures
from jaxrl.training.sharding import Layout
from jaxrl.training.trainer import ChunkResult, Trainer

# One for the chunk, and one for the first state.
_CORES_THAT_COMPILE = 2


class Runner:
    """Owns a run's state. Iterating over it trains, and yields the rows to log.

        with runner.signals, contextlib.ExitStack() as stack:
            runner.open(stack)
            with runner.running(logs):
                for rows in runner:
                    ...

    The constructor traces the programs and finds bad input; it compiles and writes nothing. Call
    `plan_start` or `restore` next. Chunks end at logged rows, evaluations and checkpoints, and
    otherwise after a wall-clock interval. These timed boundaries change nothing stored or logged,
    except times and what a seed does after it has diverged. All processes agree on every decision
    that depends on a clock or a signal.

    Args:
        config: The run's config. A sweep's members count as consecutive seeds of its first trial.
        env: The training environment.
        population: The members to train, one per seed.
        layout: The members' placement on devices.
        folder: The folder for checkpoints, or `None`.
        names: Each member's name in warnings.
        trainer: A trainer to reuse, from an earlier population of the same kind and size.
        is_watched: Whether a callback gets the rows, and so may end the run at any of them.
    """

    # Each leaf starts with the axis `[seed]`.
    _states: RunState
    # The metrics accumulated since the last logged row.
    _sums: MetricSums
    # The agent states at the last logged row, to which a diverged seed is rolled back.
    _logged: AgentState
    # The agents at their best evaluations, on the host.
    best: AgentState

    def __init__(
        self,
        config: Config,
        env: AnyEnv,
        population: Population,
        layout: Layout,
        folder: RunFolder | None,
        names: Sequence[str],
        trainer: Trainer | None = None,
        *,
        is_watched: bool = False,
    ) -> None:
        began = time.perf_counter()
        self.config = config
        self.folder = folder
        self._settings = config.run
        self._names = names
        if trainer:
            trainer.set_population(population)
        self.trainer = trainer or make_trainer(
            config, env, population, layout, folder, is_watched=is_watched
        )
        self.loop = self.trainer.loop
        self.total_steps = plan.round_up(self.loop, config.run.steps)
        self.progress = Progress.at_start(len(population))
        self.signals = StopSignals()
        self._cadence = Cadence(self.loop, config.run)
        if config.run.stop_at_return is not None and not self._cadence.eval_every(logged=0):
            raise InputError("stop_at_return needs evaluations during the run; set eval_every")
        # Fills the first states of a new run; `None` for a restored one.
        self._warm_start: Callable[[RunState], RunState] | None = None
        self._saver: Saver | None = None
        self._pace = plan.Pace()
        self._waiting = Waiting()
        self._can_save = True
        self._has_warned = False
        self._tracing_seconds = time.perf_counter() - began

    def plan_start(self, first_seed: int | None = None) -> None:
        """Reads and checks `init_from` and `replay_from`. A sweep passes its own `first_seed`."""
        plan.warn_if_idle(self.config.agent, self.loop, self._settings.steps)
        self._warm_start, self.progress.env_statistics = plan_warm_start(
            self.config, self.trainer, or_default(first_seed, self._settings.seed)
        )

    def restore(self, checkpoint: Checkpoint, remedy: str) -> None:
        """Restores a checkpoint. `remedy` is the error's advice if it does not fit the run."""
        trainer = self.trainer
        stored = read_states(checkpoint, trainer, remedy)
        states = stored["state"]
        self._states = trainer.layout.put(states, trainer.specs)
        self._sums = trainer.empty_sums | stored["tally"]
        self._logged = trainer.layout.put(stored.get("logged", states.agent))
        self.best = stored["best"]
        self.progress = checkpoint.progress

    def open(self, stack: contextlib.ExitStack) -> None:
        """Compiles, makes the states of a new run, and opens environments until `stack` ends."""
        began = time.perf_counter()
        trainer = self.trainer
        trainer.compile(with_init=self._warm_start is not None, meanwhile=self._import_writers)
        # The first collective times out on a process that is still compiling after 30 seconds.
        distributed.gather(None)
        if self._warm_start:
            self._states = jax.block_until_ready(self._warm_start(trainer.init()))
            self._sums = trainer.empty_sums
            self._logged = self._states.agent
            self.best = self.agents()
        progress = self.progress
        progress.compile_seconds += self._tracing_seconds + time.perf_counter() - began
        progress.machine = this_machine(len(trainer.layout.devices))
        progress.backend = backend_of(self.loop.env)
        progress.ranges = ranges_of(self.loop.env)
        if progress.ranges:
            progress.eval_model = model_name(trainer.eval_env)
        progress.standardization = traits(self.loop.env).standardization
        if physics := physics_of(self.loop.env):
            progress.physics = physics.runs_on()
        agent = self.config.agent
        progress.dense_layers = dense_kernel.runs_on(agent.matmul_precision, agent.dense_kernel)
        self._states = trainer.open(self._states, progress.steps, stack, progress.env_statistics)

    @contextlib.contextmanager
    def running(self, logs: Sequence[Path]) -> Iterator[None]:
        """The context to iterate in. The `logs` reach the disk before each checkpoint.

        Leaving it without an error ends the run with a final evaluation; leaving early counts as a
        stop by a callback. After an error, the run is saved if possible.
        """
        progress = self.progress
        self._check_can_evaluate()
        self._clock_zero = time.perf_counter() - progress.seconds
        self._saved = progress.steps, progress.logged_steps
        with contextlib.ExitStack() as stack:
            if self.folder:
                saver = Saver(self.folder, self._settings.keep_checkpoints, logs)
                self._saver = stack.enter_context(contextlib.closing(saver))
            self._run_chunk(0)
            # The sources of `init_from` and `replay_from` may be gone by the time of a resume.
            if self._warm_start and (self._settings.init_from or self._settings.replay_from):
                self._save()
            self._warm_start = None
            try:
                yield
                if not self.is_over:
                    progress.stopped_by = CALLBACK
                if progress.evaluated_steps != progress.steps:
                    self._take_scores(self._evaluate(), self._states.agent, progress.steps)
            except BaseException as error:
                self._save_after(error)
                raise
            self._save()
            if self._saver:
                self._saver.wait()

    def __iter__(self) -> Iterator[dict[int, Row]]:
        """Yields at least once per chunk: the running members' rows by index, or an empty dict."""
        progress = self.progress
        is_first = self._cadence.evaluates_at_start
        try:
            while not self.is_over:
                # Evaluate before the first chunk, so that curves start at the initial policy.
                is_first = is_first and progress.is_at_start
                if not is_first and (iterations := self._next_length()):
                    self._run_chunk(iterations)
                self._read_clock()
                is_late = (
                    not is_first and self._settings.max_seconds is not None and self._is_late()
                )
                is_due = progress.steps >= self._cadence.next_row(progress.logged_steps)
                if (is_first or is_late or is_due) and not self._diverged.all():
                    self._waiting.add(self._make_point(is_late))
                is_first = False
                # All earlier rows must be logged before a checkpoint.
                must_save = not self.is_over and self._is_save_due()
                is_ready = any(distributed.gather(self._waiting.is_ready(self.trainer.eval_batch)))
                if self._waiting.points and (is_ready or must_save or self.is_over):
                    yield from self._release()
                else:
                    yield {}
                if not self.is_over:
                    if self._saver:
                        self._saver.check()
                    if must_save:
                        self._save()
                    self.signals.check()
        except (Stop, EnvError):
            if self._waiting.points and self._can_save:
                yield from self._release()
            raise

    @property
    def is_over(self) -> bool:
        """Whether the run has reached its steps, was stopped early, or diverged in all seeds."""
        return self.progress.is_over(self._settings)

    def agents(self) -> AgentState:
        """The agents' states, on the host."""
        agents: AgentState = self.trainer.layout.fetch(self._states.agent)
        return agents

    def held_checkpoint(self) -> HeldCheckpoint | None:
        """What an ended run without a folder can go on from, if this process has all of it."""
        if self.folder or distributed.are_several():
            return None
        return HeldCheckpoint(self._checkpoint_tree(), self.progress)

    # Timing.

    def _next_length(self) -> int:
        """The next chunk's iterations: none if the run was stopped between a chunk and its row."""
        row = self._cadence.next_row(self.progress.logged_steps)
        checkpoint = self._cadence.next_checkpoint(self._saved[0])
        steps = max(min(row, checkpoint) - self.progress.steps, 0)
        return min(plan.count_iterations(self.loop, steps), self._pace.iterations)

    def _read_clock(self) -> None:
        self.progress.seconds = time.perf_counter() - self._clock_zero

    def _is_late(self) -> bool:
        """Whether `max_seconds` is used up, by the clock of the process that checkpoints it."""
        return bool(distributed.gather(self.progress.is_out_of_time(self._settings))[0])

    # Training.

    def _run_chunk(self, iterations: int) -> None:
        began = time.perf_counter()
        # The states are donated, so there is nothing to save until the chunk has returned.
        self._can_save = False
        self._states, result = self.trainer.run_chunk(
            self._states, self._sums, iterations, self.signals.at_once
        )
        seconds = max(distributed.gather(time.perf_counter() - began))
        self._sums = result.sums
        self._metrics = result.metrics
        progress = self.progress
        progress.steps += result.iterations * self.loop.steps_per_iteration
        progress.train_seconds += seconds
        progress.env_statistics = list(result.env_statistics)
        progress.reports_success |= SUCCESS_RATE in result.metrics
        self._pace.record(result.iterations, seconds, idle_ahead=int(result.idle_iterations[0]))
        self._revert_diverged(result)
        self._can_save = True
        if result.failure is not None:
            raise result.failure

    @property
    def _diverged(self) -> np.ndarray:
        """A `[seed]` mask of the diverged seeds."""
        return np.isin(self._settings.seeds, self.progress.diverged_seeds)

    def _revert_diverged(self, result: ChunkResult) -> None:
        """Rolls diverged seeds back. `vmap` still computes them, but nothing is kept or logged."""
        if result.is_finite.all() and not self._diverged.any():
            return
        layout = self.trainer.layout
        logged, now = layout.fetch((self._logged, self._states.agent))
        for index in np.flatnonzero(~result.is_finite & ~self._diverged).tolist():
            steps_ago, quantity = divergence.first_sign(self.loop, result, logged, now, index)
            entry = self.progress.add_divergence(self._settings.seeds[index], steps_ago, quantity)
            divergence.warn(self._names[index], entry)
        reverted = divergence.revert(self._diverged, logged, now)
        self._states = self._states.replace(agent=layout.put(reverted))

    def _make_point(self, is_late: bool) -> Point:
        progress = self.progress
        metrics = self._metrics
        is_unfinished = progress.steps < self._settings.steps
        if is_late and is_unfinished:
            progress.stopped_by = "max_seconds"
        next_evaluation = self._cadence.next_evaluation(progress.logged_steps)
        is_evaluated = is_late or progress.steps == 0 or progress.steps >= next_evaluation
        is_put_off = is_evaluated and self.trainer.eval_batch > 1
        if is_evaluated and not is_put_off:
            with self.signals.at_once():
                result = self._evaluate()
            self._take_scores(result, self._states.agent, progress.steps)
            metrics = metrics | {name: np.array(row) for name, row in progress.scores.items()}
            if is_unfinished and not is_late and progress.has_reached_return(self._settings):
                progress.stopped_by = "stop_at_return"
        if progress.reports_success and SUCCESS_RATE not in metrics:
            metrics = metrics | {SUCCESS_RATE: np.where(metrics["episodes"] > 0, 0.0, np.nan)}
        self._has_warned = self._has_warned or warn_if_frames_overflow(metrics)
        self._read_clock()
        rows = make_rows(progress, metrics, np.flatnonzero(~self._diverged).tolist())
        progress.logged_steps = progress.steps
        progress.dropped_transitions += sum(row["dropped_transitions"] for row in rows.values())
        self._sums = self.trainer.empty_sums
        self._logged = self._states.agent
        return Point(progress.steps, rows, self._states.agent if is_put_off else None)

    def _release(self) -> Iterator[dict[int, Row]]:
        """Runs the pending evaluations, and yields the queued rows with their scores."""
        if unscored := self._waiting.unscored:
            self._await_evaluation()
            versions: list[Any] = [point.agents for point in unscored]
            results = self.trainer.evaluate_together(versions)
            for point, agents, result in zip(unscored, versions, results, strict=True):
                self._take_scores(result, agents, point.steps)
                for index, row in point.rows.items():
                    row.update({name: x[index] for name, x in self.progress.scores.items()})
        while self._waiting.points:
            yield self._waiting.points.pop(0).rows

    # Evaluation.

    def _check_can_evaluate(self) -> None:
        """Checks before training that evaluation copies can open beside the training ones."""
        if self._cadence.next_evaluation(self.progress.logged_steps) >= self._settings.steps:
            return
        cause = None
        try:
            self.trainer.try_evaluating()
        except EnvError as error:
            cause = f"no copy for evaluation opens beside those of training ({error})"
        cause = next(filter(None, distributed.gather(cause)), None)
        if cause is None:
            return
        if self._settings.stop_at_return is not None:
            raise InputError(f"{cause}; leave out stop_at_return, and set eval_every=0")
        if self._settings.eval_every:
            raise InputError(f"{cause}; set eval_every=0")
        warnings.warn(f"{cause}, so the run is evaluated at its end only", stacklevel=2)
        self._cadence.evaluates_at_end_only = True

    def _await_evaluation(self) -> None:
        began = time.perf_counter()
        self.trainer.finish_compiling()
        waited = time.perf_counter() - began
        self.progress.compile_seconds += waited
        self._clock_zero += waited

    def _evaluate(self) -> EvalResult:
        self._await_evaluation()
        # Close the training copies first, since a simulator may allow only one instance.
        if self.is_over or self.progress.steps >= self._settings.steps:
            self.trainer.close()
        return self.trainer.evaluate(self._states.agent)

    def _take_scores(self, result: EvalResult, agents: AgentState, steps: int) -> None:
        progress = self.progress
        result = as_scored(result, self.loop.env, self._settings.eval_agents)
        progress.reports_success |= result.success is not None
        if progress.reports_success:
            result = with_failures(result)
        is_best = progress.add_scores(mean_scores(result), self._settings.seeds, steps)
        if is_best.any():
            self.best = replace_rows(is_best, self.trainer.layout.fetch(agents), self.best)

    # Saving.

    def _import_writers(self) -> None:
        """Imports the logs' writer, and on a core that compiling leaves free the later ones."""
        has_free_core = (os.cpu_count() or 1) > _CORES_THAT_COMPILE
        later = ["orbax.checkpoint", "jaxrl.analysis.plots.figure"] if has_free_core else []
        for module in ("tensorboardX", *later) if self.folder else ():
            importlib.import_module(module)

    def _is_save_due(self) -> bool:
        is_time = self._settings.checkpoint_every is None and self._saver and self._saver.is_due()
        is_at_mark = self.progress.steps >= self._cadence.next_checkpoint(self._saved[0])
        return any(distributed.gather(is_time)) or is_at_mark

    def _save(self) -> None:
        """Starts writing a checkpoint."""
        self._read_clock()
        self._saved = self.progress.steps, self.progress.logged_steps
        if self._saver:
            self._saver.save(self._checkpoint_tree(), self.progress)

    def _checkpoint_tree(self) -> dict[str, Any]:
        states = saved_part(self._states, with_memory=self._settings.checkpoint_replay)
        return checkpoint_tree(states, self._sums, self.best, self._logged, self.progress)

    def _save_after(self, error: BaseException) -> None:
        is_unwritable = isinstance(error, RunError) and not isinstance(error, EnvError)
        # Processes can only save together, and the others may not know of this error.
        is_alone = distributed.are_several() and not isinstance(error, Stop)
        if self._saver is None or is_unwritable or is_alone or not self._can_save:
            return
        if self._waiting.points:
            return
        is_saved = self._saved == (self.progress.steps, self.progress.logged_steps)
        if not (is_saved and self.progress.steps):
            self._save()
        self._saver.wait()
