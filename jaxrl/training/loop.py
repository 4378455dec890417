"""The one training loop: collect, store, learn, observe."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from jaxrl.agents.base import Agent, OffPolicyAgent
from jaxrl.core.protocols import Environment, Memory
from jaxrl.core.types import Key, Metrics, PyTree
from jaxrl.envs.vector import VectorEnv
from jaxrl.memory.replay import Replay
from jaxrl.memory.rollout import Rollout
from jaxrl.ops.random import fused, standard
from jaxrl.training.collection import CollectorState, collect, init_collector


class RunState(struct.PyTreeNode):
    """All that one seed needs to go on.

    Attributes:
        agent: The agent's state, as its `act` and `update` take it.
        memory: The replay or the last rollout. Its layout is private.
        collector: The environments, and the count of their `steps`.
        key: Constant. Each iteration folds the step count into it.
    """

    agent: PyTree
    memory: PyTree
    collector: CollectorState
    key: Key


class Loop:
    """Joins an environment, a memory and a cadence around an agent.

    The constructor reads the agent's static settings only. `init` and `chunk` take the agent again,
    as a pytree, so that one compilation serves all values of its traced settings.
    """

    def __init__(self, agent: Agent[Any], env: Environment, num_envs: int) -> None:
        agent.check_sizes(num_envs)
        self.envs = VectorEnv(env, num_envs)
        self.steps_per_iteration = num_envs * agent.update_every
        self.memory: Memory
        if isinstance(agent, OffPolicyAgent):
            self.memory = Replay(agent.replay_size, agent.batch_size, agent.n_step)
            self.warmup_steps, self.updates = agent.warmup_steps, agent.updates_per_step
        else:
            self.memory, self.warmup_steps, self.updates = Rollout(), 0, 1
        # Both are also asked for their output shapes; `jit` keeps that from tracing them twice.
        self._collect = jax.jit(collect, static_argnums=2)
        self._update = jax.jit(self._sample_and_update)

    def init(self, agent: Agent[Any], key: Key) -> RunState:
        """The state before the first step."""
        agent_key, env_key, run_key = jax.random.split(fused(key), 3)
        run_key = standard(run_key)
        agent_state = agent.init(agent_key, self.envs.env.spec)
        collector = init_collector(agent, self.envs, env_key)
        _, example, _ = self._collect.eval_shape(agent, agent_state, self.envs, collector, env_key)
        return RunState(agent_state, self.memory.init(example), collector, run_key)

    def chunk(
        self, agent: Agent[Any], state: RunState, iterations: ArrayLike
    ) -> tuple[RunState, Metrics]:
        """Runs so many iterations. How a run is cut into chunks does not change its result.

        Returns:
            The next state, and the chunk's metrics: counts of `episodes`, `updates` and
            `dropped_transitions`, and means of the rest, which are NaN where the count is 0.
        """
        key = fused(state.key)
        collected = self._collect.eval_shape(agent, state.agent, self.envs, state.collector, key)
        step = state.collector.steps.as_float()
        learned = self._update.eval_shape(agent, state.agent, state.memory, key, step)
        zeros = jax.tree.map(jnp.zeros_like, (collected[2], learned[1]))

        def iterate(_: jax.Array, carried: Any) -> Any:
            state, (episode_sums, update_sums) = carried
            collect_key, learn_key = jax.random.split(state.collector.steps.fold_into(key))
            step = state.collector.steps.as_float()
            collector, transitions, sums = self._collect(
                agent, state.agent, self.envs, state.collector, collect_key
            )
            memory = self.memory.add(state.memory, transitions)

            def learn(index: jax.Array, carried: Any) -> Any:
                agent_state, update_sums = carried
                update_key = jax.random.fold_in(learn_key, index)
                agent_state, metrics = self._update(agent, agent_state, memory, update_key, step)
                return agent_state, jax.tree.map(jnp.add, update_sums, metrics)

            is_warm = collector.steps.as_float() > float(self.warmup_steps)
            agent_state, update_sums = jax.lax.fori_loop(
                0, jnp.where(is_warm, self.updates, 0), learn, (state.agent, update_sums)
            )
            state = RunState(agent.observe(agent_state, transitions), memory, collector, state.key)
            return state, (jax.tree.map(jnp.add, episode_sums, sums), update_sums)

        state, (episode_sums, update_sums) = jax.lax.fori_loop(
            0, iterations, iterate, (state, zeros)
        )
        return state, _means(episode_sums, "episodes") | _means(update_sums, "updates")

    def _sample_and_update(
        self, agent: Agent[Any], agent_state: PyTree, memory: PyTree, key: Key, step: jax.Array
    ) -> tuple[PyTree, Metrics]:
        sample_key, update_key = jax.random.split(key)
        batch = self.memory.sample(memory, sample_key, agent.gamma)
        agent_state, metrics = agent.update(agent_state, batch, update_key, step=step)
        return agent_state, {**metrics, "updates": jnp.ones((), jnp.int32)}


def _means(sums: Metrics, count_name: str) -> Metrics:
    """Divides the float sums by a count, and leaves the integer counts as they are."""
    count = sums[count_name].astype(jnp.float32)
    return {
        name: total / count if jnp.issubdtype(total.dtype, jnp.floating) else total
        for name, total in sums.items()
    }
