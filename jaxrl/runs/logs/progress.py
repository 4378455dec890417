"""Shows a run's progress: a bar on a terminal or in a notebook, and plain lines elsewhere."""

import datetime
import math
import statistics
import sys
from collections.abc import Sequence
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from jaxrl.core.streams import expendable
from jaxrl.core.text import printable
from jaxrl.runs.logs.notebook_bar import DrawCurve, NotebookBar
from jaxrl.runs.logs.rows import Row
from jaxrl.runs.standing import Standing

_PLAIN_LINE_SECONDS = 30
_SHOWN = {"eval": "eval_return", "return": "episode_return"}


class _TerminalBar(Progress):
    def __init__(self, share: float, console: Console) -> None:
        bar = BarColumn(bar_width=None, table_column=Column(ratio=1))
        text = TextColumn("{task.description}", markup=False)
        super().__init__(bar, text, console=console, refresh_per_second=2, expand=True)
        self._task = self.add_task("compiling", total=1)
        self.advance(self._task, share)

    def show(self, share: float, status: str) -> None:
        self.update(self._task, completed=share, description=status)


class ProgressDisplay:
    """A context that is called with each point's rows, and `show`s the run after each chunk."""

    def __init__(
        self, done_steps: int, total_steps: int, draw_curve: DrawCurve, *, enabled: bool
    ) -> None:
        self._total, self._last_line, self._has_new_score = total_steps, 0.0, False
        self._returns: dict[str, float] = {}
        self._console = Console(
            file=expendable(sys.stderr),
            stderr=True,
            quiet=not enabled,
            markup=False,
            highlight=False,
        )
        self._bar: NotebookBar | _TerminalBar | None = None
        if enabled and self._console.is_jupyter:
            self._bar = NotebookBar(done_steps / total_steps, draw_curve)
        elif enabled and self._console.is_interactive:
            self._bar = _TerminalBar(done_steps / total_steps, self._console)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def say(self, line: str) -> None:
        """Prints a line that stays."""
        self._console.print(printable(line), soft_wrap=True, emoji=False)

    def __call__(self, rows: Sequence[Row]) -> None:
        for label, name in _SHOWN.items():
            if finite := [row[name] for row in rows if math.isfinite(row[name])]:
                self._returns[label] = statistics.fmean(finite)
        self._has_new_score |= "eval_length" in rows[0]

    def show(self, standing: Standing) -> None:
        """Reports how far the run is, with the newest returns."""
        steps, seconds = standing.steps, standing.seconds
        left = datetime.timedelta(
            seconds=min(math.ceil(seconds * (self._total / steps - 1)), 10**12)
        )
        returns = [f"{label} {value:,.1f}" for label, value in sorted(self._returns.items())]
        status = "  ".join([*returns, f"{standing.steps_per_second:,.0f} steps/s", f"{left} left"])
        if self._bar:
            self._bar.show(steps / self._total, f"{steps / self._total:4.0%}  {status}")
        elif self._has_new_score or seconds - self._last_line > _PLAIN_LINE_SECONDS:
            self._last_line, self._has_new_score = seconds, False
            self.say(f"step {steps:,}/{self._total:,}  {status}")
