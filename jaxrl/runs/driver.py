"""The host's side of the loop: runs compiled chunks, and logs, evaluates and saves between them."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxrl.agents.state import AgentState
from jaxrl.core.errors import EnvError, InputError, RunError
from jaxrl.core.values import or_default
from jaxrl.ops.trees import replace_rows
from jaxrl.runs.config import RunSettings
from jaxrl.runs.divergence import DivergenceWatch
from jaxrl.runs.logs.rows import Logger, make_rows
from jaxrl.runs.scores import as_scored, mean_scores, with_failures
from jaxrl.runs.signals import Stop, StopSignals
from jaxrl.runs.snapshot import Snapshot
from jaxrl.runs.standing import Standing
from jaxrl.runs.storage.saver import Saver
from jaxrl.training import plan, processes
from jaxrl.training.collected import SUCCESS_RATE
from jaxrl.training.outcomes import Outcomes
from jaxrl.training.pace import Pace
from jaxrl.training.programs import Programs
from jaxrl.training.stacks import warn_if_frames_overflow


class Driver:
    """Takes a snapshot to the end of its run, in place.

    Chunks end at logged rows, evaluations and checkpoints, and otherwise wherever the clock says.
    Those other cuts change nothing that is stored or logged, except times and what a seed does
    after it has diverged. Several processes agree on all that their clocks and signals decide.
    """

    def __init__(
        self,
        programs: Programs,
        settings: RunSettings,
        snapshot: Snapshot,
        *,
        names: Sequence[str],
        loggers: Sequence[Logger],
        show: Callable[[Standing], None],
        on_evaluation: Callable[[AgentState, int], None],
        saver: Saver | None,
        signals: StopSignals,
    ) -> None:
        loop = self._loop = programs.loop
        self._programs, self._settings = programs, settings
        self._snapshot, self._standing = snapshot, snapshot.standing
        self._loggers, self._show, self._saver, self._signals = loggers, show, saver, signals
        self._on_evaluation = on_evaluation
        self._watch, self._pace = DivergenceWatch(programs, settings.seeds, names, snapshot), Pace()
        self._eval_every = self._choose_eval_every()
        self._log_every = settings.log_every or plan.default_log_every(loop, settings.steps)
        self._clock_zero = time.perf_counter() - self._standing.seconds
        self._saved = self._standing.steps, self._standing.logged_steps
        self._has_warned = False
        self._run_chunk(0)

    def run(self) -> None:
        """Trains until the run ends, or until it is stopped; either way it is saved."""
        standing = self._standing
        while not self._is_over():
            iterations = self._next_length()
            failure = self._run_chunk(iterations) if iterations else None
            with self._saving_on_failure():
                if failure is not None:
                    raise failure
                self._between_chunks()
        if standing.evaluated_steps != standing.steps:
            with self._saving_on_failure():
                self._take_scores(self._evaluate())
        self.save()
        if self._saver:
            self._saver.wait()

    def save(self) -> None:
        """Starts writing a checkpoint."""
        self._read_clock()
        self._saved = self._standing.steps, self._standing.logged_steps
        if self._saver:
            arrays = self._snapshot.arrays(self._settings.checkpoint_replay)
            self._saver.save(arrays, self._standing)

    def _choose_eval_every(self) -> int:
        """Finds out before any training whether the environment can run twice at once."""
        settings = self._settings
        usual = plan.default_eval_every(self._loop, settings.steps, settings.eval_episodes)
        every = or_default(settings.eval_every, usual)
        if self._mark(self._standing.logged_steps, every) >= settings.steps:
            return every
        cause = None
        try:
            self._programs.try_evaluating()
        except EnvError as error:
            cause = f"no copy for evaluation opens beside those of training ({error})"
        cause = next(filter(None, processes.gather(cause)), None)
        if cause is None:
            return every
        if settings.eval_every:
            raise InputError(f"{cause}; set eval_every=0")
        warnings.warn(f"{cause}, so the run is evaluated at its end only", stacklevel=2)
        return 0

    def _read_clock(self) -> None:
        self._standing.seconds = time.perf_counter() - self._clock_zero

    def _is_over(self) -> bool:
        return self._standing.is_over(self._settings)

    def _mark(self, after: int, every: int) -> int:
        return plan.next_mark(self._loop, after, every, self._settings.steps)

    def _next_evaluation(self) -> int:
        return self._mark(self._standing.logged_steps, self._eval_every)

    def _next_row(self) -> int:
        return min(
            self._mark(self._standing.logged_steps, self._log_every), self._next_evaluation()
        )

    def _next_checkpoint(self) -> int:
        return self._mark(self._saved[0], self._settings.checkpoint_every or 0)

    def _next_length(self) -> int:
        """0 where a stop came between a chunk and its row."""
        steps = max(min(self._next_row(), self._next_checkpoint()) - self._standing.steps, 0)
        return min(plan.count_iterations(self._loop, steps), self._pace.iterations)

    def _run_chunk(self, iterations: int) -> BaseException | None:
        """Returns what cut the chunk short, if anything did."""
        snapshot, began = self._snapshot, time.perf_counter()
        snapshot.states, report = self._programs.chunk(
            snapshot.states, snapshot.tally, iterations, self._signals.at_once
        )
        seconds, iterations = max(processes.gather(time.perf_counter() - began)), report.iterations
        snapshot.tally, self._metrics = report.tally, report.metrics
        self._standing.steps += iterations * self._loop.steps_per_iteration
        self._standing.train_seconds += seconds
        self._standing.env_statistics = list(report.env_statistics)
        self._standing.reports_success |= SUCCESS_RATE in report.metrics
        self._pace.record(iterations, seconds, idle_ahead=int(report.idle_iterations[0]))
        self._watch.inspect(report)
        return report.failure

    def _between_chunks(self) -> None:
        standing = self._standing
        if standing.steps >= self._next_row() and not self._watch.all_stopped:
            self._log_row()
        self._read_clock()
        self._show(standing)
        if self._is_over():
            return
        if self._saver:
            self._saver.check()
        is_time = self._settings.checkpoint_every is None and self._saver and self._saver.is_due()
        if any(processes.gather(is_time)) or standing.steps >= self._next_checkpoint():
            self.save()
        self._signals.check()

    def _log_row(self) -> None:
        standing, metrics = self._standing, self._metrics
        if standing.steps >= self._next_evaluation():
            with self._signals.at_once():
                outcomes = self._evaluate()
            self._take_scores(outcomes)
            metrics = metrics | {name: np.array(row) for name, row in standing.scores.items()}
        if standing.reports_success and SUCCESS_RATE not in metrics:
            metrics = metrics | {SUCCESS_RATE: np.where(metrics["episodes"] > 0, 0.0, np.nan)}
        self._read_clock()
        self._has_warned = self._has_warned or warn_if_frames_overflow(metrics)
        rows = make_rows(self._settings.seeds, standing, metrics)
        standing.logged_steps = standing.steps
        standing.dropped_transitions += sum(row["dropped_transitions"] for row in rows)
        self._snapshot.tally = self._programs.empty_tally
        self._snapshot.logged = self._snapshot.states.agent
        with processes.failing_together():
            for logger in self._loggers:
                logger(rows)

    def _evaluate(self) -> Outcomes:
        began = time.perf_counter()
        self._programs.finish_compiling()
        waited = time.perf_counter() - began
        self._standing.compile_seconds += waited
        self._clock_zero += waited
        # A simulator may exist only once.
        if self._standing.steps >= self._settings.steps or self._watch.all_stopped:
            self._programs.close()
        return self._programs.evaluate(self._snapshot.states.agent)

    def _take_scores(self, outcomes: Outcomes) -> None:
        snapshot, standing = self._snapshot, self._standing
        outcomes = as_scored(outcomes, self._loop.env.spec, self._settings.eval_agents)
        standing.reports_success |= outcomes.success is not None
        if standing.reports_success:
            outcomes = with_failures(outcomes)
        standing.scores, standing.evaluated_steps = mean_scores(outcomes), standing.steps
        returns = np.array(standing.scores["eval_return"])
        best = np.array(standing.best_eval_return)
        is_best = (returns >= best) | np.isnan(best)
        agents = self._programs.layout.fetch(snapshot.states.agent)
        snapshot.best = replace_rows(is_best, agents, snapshot.best)
        standing.best_eval_return = np.where(is_best, returns, best).tolist()
        standing.best_steps = np.where(is_best, self._watch.ages(), standing.best_steps).tolist()
        before = standing.best_env_statistics or standing.env_statistics
        standing.best_env_statistics = [
            now if is_best[index] else before[index]
            for index, now in enumerate(standing.env_statistics)
        ]
        with processes.failing_together():
            self._on_evaluation(agents, standing.steps)

    @contextlib.contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            is_unwritable = isinstance(error, RunError) and not isinstance(error, EnvError)
            # Processes can only save together, and of an error the others may know nothing.
            is_alone = processes.are_several() and not isinstance(error, Stop)
            if self._saver and not (is_unwritable or is_alone):
                is_saved = self._saved == (self._standing.steps, self._standing.logged_steps)
                if not (is_saved and self._standing.steps):
                    self.save()
                self._saver.wait()
            raise
