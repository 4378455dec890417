"""Cuts a run into chunks."""

import warnings
from typing import Any, TypeVar

from jaxrl.agents.base import Agent
from jaxrl.training.loop import Loop

AnyAgent = TypeVar("AnyAgent", bound=Agent[Any])


def count_iterations(loop: Loop, steps: int) -> int:
    """The fewest whole iterations that make `steps`."""
    return -(-steps // loop.steps_per_iteration)


def marks(loop: Loop, steps: int, every: int) -> list[int]:
    """The iterations that first reach each multiple of `every` steps, and the run's last one."""
    last = count_iterations(loop, steps)
    if every <= loop.steps_per_iteration:
        return list(range(1, last + 1))
    return sorted({count_iterations(loop, mark) for mark in range(every, steps, every)} | {last})


def default_log_every(loop: Loop, steps: int) -> int:
    """A hundredth of the run, but no less than it takes each environment to end an episode.

    Very long episodes still leave twenty points, so that progress shows.
    """
    episode_steps = loop.envs.num_envs * loop.envs.env.spec.max_episode_steps
    return max(steps // 100, min(episode_steps, steps // 20), 1)


def with_schedule(agent: AnyAgent, steps: int) -> AnyAgent:
    """Lets the agent's schedules run over the whole run, unless it says otherwise."""
    return agent.replace(schedule_steps=steps) if agent.schedule_steps is None else agent


def warn_if_all_warmup(loop: Loop, steps: int) -> None:
    """A run without updates looks like one that failed to learn."""
    if count_iterations(loop, steps) * loop.steps_per_iteration <= loop.warmup_steps:
        warnings.warn(
            f"nothing will be learned: {steps} steps end within warmup_steps={loop.warmup_steps}",
            stacklevel=3,
        )
