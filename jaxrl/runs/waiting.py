"""Rows that wait for their scores, so that several evaluations are played side by side.

On an accelerator, an evaluation is a thousand small steps in a row, and twenty take hardly longer.
"""

import time
from typing import NamedTuple

from jaxrl.agents.state import AgentState
from jaxrl.runs.logs.rows import Row

# So that the logs of a slow run still move.
_LONGEST_WAIT = 30.0


class Point(NamedTuple):
    """The rows of some step by member, with the agents if they are still to be evaluated."""

    steps: int
    rows: dict[int, Row]
    agents: AgentState | None


class Waiting:
    """The points that have not been logged yet. Those behind an evaluation keep their order."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._since = 0.0

    def add(self, point: Point) -> None:
        """Puts it last."""
        if not self.points:
            self._since = time.monotonic()
        self.points.append(point)

    @property
    def unscored(self) -> list[Point]:
        """The points with an evaluation to play."""
        return [point for point in self.points if point.agents is not None]

    def is_ready(self, batch: int) -> bool:
        """Says whether there is nothing to wait for, or no reason to wait any longer."""
        is_overdue = time.monotonic() - self._since > _LONGEST_WAIT
        return len(self.unscored) in (0, batch) or is_overdue
