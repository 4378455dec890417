"""Noise-free evaluation on whole episodes."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.agents.base import Agent, AgentState
from jaxrl.core.protocols import Environment
from jaxrl.core.types import Key
from jaxrl.core.values import SIZE, read_value
from jaxrl.envs.registry import make_env
from jaxrl.envs.vector import VectorEnv, any_in_any_seed
from jaxrl.training.seeds import over_seeds

# Far from the indices that `split` uses, so that training never sees these starts.
_EVALUATION_STREAM = 2**31 - 1


def evaluate(
    agent: Agent[Any], state: AgentState, env: Environment | str, key: Key, episodes: int = 32
) -> jax.Array:
    """Plays `episodes` whole episodes side by side, and returns their `[episode]` returns.

    It is pure, so it works under `jit` and `vmap`, and it changes no statistic.
    """
    envs = VectorEnv(make_env(env), read_value("episodes", episodes, int, SIZE))
    params = envs.default_params()
    reset_key, play_key = jax.random.split(key)

    def play(carried: Any) -> Any:
        playing, returns, under_way, carry, time = carried
        act_key, step_key = jax.random.split(jax.random.fold_in(play_key, time))
        action, _, carry = agent.act(state, under_way.obs, carry, act_key, explore=False)
        under_way, outcome = envs.step(under_way, action, step_key, params)
        returns = jnp.where(playing, under_way.total_reward, returns)
        playing &= ~jnp.logical_or(outcome.terminated, outcome.truncated)
        return playing, returns, under_way, carry, time + 1

    start = (
        jnp.ones(envs.num_envs, bool),
        jnp.zeros(envs.num_envs, jnp.float32),
        envs.reset(reset_key, params),
        agent.init_carry(envs.num_envs, state.spec),
        0,
    )
    returns: jax.Array = jax.lax.while_loop(lambda now: any_in_any_seed(now[0]), play, start)[1]
    return returns


def evaluate_seeds(
    agent: Agent[Any], states: AgentState, seeds: jax.Array, *, env: Environment, episodes: int
) -> jax.Array:
    """`[seed, episode]` returns of stacked states. A seed meets the same starts every time."""

    def evaluate_one(state: AgentState, seed: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(seed), _EVALUATION_STREAM)
        return evaluate(agent, state, env, key, episodes)

    returns: jax.Array = over_seeds(evaluate_one, states, seeds)
    return returns
