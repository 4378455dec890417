"""Gathers transitions from a compiled environment."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.agents.add_ons.goal_sources import GoalSource
from jaxrl.agents.base import Agent
from jaxrl.agents.state import AgentState
from jaxrl.core.counters import Clock
from jaxrl.core.errors import InputError
from jaxrl.core.observations import MISFIT
from jaxrl.core.protocols import Environment
from jaxrl.core.types import SUCCESS, Key, PyTree, TimeStep, Transition
from jaxrl.envs.vector import CompiledVector, Episodes, is_sound
from jaxrl.ops import replicas
from jaxrl.ops.trees import select, zero_unless
from jaxrl.training.collected import Collected, info_metrics, step_keys, tally_episodes
from jaxrl.training.tally import Mean, Most

# Beyond the places of all environments, whose keys derive from the same one.
_GOAL_STREAM = 2**31 - 1


class CollectorState(struct.PyTreeNode):
    """The step count, and all that belongs to the single environments, along `[env]`."""

    steps: Clock
    params: PyTree
    episodes: Episodes
    carry: PyTree
    running_return: jax.Array


class Collector:
    """Steps `num_envs` copies of a compiled environment, or a replica's share of them."""

    def __init__(self, env: Environment, num_envs: int) -> None:
        self._env, self._num_envs = env, num_envs
        # It is also asked for its output shapes; `jit` keeps that from tracing it twice.
        self.collect = jax.jit(self._collect)

    @property
    def _envs(self) -> CompiledVector:
        return CompiledVector(self._env, replicas.share("num_envs", self._num_envs))

    def init(
        self, agent: Agent[Any], agent_state: AgentState, key: Key, env_params: PyTree = None
    ) -> CollectorState:
        """Starts the first episodes, by default with the environment's own parameters."""
        envs = self._envs
        params = envs.repeated(env_params)
        return CollectorState(
            steps=Clock.at(0),
            params=params,
            episodes=envs.reset(key, params, self._goals(agent, agent_state, replicas.own(key))),
            carry=agent.init_carry(envs.num_envs, envs.env.spec),
            running_return=jnp.zeros((envs.num_envs, *envs.env.spec.reward_shape), jnp.float32),
        )

    def shapes(
        self, agent: Agent[Any], agent_state: AgentState, state: CollectorState, key: Key
    ) -> Collected:
        """The shapes of what an iteration collects."""
        shapes: Collected = self.collect.eval_shape(agent, agent_state, state, key)
        return shapes

    def _collect(
        self, agent: Agent[Any], agent_state: AgentState, state: CollectorState, key: Key
    ) -> Collected:
        """Steps every environment `agent.update_every` times."""
        envs = self._envs
        fresh_carry = agent.init_carry(envs.num_envs, envs.env.spec)

        def step(state: CollectorState, keys: Key) -> tuple[CollectorState, Any]:
            act_key, step_key, reset_key = keys
            obs = state.episodes.obs
            action, extras, carry = agent.act(
                agent_state, obs, state.carry, act_key, step=state.steps.as_float(), explore=True
            )
            episodes, outcome = envs.step(state.episodes, action, step_key, state.params)
            running_return = agent.gamma * state.running_return + outcome.reward
            valid = is_sound(obs, action, outcome)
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
                success=_success(outcome) if isinstance(agent, GoalSource) else None,
            )
            ended = transition.terminated | transition.truncated | ~valid
            goals = self._goals(agent, agent_state, reset_key)
            state = state.replace(
                steps=state.steps.add(self._num_envs),
                episodes=envs.reset_where(ended, episodes, reset_key, state.params, goals),
                carry=select(ended, fresh_carry, carry),
                running_return=zero_unless(~ended, running_return),
            )
            return state, (transition, episodes.total_reward, episodes.length, outcome.info)

        keys = jax.vmap(step_keys, (None, 0))(key, jnp.arange(agent.update_every))
        state, (transitions, returns, lengths, info) = jax.lax.scan(step, state, keys)
        transitions = zero_unless(transitions.valid, transitions)
        finished = transitions.terminated | transitions.truncated
        tally = tally_episodes(envs.env.spec, finished, returns, lengths, ~transitions.valid)
        if (misfits := info.pop(MISFIT, None)) is not None:
            tally[MISFIT] = Most.of(misfits, ~jnp.isneginf(misfits))
        for name, (values, counts) in info_metrics(info, transitions.valid, finished).items():
            tally[name] = Mean.of(values, counts)
        return state, transitions, tally

    def _goals(self, agent: Agent[Any], agent_state: AgentState, key: Key) -> jax.Array | None:
        """One for each copy, where the environment's own are not wanted."""
        if not isinstance(agent, GoalSource):
            return None
        key = jax.random.fold_in(key, _GOAL_STREAM)
        return agent.draw_goals(agent_state, key, self._envs.num_envs)


def _success(outcome: TimeStep) -> jax.Array:
    if SUCCESS not in outcome.info:
        raise InputError(f"to be given goals, an environment must report {SUCCESS} in its info")
    return jnp.greater(outcome.info[SUCCESS], 0)
