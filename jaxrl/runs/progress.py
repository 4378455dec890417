"""Shows a run's progress on standard error: a bar on a terminal, plain lines elsewhere."""

import datetime
import math
from typing import Self

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

_PLAIN_LINE_SECONDS = 30


class ProgressDisplay:
    """A context in which `show` is called after each chunk."""

    def __init__(self, total_steps: int, *, enabled: bool) -> None:
        self._total, self._last_line = total_steps, 0.0
        self._returns: dict[str, float] = {}
        self._console = Console(stderr=True, quiet=not enabled, markup=False, highlight=False)
        self._is_live = enabled and (self._console.is_interactive or self._console.is_jupyter)
        self._bar = Progress(
            BarColumn(bar_width=None, table_column=Column(ratio=1)),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            refresh_per_second=2,
            expand=True,
        )
        self._task = self._bar.add_task("compiling", total=total_steps)

    def __enter__(self) -> Self:
        if self._is_live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            self._bar.stop()

    def say(self, line: str) -> None:
        """Prints a line that stays."""
        self._console.print(line, soft_wrap=True, emoji=False)

    def show(
        self, steps: int, seconds: float, speed: float, metrics: dict[str, np.ndarray]
    ) -> None:
        """Reports the steps and seconds so far, steps/s, and a chunk's `[seed]` metrics."""
        for label, name in (("return", "episode_return"), ("eval", "eval_return")):
            finite = metrics[name][np.isfinite(metrics[name])]
            if finite.size:
                self._returns[label] = float(finite.mean())
        left = datetime.timedelta(seconds=math.ceil(seconds * (self._total - steps) / steps))
        returns = [f"{label} {value:,.1f}" for label, value in sorted(self._returns.items())]
        status = "  ".join([*returns, f"{speed:,.0f} steps/s", f"{left} left"])
        if self._is_live:
            self._bar.update(
                self._task, completed=steps, description=f"{steps / self._total:4.0%}  {status}"
            )
        elif (
            np.isfinite(metrics["eval_return"]).any()
            or seconds - self._last_line > _PLAIN_LINE_SECONDS
        ):
            self._last_line = seconds
            self.say(f"step {steps:,}/{self._total:,}  {status}")
