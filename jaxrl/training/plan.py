"""Cuts a run into chunks."""

import warnings
from typing import Any

from jaxrl.agents.base import Agent, AnyAgent
from jaxrl.core.settings import Schedule
from jaxrl.envs.traits import traits
from jaxrl.ops.schedules import check_rates
from jaxrl.training.loop import Loop

_TRAINING_WORK_PER_EVALUATION = 50
# Roughly so on a CPU, for Brax's tasks and an off-policy agent.
_STEPS_AS_COSTLY_AS_AN_UPDATE = 40
# Most episodes end long before a limit beyond this.
_LONG_EPISODE = 1000
_CHUNK_SECONDS = 0.5
# A short chunk's time says little, so trust in it grows in steps.
_GROWTH = 8


def count_iterations(loop: Loop, steps: int) -> int:
    """The fewest whole iterations that make `steps`."""
    return -(-steps // loop.steps_per_iteration)


def round_up(loop: Loop, steps: int) -> int:
    """The steps of the fewest whole iterations that make `steps`."""
    return count_iterations(loop, steps) * loop.steps_per_iteration


def next_mark(loop: Loop, after: int, every: int, steps: int) -> int:
    """The step at which a run of `steps` next reaches a multiple of `every`, or else ends."""
    return round_up(loop, min((after // every + 1) * every, steps) if every else steps)


def marks(loop: Loop, steps: int, every: int) -> list[int]:
    """All steps at which a run reaches a multiple of `every`, and its last."""
    found = [next_mark(loop, 0, every, steps)]
    while found[-1] < steps:
        found.append(next_mark(loop, found[-1], every, steps))
    return found


def default_log_every(loop: Loop, steps: int) -> int:
    """A hundredth of the run, but no less than it takes each environment to end an episode.

    Very long episodes still leave twenty points, so that progress shows.
    """
    episode_steps = loop.num_envs * _episode_steps(loop)
    return max(steps // 100, min(episode_steps, steps // 20), 1)


def default_eval_every(loop: Loop, steps: int, episodes: int) -> int:
    """A tenth of the run; for a costly environment, rarer if that is much of the work.

    The work is counted and not timed, so that a seed's logs and best policy always repeat. The
    user's own object is evaluated at the end only, since it is busy until then.
    """
    tenth = max(steps // 10, 1)
    if traits(loop.env).is_borrowed:
        return 0
    if not traits(loop.env).has_costly_steps:
        return tenth
    updates_per_step = loop.has_replay * loop.updates_per_iteration / loop.steps_per_iteration
    work_per_step = 1 + _STEPS_AS_COSTLY_AS_AN_UPDATE * updates_per_step
    evaluation_work = episodes * min(_episode_steps(loop), _LONG_EPISODE)
    return max(tenth, int(_TRAINING_WORK_PER_EVALUATION * evaluation_work / work_per_step))


def _episode_steps(loop: Loop) -> int:
    return loop.env.spec.max_episode_steps or _LONG_EPISODE


def with_schedule(agent: AnyAgent, steps: int) -> AnyAgent:
    """Lets the agent's schedules run over the whole run, unless it says otherwise."""
    for name, value in agent.as_dict().items():
        if isinstance(value, Schedule):
            check_rates(name, value, steps)
    return agent.replace(schedule_steps=steps) if agent.schedule_steps is None else agent


def stops_learning(agent: Agent[Any], steps: int) -> str | None:
    """The schedule that ends all learning before so many steps, if any. A swept length does not."""
    length = agent.schedule_steps
    if not (isinstance(length, float) and length < steps):
        return None
    return next((name for name in agent.halting_schedules if getattr(agent, name)), None)


def annealed_by(schedule: str) -> str:
    """Such as "the learning rate"."""
    return "the " + schedule.removesuffix("_decay").replace("_", " ")


def warn_if_idle(agent: Agent[Any], loop: Loop, steps: int) -> None:
    """A run without updates, or with a learning rate of 0, looks like one that failed to learn."""
    if schedule := stops_learning(agent, steps):
        warnings.warn(
            f"{annealed_by(schedule)} reaches 0 at schedule_steps={agent.schedule_steps:.0f}, "
            f"before the run's {steps} steps end",
            stacklevel=3,
        )
    if round_up(loop, steps) <= loop.warmup_steps:
        warnings.warn(
            f"nothing will be learned: {steps} steps end within warmup_steps={loop.warmup_steps}",
            stacklevel=3,
        )


class Pace:
    """Chooses the most `iterations` for the next chunk, so that signals are answered soon."""

    def __init__(self) -> None:
        self.iterations = 1
        self._was_idle = False

    def record(self, iterations: int, seconds: float, *, idle_ahead: int) -> None:
        """Takes in a chunk, and how many iterations without an update will follow it."""
        if iterations:
            fitting = int(iterations * _CHUNK_SECONDS / max(seconds, 1e-6))
            # A chunk that a logged row cut short is no sign that longer ones are too long.
            if seconds < _CHUNK_SECONDS and iterations < self.iterations:
                fitting = max(fitting, self.iterations)
            self.iterations = max(1, min(fitting, max(self.iterations, _GROWTH * iterations)))
        # An iteration that learns can take a thousand times as long as one of the warm-up.
        if idle_ahead:
            self.iterations = min(self.iterations, idle_ahead)
        elif self._was_idle:
            self.iterations = 1
        self._was_idle = idle_ahead > 0
