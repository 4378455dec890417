"""The device's side of collecting from Python environments: pure functions, of one seed each.

A step sends its observations up and gets its actions back. All else that the agent needs of it
stays on the device, in a `PartialRollout`, or follows once per iteration.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl._platform.keys import key_for
from jaxrl.agents.base import Agent
from jaxrl.agents.state import AgentState
from jaxrl.core.counters import Clock, Shared
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, PyTree, Transition
from jaxrl.envs.host.episodes import StepScalars
from jaxrl.ops import replicas
from jaxrl.ops.statistics import running_returns
from jaxrl.ops.trees import finite_rows, select, zero_unless
from jaxrl.training.collect import Collected, CollectorState, episode_sums, step_keys


class PartialRollout(struct.PyTreeNode):
    """An iteration so far: its next row, the carry, and `[time, env]` obs, actions and extras."""

    row: Shared
    carry: PyTree
    written: tuple[PyTree, PyTree, PyTree]


class HostCollector:
    """Acts for `num_envs` copies or a replica's share, and makes transitions of their answers."""

    def __init__(self, spec: EnvSpec, num_envs: int, reads_signals: Sequence[str]) -> None:
        self._spec = spec
        self._all_envs = num_envs
        self.reads_signals = reads_signals
        # The rows of an iteration's packed array: `StepScalars`, and then the signals.
        self.scalar_rows = StepScalars.rows(spec) + len(reads_signals)

    @property
    def num_envs(self) -> int:
        """The number of this replica's environments."""
        return replicas.share("num_envs", self._all_envs)

    def init(
        self, agent: Agent[Any], agent_state: AgentState, key: Key, env_params: None = None
    ) -> CollectorState:
        """The state before the first step."""
        shape = (self.num_envs, *self._spec.reward_shape)
        return CollectorState(Clock.at(0), jnp.zeros(shape, jnp.float32))

    def shapes(
        self, agent: Agent[Any], agent_state: AgentState, state: CollectorState, key: Key
    ) -> Collected:
        """The shapes of what an iteration collects."""

        def collect(agent: Agent[Any], agent_state: AgentState, state: Any) -> Collected:
            rollout = self.blank(agent, agent_state)
            scalars = jnp.zeros((self.scalar_rows, agent.update_every, self.num_envs), jnp.float32)
            return self.finish(agent, state, rollout, rollout.written[0], scalars)

        shapes: Collected = jax.eval_shape(collect, agent, agent_state, state)
        return shapes

    def blank(self, agent: Agent[Any], agent_state: AgentState) -> PartialRollout:
        """A rollout with nothing in it."""
        obs = self._spec.example_obs(self.num_envs)
        carry = agent.init_carry(self.num_envs, self._spec)
        action, extras, _ = jax.eval_shape(agent.act, agent_state, obs, carry, jax.random.key(0))
        written = jax.tree.map(
            lambda leaf: jnp.zeros((agent.update_every, *leaf.shape), leaf.dtype),
            (obs, action, extras),
        )
        return PartialRollout(Shared(jnp.zeros((), jnp.int32)), carry, written)

    def act(
        self,
        agent: Agent[Any],
        agent_state: AgentState,
        state: CollectorState,
        key: Key,
        rollout: PartialRollout,
        obs: PyTree,
        is_fresh: jax.Array,
    ) -> tuple[PartialRollout, PyTree]:
        """Fills the rollout's next row, and returns actions in the environment's own space."""
        time = rollout.row.value
        fresh = agent.init_carry(self.num_envs, self._spec)
        carry = select(is_fresh, fresh, rollout.carry)
        step = state.steps.add(time * self._all_envs).as_float()
        act_key = key_for(agent, step_keys(key, time)[0])
        action, extras, carry = agent.act(agent_state, obs, carry, act_key, step=step, explore=True)
        if jax.tree.leaves(carry):
            # Such a step is dropped, but its episode goes on if what follows is finite.
            carry = select(finite_rows((obs, action)), carry, fresh)
        written = jax.tree.map(
            lambda rows, row: jax.lax.dynamic_update_index_in_dim(rows, row, time, 0),
            rollout.written,
            (obs, action, extras),
        )
        rollout = PartialRollout(Shared((time + 1) % agent.update_every), carry, written)
        return rollout, safe_env_action(self._spec, action)

    def finish(
        self,
        agent: Agent[Any],
        state: CollectorState,
        rollout: PartialRollout,
        next_obs: PyTree,
        packed: jax.Array,
    ) -> Collected:
        """Joins a full rollout, `[time, env]` next observations and `[row, time, env]` scalars."""
        obs, action, extras = rollout.written
        rows = StepScalars.rows(self._spec)
        scalars = StepScalars.unpack(packed[:rows], self._spec)
        signals = {name: packed[row] for row, name in enumerate(self.reads_signals, rows)}
        terminated, truncated, is_step = (
            flag > 0 for flag in (scalars.terminated, scalars.truncated, scalars.is_step)
        )
        is_finite = jax.vmap(finite_rows)((obs, action, scalars.reward, next_obs, signals))
        valid = is_step & is_finite
        ended = terminated | truncated | ~valid
        returns = running_returns(scalars.reward, ended, agent.gamma, state.running_return)
        transitions = Transition(
            obs, action, scalars.reward, next_obs, terminated, truncated, valid, extras, returns
        ).with_signals(signals)
        state = CollectorState(
            state.steps.add(len(valid) * self._all_envs), zero_unless(~ended[-1], returns[-1])
        )
        finished = valid & (scalars.is_over > 0)
        dropped = is_step & ~is_finite
        totals = scalars.total_reward, scalars.length
        sums = episode_sums(self._spec, finished, *totals, dropped, {})
        return state, zero_unless(valid, transitions), sums


def safe_env_action(spec: EnvSpec, action: PyTree) -> PyTree:
    """A seed that has diverged must not hand NaN to a simulator, which may raise or hang."""
    return spec.to_env_action(jax.tree.map(jnp.nan_to_num, action))
