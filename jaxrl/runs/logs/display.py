"""Shows a run's progress: a bar on a terminal or in a notebook, and plain lines elsewhere."""

import datetime
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import rich.progress
from rich.console import Console
from rich.table import Column

from jaxrl._platform.streams import expendable
from jaxrl.analysis.html import as_block, as_picture, escaped
from jaxrl.core.text import printable
from jaxrl.runs.logs.rows import Row
from jaxrl.runs.progress import Progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Returns the learning curve so far, or `None` if there is none yet.
DrawCurve = Callable[[], "Figure | None"]
_SECONDS_BETWEEN = 0.25
# So that drawing takes no more than a twentieth of a run.
_PAUSE_PER_SECOND_OF_DRAWING = 20
_PLAIN_LINE_SECONDS = 30
_SHOWN = {"eval": "eval_return", "return": "episode_return"}


class _TerminalBar(rich.progress.Progress):
    def __init__(self, share: float, console: Console) -> None:
        bar = rich.progress.BarColumn(bar_width=None, table_column=Column(ratio=1))
        text = rich.progress.TextColumn("{task.description}", markup=False)
        super().__init__(bar, text, console=console, refresh_per_second=2, expand=True)
        self._task = self.add_task("compiling", total=1)
        self.advance(self._task, share)

    def show(self, share: float, status: str) -> None:
        self.update(self._task, completed=share, description=status)


class NotebookBar:
    """An HTML progress bar, which unlike a widget needs no extension, and stays when saved."""

    def __init__(self, share: float, draw_curve: DrawCurve) -> None:
        self._share = share
        self._status = "compiling"
        self._draw_curve = draw_curve
        self._picture = ""
        self._bar_due = 0.0
        self._curve_due = 0.0

    def start(self) -> None:
        """Adds the output to the cell."""
        from IPython import display

        show: Any = display.display
        self._output = show(self._page(), raw=True, display_id=True)

    def show(self, share: float, status: str) -> None:
        """Records the fraction done and the status, and redraws at a limited rate."""
        self._share, self._status = share, status
        if (now := time.monotonic()) >= self._bar_due:
            self._refresh(with_curve=now >= self._curve_due)

    def stop(self) -> None:
        """Draws the final state, which stays in the cell."""
        self._refresh(with_curve=True)

    def _refresh(self, *, with_curve: bool) -> None:
        began = time.monotonic()
        if with_curve and (curve := self._draw_curve()):
            self._picture = as_picture("learning curve", curve)
            self._curve_due = began + _PAUSE_PER_SECOND_OF_DRAWING * (time.monotonic() - began)
        self._output.update(self._page(), raw=True)
        self._bar_due = time.monotonic() + _SECONDS_BETWEEN

    def _page(self) -> dict[str, str]:
        line = f'<p><progress value="{self._share:.3f}"></progress> {escaped(self._status)}</p>'
        return {"text/html": as_block(line + self._picture), "text/plain": self._status}


class NotebookPicture:
    """A figure in a notebook's cell, which each later one replaces, until the context ends."""

    def __init__(self) -> None:
        self._output: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._output:
            self._output.update({"text/html": ""}, raw=True)

    def show(self, figure: "Figure") -> None:
        """Does nothing outside a notebook."""
        if not Console().is_jupyter:
            return
        from IPython import display

        page = {"text/html": as_block(as_picture("learning curves", figure))}
        if self._output:
            self._output.update(page, raw=True)
        else:
            show: Any = display.display
            self._output = show(page, raw=True, display_id=True)


class ProgressDisplay:
    """A run's progress display. Call it with each step's rows, and `show` after each chunk."""

    def __init__(
        self, done_steps: int, total_steps: int, draw_curve: DrawCurve, *, enabled: bool
    ) -> None:
        self._total = total_steps
        self._last_line = 0.0
        self._has_new_score = False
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
        """Prints a permanent line."""
        self._console.print(printable(line), soft_wrap=True, emoji=False)

    def __call__(self, rows: Sequence[Row]) -> None:
        for label, name in _SHOWN.items():
            if finite := [row[name] for row in rows if math.isfinite(row[name])]:
                self._returns[label] = statistics.fmean(finite)
        self._has_new_score |= "eval_length" in rows[0] and rows[0]["steps"] > 0

    def show(self, progress: Progress) -> None:
        """Reports how far the run is, with the newest returns."""
        steps, seconds = progress.steps, progress.seconds
        if not steps:
            return
        left = datetime.timedelta(
            seconds=min(math.ceil(seconds * (self._total / steps - 1)), 10**12)
        )
        returns = [f"{label} {value:,.1f}" for label, value in sorted(self._returns.items())]
        status = "  ".join([*returns, f"{progress.steps_per_second:,.0f} steps/s", f"{left} left"])
        if self._bar:
            self._bar.show(steps / self._total, f"{steps / self._total:4.0%}  {status}")
        elif self._has_new_score or seconds - self._last_line > _PLAIN_LINE_SECONDS:
            self._last_line, self._has_new_score = seconds, False
            self.say(f"step {steps:,}/{self._total:,}  {status}")
