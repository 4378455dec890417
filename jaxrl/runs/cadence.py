"""The steps at which a run logs a row, evaluates and saves."""

from jaxrl.core.values import or_default
from jaxrl.envs.host.base import HostEnv
from jaxrl.runs.config.settings import RunSettings
from jaxrl.training import plan
from jaxrl.training.loop import Loop

# A run that may stop early often has far more `steps` than it will take. Its default intervals are
# chosen for a run of this length, which doubles each time the run reaches it.
_FIRST_HORIZON = 100_000


class Cadence:
    """A run's schedule, given the step of the last row or checkpoint. Its end is always due."""

    def __init__(self, loop: Loop, settings: RunSettings) -> None:
        self._loop = loop
        self._settings = settings
        self.evaluates_at_end_only = False

    def eval_every(self, logged: int) -> int:
        """The steps between evaluations, or 0 if there are none before the end."""
        if self.evaluates_at_end_only:
            return 0
        episodes = self._settings.eval_episodes
        usual = plan.default_eval_every(self._loop, self._horizon(logged), episodes)
        return or_default(self._settings.eval_every, usual)

    def next_evaluation(self, logged: int) -> int:
        """The step of the next evaluation."""
        return self._next_mark(logged, self.eval_every(logged))

    @property
    def evaluates_at_start(self) -> bool:
        """Whether there is an evaluation at step 0.

        A Python environment needs extra copies to evaluate, so it is evaluated at step 0 only if
        another evaluation comes before the end.
        """
        if isinstance(self._loop.env, HostEnv):
            return self.next_evaluation(logged=0) < self._settings.steps
        return self.eval_every(logged=0) > 0

    def next_row(self, logged: int) -> int:
        """The step of the next logged row. Every evaluation logs a row."""
        usual = plan.default_log_every(self._loop, self._horizon(logged))
        regular = self._next_mark(logged, self._settings.log_every or usual)
        return min(regular, self.next_evaluation(logged))

    def next_checkpoint(self, saved: int) -> int:
        """The step of the next checkpoint by `checkpoint_every`, or else the run's last step."""
        return self._next_mark(saved, self._settings.checkpoint_every or 0)

    def _next_mark(self, after: int, every: int) -> int:
        return plan.next_mark(self._loop, after, every, self._settings.steps)

    def _horizon(self, logged: int) -> int:
        """The run length that the default intervals are chosen for."""
        settings = self._settings
        if settings.stop_at_return is None and settings.max_seconds is None:
            return settings.steps
        doublings = (logged // _FIRST_HORIZON).bit_length()
        return min(_FIRST_HORIZON * 2**doublings, settings.steps)
