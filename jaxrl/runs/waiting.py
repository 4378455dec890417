"""Queues rows until they have their scores, so that several evaluations run in one batched call.

On an accelerator, an evaluation is a thousand small sequential steps; twenty take hardly longer.
"""

import time
from typing import NamedTuple

from jaxrl.agents.state import AgentState
from jaxrl.runs.logs.rows import Row

# Keeps the logs of a slow run up to date.
_LONGEST_WAIT = 30.0


class Point(NamedTuple):
    """One step's rows by member, with the agent states if they are still to be evaluated."""

    steps: int
    rows: dict[int, Row]
    agents: AgentState | None


class Waiting:
    """The queue of points that are not logged yet. Points behind an evaluation wait in order."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._since = 0.0

    def add(self, point: Point) -> None:
        """Appends a point to the queue."""
        if not self.points:
            self._since = time.monotonic()
        self.points.append(point)

    @property
    def unscored(self) -> list[Point]:
        """The points whose evaluation is pending."""
        return [point for point in self.points if point.agents is not None]

    def is_ready(self, batch: int) -> bool:
        """Whether no evaluation is pending, the batch is full, or the wait has timed out."""
        is_overdue = time.monotonic() - self._since > _LONGEST_WAIT
        return len(self.unscored) in (0, batch) or is_overdue
