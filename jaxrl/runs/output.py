"""The logs and files of one run, which may train in a batch with others."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl._platform.files import replacing, write_json
from jaxrl.agents.state import AgentState
from jaxrl.analysis.experiments import History
from jaxrl.analysis.plots.curves import draw
from jaxrl.analysis.plots.goal_map import GoalMap, can_be_mapped
from jaxrl.core.errors import InputError
from jaxrl.envs.families import AnyEnv
from jaxrl.runs.config.settings import Config
from jaxrl.runs.config.stored import encode_config
from jaxrl.runs.logs import wandb
from jaxrl.runs.logs.rows import Logger, Row, append_rows, as_metrics, write_rows
from jaxrl.runs.logs.tensorboard import open_tensorboard
from jaxrl.runs.progress import CALLBACK, Progress
from jaxrl.runs.run import Run
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.runs.storage.held import HeldCheckpoint
from jaxrl.training import distributed

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Callback = Callable[[dict[str, Any]], object]


@dataclasses.dataclass
class RunOutput:
    """Every process keeps the rows; only the leader logs and writes.

    Attributes:
        config: The run's config.
        env: The run's environment.
        folder: The run's folder, or `None` if it is not saved.
        callback: Called with each row.
        name: The run's name within a sweep, or `None` outside one.
        rows: The rows logged so far.
        changes: The settings that resumes have changed, if there is no folder to note them in.
        wants_stop: Whether the callback has returned `False`.
    """

    config: Config
    env: AnyEnv
    folder: RunFolder | None
    callback: Callback | None = None
    name: str | None = None
    rows: list[Row] = dataclasses.field(default_factory=list)
    changes: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    wants_stop: bool = False

    def __post_init__(self) -> None:
        if not (self.callback is None or callable(self.callback)):
            raise InputError(f"callback must be a function of a row, not {self.callback!r}")
        if self.config.run.wandb_project:
            wandb.check_installed()
        # The files come first, so that they are complete whatever a later logger raises.
        self._files: list[Logger] = []
        self._remote: list[Logger] = []
        self._mapped_steps: int | None = None

    def open_remote(self, stack: contextlib.ExitStack) -> None:
        """Connects to Weights & Biases, if `wandb_project` is set, until `stack` closes."""
        if self.config.run.wandb_project and distributed.is_leader():
            log = wandb.WandbLog(self.config, self.folder, self.rows)
            self._remote.append(stack.enter_context(log))

    def open_files(self) -> None:
        """Rewrites the log files from the rows so far."""
        if self.folder and distributed.is_leader():
            self._files.append(_open_files(self.folder, self.rows))

    def log(self, rows: list[Row]) -> None:
        """Logs the rows of one step."""
        for logger in (*self._files, self.rows.extend, *self._remote):
            logger(rows)

    def call_back(self, rows: list[Row]) -> None:
        """Passes each row of one step to the callback."""
        if self.callback and distributed.is_leader():
            for row in rows:
                answer = self.callback(dict(row))
                self.wants_stop |= answer is False or answer is np.False_

    def curve_so_far(self) -> "Figure | None":
        """The learning curve so far; `None` without rows, or in a sweep, whose runs differ."""
        if self.name is not None or not self.rows:
            return None
        metrics = as_metrics(self.rows, self.config.run.seeds)
        history = History(None, encode_config(self.config), metrics)
        return draw([history], None, metric=None, x="steps")

    def draw_goals(self, agents: AgentState, steps: int) -> None:
        """Writes the goal map of a run whose agent chooses 2D goals, except in a sweep."""
        is_wanted = self.config.agent.chooses_goals and self.name is None
        if not (is_wanted and self.folder and distributed.is_leader() and can_be_mapped(self.env)):
            return
        if self._mapped_steps == steps:
            return
        self._mapped_steps = steps
        figure = self._goal_map(agents, steps)
        with self.folder.writing("the picture of the goals"):
            self.folder.goals.mkdir(exist_ok=True)
            with replacing(self.folder.goals / f"{steps}.png") as file:
                figure.savefig(file, format="png")

    @functools.cached_property
    def _goal_map(self) -> GoalMap:
        config = self.config
        return GoalMap(config.agent, config.eval_env(self.env), config.run.seeds, config.title)

    def finish(
        self,
        agents: AgentState,
        best: AgentState,
        progress: Progress,
        held: HeldCheckpoint | None = None,
    ) -> Run:
        """Writes the summary, and outside a sweep the learning curve, and returns the run."""
        if progress.stopped_by == CALLBACK:
            self._add_last_scores(progress)
        if held:
            held.changes = self.changes
        run = Run(self.config, self.env, agents, best, progress, self.rows, self.folder, held)
        if self.folder and distributed.is_leader():
            with self.folder.writing("the summary"):
                if self.name is None:
                    self.draw_curve(run)
                write_json(self.folder.summary, run.summary)
        return run

    def draw_curve(self, run: Run) -> None:
        """Writes the learning curve into the run's folder."""
        assert self.folder
        with replacing(self.folder.curve) as file:
            run.plot().savefig(file, format="png")

    def _add_last_scores(self, progress: Progress) -> None:
        """Adds the final scores to the last rows, which a callback may have left unscored."""
        last = [row for row in self.rows if row["steps"] == progress.steps]
        for row in last:
            index = self.config.run.seeds.index(row["seed"])
            row.update({name: values[index] for name, values in progress.scores.items()})
        if self.folder and distributed.is_leader():
            _open_files(self.folder, self.rows)


def _open_files(folder: RunFolder, earlier: list[Row]) -> Logger:
    with folder.writing("the logs"):
        write_rows(folder.metrics, earlier)
        tensorboard = open_tensorboard(folder.tensorboard, earlier)

    def log(rows: list[Row]) -> None:
        with folder.writing("the logs"):
            append_rows(folder.metrics, rows)
            tensorboard(rows)

    return log
