"""Evaluation on chosen goals."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents.base import Agent
from jaxrl.agents.state import AgentState
from jaxrl.core.errors import InputError
from jaxrl.core.goals import read_goals
from jaxrl.core.spec import check_compatible
from jaxrl.core.types import SUCCESS, Key
from jaxrl.core.values import SIZE, read_value
from jaxrl.envs.goal_rules import check_takes_goals
from jaxrl.envs.registry import AnyEnv, EnvLike, make_env
from jaxrl.training.evaluation import evaluation_key, play
from jaxrl.training.footprint import check_episodes_fit
from jaxrl.training.seeds import over_seeds


def success_rates(
    agent: Agent[Any],
    state: AgentState,
    env: EnvLike,
    key: Key,
    goals: Any,
    episodes: int = 1,
    *,
    explore: bool = False,
) -> jax.Array:
    """Plays `episodes` episodes for each of `[goal, size]` goals, and returns `[goal]` rates.

    It needs a pure-JAX environment with `set_goal`, and is otherwise like `evaluate`. Where starts
    do not vary, noise-free actions give rates of 0 and 1 only.
    """
    built, episodes = make_env(env), read_value("episodes", episodes, int, SIZE)
    check_takes_goals(built, "success_rates")
    check_compatible(state.spec, built.spec, "the agent's networks")
    if not isinstance(goals, jax.core.Tracer):
        goals = read_goals(goals, built.spec, "success_rates")
    check_episodes_fit(agent, state, built, len(goals) * episodes)
    each = jnp.repeat(goals, episodes, axis=0)
    success = play(agent, state, built, key, len(each), explore, goals=each).success
    if success is None:
        raise InputError(f"success_rates needs an environment that reports {SUCCESS} in its info")
    return jnp.reshape(success, (-1, episodes)).mean(axis=1)


def rate_seeds(
    agent: Agent[Any], env: AnyEnv, goals: Any, episodes: int, *, explore: bool
) -> Callable[[AgentState, Sequence[int], int], np.ndarray]:
    """`success_rates`, compiled once, from stacked states, their seeds and an `eval_seed`."""

    @jax.jit
    def rate(states: AgentState, seeds: jax.Array, eval_seed: int) -> Any:
        def one(state: AgentState, seed: jax.Array) -> jax.Array:
            key = evaluation_key(seed, eval_seed)
            return success_rates(agent, state, env, key, goals, episodes, explore=explore)

        return over_seeds(one, states, seeds)

    return lambda states, seeds, eval_seed: np.array(
        rate(states, np.array(seeds, np.uint32), np.uint32(eval_seed))
    )
