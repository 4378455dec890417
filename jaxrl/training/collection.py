"""Gathers transitions from a compiled environment."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.agents.base import Agent, AgentState
from jaxrl.core.counters import Clock
from jaxrl.core.types import Key, Metrics, PyTree, Transition
from jaxrl.envs.vector import Episodes, VectorEnv
from jaxrl.ops.trees import finite_rows, select, zero_unless


class CollectorState(struct.PyTreeNode):
    """The step count, and all that belongs to the single environments, along `[env]`."""

    steps: Clock
    params: PyTree
    episodes: Episodes
    carry: PyTree
    running_return: jax.Array


def init_collector(agent: Agent[Any], envs: VectorEnv, key: Key) -> CollectorState:
    """Starts the first episodes."""
    params = envs.default_params()
    return CollectorState(
        steps=Clock.at(0),
        params=params,
        episodes=envs.reset(key, params),
        carry=agent.init_carry(envs.num_envs, envs.env.spec),
        running_return=jnp.zeros(envs.num_envs, jnp.float32),
    )


def collect(
    agent: Agent[Any], agent_state: AgentState, envs: VectorEnv, state: CollectorState, key: Key
) -> tuple[CollectorState, Transition, Metrics]:
    """Steps every environment `agent.update_every` times.

    Returns:
        The next state, `[time, env]` transitions, and sums over them: the `episodes` that ended,
        their `episode_return` and `episode_length`, and the `dropped_transitions`.
    """
    fresh_carry = agent.init_carry(envs.num_envs, envs.env.spec)

    def step(state: CollectorState, keys: Key) -> tuple[CollectorState, Any]:
        act_key, step_key, reset_key = keys
        obs = state.episodes.obs
        action, extras, carry = agent.act(
            agent_state, obs, state.carry, act_key, step=state.steps.as_float(), explore=True
        )
        episodes, outcome = envs.step(state.episodes, action, step_key, state.params)
        running_return = agent.gamma * state.running_return + outcome.reward
        valid = finite_rows((obs, action, outcome.reward, outcome.obs))
        transition = Transition(
            obs=obs,
            action=action,
            reward=jnp.asarray(outcome.reward),
            next_obs=outcome.obs,
            terminated=jnp.asarray(outcome.terminated),
            truncated=jnp.asarray(outcome.truncated),
            valid=valid,
            extras=extras,
            running_return=running_return,
        )
        ended = transition.terminated | transition.truncated | ~valid
        state = state.replace(
            steps=state.steps.add(envs.num_envs),
            episodes=envs.reset_where(ended, episodes, reset_key, state.params),
            carry=select(ended, fresh_carry, carry),
            running_return=jnp.where(ended, 0.0, running_return),
        )
        return state, (transition, episodes.total_reward, episodes.length)

    keys = jax.random.split(key, (agent.update_every, 3))
    state, (transitions, returns, lengths) = jax.lax.scan(step, state, keys)
    transitions = zero_unless(transitions.valid, transitions)
    finished = transitions.terminated | transitions.truncated
    sums = {
        "episodes": finished.sum(dtype=jnp.int32),
        "episode_return": jnp.where(finished, returns, 0.0).sum(),
        "episode_length": jnp.where(finished, lengths, 0).sum(dtype=jnp.float32),
        "dropped_transitions": (~transitions.valid).sum(dtype=jnp.int32),
    }
    return state, transitions, sums
