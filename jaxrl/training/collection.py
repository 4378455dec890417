"""Gathers transitions from a compiled environment."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.agents.base import Agent, AgentState
from jaxrl.core.counters import Clock
from jaxrl.core.types import SUCCESS, Key, PyTree, Transition
from jaxrl.envs.vector import Episodes, VectorEnv
from jaxrl.ops.trees import finite_rows, select, zero_unless
from jaxrl.training.tally import Count, Least, Mean, Most, Tally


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
) -> tuple[CollectorState, Transition, Tally]:
    """Steps every environment `agent.update_every` times.

    Returns:
        The next state, `[time, env]` transitions, and a tally of them and of the episodes that
        ended in them.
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
        return state, (transition, episodes.total_reward, episodes.length, outcome.info)

    keys = jax.random.split(key, (agent.update_every, 3))
    state, (transitions, returns, lengths, info) = jax.lax.scan(step, state, keys)
    transitions = zero_unless(transitions.valid, transitions)
    finished = transitions.terminated | transitions.truncated
    tally: Tally = {
        "episodes": Count.of(finished),
        "episode_return": Mean.of(returns, finished),
        "episode_return_min": Least.of(returns, finished),
        "episode_return_max": Most.of(returns, finished),
        "episode_length": Mean.of(lengths, finished),
        "dropped_transitions": Count.of(~transitions.valid),
    }
    if SUCCESS in info:
        tally["success_rate"] = Mean.of(info.pop(SUCCESS), finished)
    for name, values in info.items():
        tally[f"info/{name}"] = Mean.of(values, transitions.valid)
        tally[f"final_info/{name}"] = Mean.of(values, finished)
    return state, transitions, tally
