"""Keeps chunks short on the clock, so that the host can answer a signal soon."""

_SECONDS = 0.5
# A short chunk's time says little, so trust in it grows in steps.
_GROWTH = 8


class Pace:
    """Chooses the most `iterations` for the next chunk, from the time that the last one took."""

    def __init__(self) -> None:
        self.iterations, self._was_idle = 1, False

    def record(self, iterations: int, seconds: float, *, idle_ahead: int) -> None:
        """Takes in a chunk, and how many iterations without an update will follow it."""
        if iterations:
            fitting = int(iterations * _SECONDS / max(seconds, 1e-6))
            # A chunk that a logged row cut short is no sign that longer ones are too long.
            if seconds < _SECONDS and iterations < self.iterations:
                fitting = max(fitting, self.iterations)
            self.iterations = max(1, min(fitting, max(self.iterations, _GROWTH * iterations)))
        # An iteration that learns can take a thousand times as long as one of the warm-up.
        if idle_ahead:
            self.iterations = min(self.iterations, idle_ahead)
        elif self._was_idle:
            self.iterations = 1
        self._was_idle = idle_ahead > 0
