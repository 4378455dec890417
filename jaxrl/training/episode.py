"""One episode, step by step: for its arrays, or for a video."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl._platform.compilation import compiled
from jaxrl.agents.base import Agent
from jaxrl.agents.state import AgentState
from jaxrl.core.observations import MISFIT
from jaxrl.core.protocols import Environment
from jaxrl.core.types import Key, PyTree
from jaxrl.envs.families import AnyEnv
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.vector import VectorEnv
from jaxrl.ops.trees import take
from jaxrl.training.evaluate import Play, play_step, start_play
from jaxrl.training.host.evaluate import steps_on_host
from jaxrl.training.scores import refuse_misfits


class Episode(NamedTuple):
    """An episode as NumPy arrays, each of which starts with the axis `[time]`.

    Attributes:
        obs: The observations that were acted on.
        action: The actions, in the environment's own units.
        reward: The environment's rewards; `[time, agent]` for several agents.
        next_obs: The observations that followed.
        terminated: True at the last step, if the episode has terminated.
        truncated: True at the last step, if it has run out of time.
        info: The environment's scalar `info` by name, with NaN where a step gave none.
    """

    obs: PyTree
    action: PyTree
    reward: np.ndarray
    next_obs: PyTree
    terminated: np.ndarray
    truncated: np.ndarray
    info: dict[str, np.ndarray]


def play_episode(
    agent: Agent[Any], state: AgentState, env: AnyEnv, key: Key, *, explore: bool
) -> Episode:
    """The first episode of an evaluation with this key."""
    if isinstance(env, HostEnv):
        steps = [Episode(*step) for step in steps_on_host(agent, state, env, key, explore=explore)]
    else:
        steps = [step for _, step in _steps(agent, state, env, key, explore) if step]
        if MISFIT in steps[-1].info:
            refuse_misfits(env, np.array([step.info.pop(MISFIT) for step in steps]))
    names = sorted({name for step in steps for name in step.info})
    absent = dict.fromkeys(names, np.array(np.nan, np.float32))
    filled = (step._replace(info=absent | step.info) for step in steps)
    episode: Episode = jax.tree.map(lambda *rows: np.stack(rows), *filled)
    return episode


def record_episode(
    agent: Agent[Any], state: AgentState, env: Environment, key: Key, *, explore: bool, limit: int
) -> tuple[list[PyTree], float]:
    """The environment's states in one episode, for at most `limit` steps, and the return."""
    states = []
    for now, _ in _steps(agent, state, env, key, explore):
        states.append(take(jax.device_get(now.episodes.state), 0))
        if len(states) > limit:
            break
    return states, np.mean(np.asarray(now.episodes.total_reward)).item()


def _steps(
    agent: Agent[Any], state: AgentState, env: Environment, key: Key, explore: bool
) -> Iterator[tuple[Play, Episode | None]]:
    """The start, and then the state after each step with that step's entry of an `Episode`."""
    envs = VectorEnv(env, 1)

    def step(agent: Agent[Any], state: AgentState, now: Play) -> tuple[Play, Episode]:
        after, action, outcome = play_step(agent, state, now, envs, explore)
        moves: Any = now.episodes.obs, env.spec.to_env_action(action), outcome.reward, outcome.obs
        ends: Any = outcome.terminated, outcome.truncated, dict(outcome.info)
        return after, take(Episode(*moves, *ends), 0)

    start = functools.partial(start_play, envs=envs)
    now = compiled(start, agent, key)(agent, key)
    advance = compiled(step, agent, state, now)
    yield now, None
    while now.playing.item():
        now, entry = advance(agent, state, now)
        yield now, jax.device_get(entry)
