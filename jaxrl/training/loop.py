"""The one training loop: collect, store, learn, observe."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from jaxrl.agents.add_ons.goal_sources import GoalSource
from jaxrl.agents.add_ons.her import HER
from jaxrl.agents.base import Agent
from jaxrl.agents.off_policy import OffPolicyAgent
from jaxrl.core.counters import Lockstep
from jaxrl.core.goals import Question, Verdict
from jaxrl.core.multi_agent import CUT, STATUS
from jaxrl.core.protocols import Memory
from jaxrl.core.types import Key, Metrics, PyTree, Transition
from jaxrl.envs.goal_rules import check_takes_goals
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.registry import AnyEnv
from jaxrl.memory.replay import Replay, rows_held
from jaxrl.memory.rollout import Rollout
from jaxrl.ops import lapack, replicas
from jaxrl.ops.random import fused, standard
from jaxrl.ops.returns import running_returns
from jaxrl.ops.trees import take
from jaxrl.training.collected import Collected
from jaxrl.training.collection import Collector
from jaxrl.training.host.collection import HostCollector
from jaxrl.training.relabelling import Relabeller
from jaxrl.training.stacks import REPLAY_KEPT, frames_of
from jaxrl.training.tally import Count, Least, Tally, UpdateMean, add, pooled, read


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
    collector: PyTree
    key: Key


class Block(struct.PyTreeNode, Lockstep):
    """How many updates an iteration makes: none in the warm-up."""

    updates: jax.Array


class Loop:
    """Joins an environment, a memory and a cadence around an agent.

    The constructor reads the agent's static settings only. The methods take the agent again,
    as a pytree, so that one compilation serves all values of its traced settings. Under the axis
    of `ops.replicas`, they are those of one replica of a run in data parallel.
    """

    def __init__(self, agent: Agent[Any], env: AnyEnv, num_envs: int) -> None:
        agent.check_spec(env.spec)
        agent.check_sizes(num_envs)
        lapack.prevent_hangs()
        self.env, self.num_envs = env, num_envs
        if isinstance(agent, GoalSource):
            check_takes_goals(env, f"+{agent.parts[1][-1].name}")
        self.collector = (
            HostCollector(env.spec, num_envs)
            if isinstance(env, HostEnv)
            else Collector(env, num_envs)
        )
        self.steps_per_iteration = num_envs * agent.update_every
        self.has_replay = isinstance(agent, OffPolicyAgent)
        self.frames = frames_of(agent, env)
        self.relabeller = Relabeller(agent, env, self.frames) if isinstance(agent, HER) else None
        self.memory: Memory
        if isinstance(agent, OffPolicyAgent):
            replay = Replay(agent.replay_size, agent.batch_size, agent.n_step, frames=self.frames)
            self.memory = self.relabeller.memory if self.relabeller else replay
            self.warmup_steps, self.updates = agent.warmup_steps, agent.updates_per_step
        else:
            self.memory, self.warmup_steps, self.updates = Rollout(), 0, 1
        # It is also asked for its output shapes; `jit` keeps that from tracing it twice.
        self._update = jax.jit(self._sample_and_update)

    def init(self, agent: Agent[Any], key: Key, env_params: PyTree = None) -> RunState:
        """The state before the first step, by default with the environment's own parameters."""
        agent_key, env_key, run_key = jax.random.split(fused(key), 3)
        run_key = standard(run_key)
        agent_state = agent.init(agent_key, self.env.spec)
        collector: PyTree = self.collector.init(agent, agent_state, env_key, env_params)
        _, example, _ = self.collector.shapes(agent, agent_state, collector, replicas.own(env_key))
        return RunState(agent_state, self.memory.init(example), collector, run_key)

    def chunk(
        self, agent: Agent[Any], state: RunState, iterations: ArrayLike
    ) -> tuple[RunState, Metrics]:
        """Runs so many iterations, and returns the next state and their metrics."""
        state, tally = self.advance(agent, state, self.empty_tally(agent, state), iterations)
        return state, read(tally)

    def advance(
        self, agent: Agent[Any], state: RunState, tally: Tally, iterations: ArrayLike
    ) -> tuple[RunState, Tally]:
        """Runs so many iterations of a compiled environment, alike however a run is cut up."""
        collector = self.collector
        assert isinstance(collector, Collector)

        def iterate(_: jax.Array, carried: Any) -> Any:
            state, tally = carried
            collected = collector.collect(agent, state.agent, state.collector, self.keys(state)[0])
            return self.learn(agent, state, tally, collected)

        state, tally = jax.lax.fori_loop(0, iterations, iterate, (state, tally))
        return state, tally

    def keys(self, state: RunState) -> Key:
        """The two keys of the next iteration: for collecting, and for learning."""
        return jax.random.split(replicas.own(state.collector.steps.fold_into(fused(state.key))))

    def learn(
        self, agent: Agent[Any], state: RunState, tally: Tally, collected: Collected
    ) -> tuple[RunState, Tally]:
        """Ends the iteration that began in `state`: stores, updates, and takes statistics."""
        return self.improve(agent, *self.store(state, collected[1]), tally, collected)

    def store(self, state: RunState, transitions: Transition) -> tuple[RunState, Block]:
        """The first half of `learn`."""
        if self.has_replay and self.env.spec.agents:
            # An n-step window that ran past one agent's truncation would find it gone.
            is_any_cut = (transitions.next_obs[STATUS] == CUT).any(axis=-1)
            transitions = transitions._replace(truncated=transitions.truncated | is_any_cut)
        block = Block(jnp.where(self.idle_iterations(state) > 0, 0, self.updates))
        return state.replace(memory=self.memory.add(state.memory, transitions)), block

    def questions(self, agent: Agent[Any], state: RunState, block: Block) -> Question:
        """What a host environment must judge between the halves, along a first axis `[update]`."""
        relabeller, key = self.relabeller, self.keys(state)[1]
        assert relabeller

        def ask(index: jax.Array) -> Question:
            question = relabeller.question(agent, state.memory, _update_keys(key, index)[0])
            return question._replace(is_asked=question.is_asked & (index < block.updates))

        return jax.vmap(ask)(jnp.arange(self.updates))

    def improve(
        self,
        agent: Agent[Any],
        state: RunState,
        block: Block,
        tally: Tally,
        collected: Collected,
        verdicts: Verdict | None = None,
    ) -> tuple[RunState, Tally]:
        """The second half of `learn`. `verdicts` answer the `questions`."""
        (collector, transitions, of_episodes), key = collected, self.keys(state)[1]

        def update(index: jax.Array, carried: Any) -> Any:
            agent_state, tally = carried
            now, keys = state.replace(agent=agent_state), _update_keys(key, index)
            agent_state, learned = self._update(agent, now, keys, take(verdicts, index))
            return agent_state, add(tally, learned)

        # Without a warm-up, a replay buffer's first updates would have no statistics.
        observes_first = self.has_replay and self.warmup_steps < self.steps_per_iteration
        agent_state = agent.observe(state.agent, transitions) if observes_first else state.agent
        agent_state, tally = jax.lax.fori_loop(0, block.updates, update, (agent_state, tally))
        if not observes_first:
            agent_state = agent.observe(agent_state, transitions)
        state = state.replace(agent=agent_state, collector=collector)
        return state, add(tally, pooled(of_episodes))

    def absorb(self, agent: Agent[Any], state: RunState, transitions: Transition) -> RunState:
        """Takes in `[time, env]` transitions from elsewhere, as if they had just been collected."""
        ended = transitions.terminated | transitions.truncated
        returns = running_returns(transitions.reward, ended, agent.gamma)
        transitions = transitions._replace(running_return=returns)
        memory = self.memory.add(state.memory, transitions)
        return state.replace(agent=agent.observe(state.agent, transitions), memory=memory)

    def empty_tally(self, agent: Agent[Any], state: RunState) -> Tally:
        """A tally of every metric that this loop reports, with nothing in it."""
        key = replicas.own(fused(state.key))
        *_, collected = self.collector.shapes(agent, state.agent, state.collector, key)
        _, learned = self._update.eval_shape(
            agent, state, _update_keys(key, 0), self.relabeller and self.relabeller.blank()
        )
        empty: Tally = jax.tree.map(jnp.zeros_like, collected | learned)
        return empty

    def idle_iterations(self, state: RunState) -> jax.Array:
        """How many iterations will pass before the next update.

        They are those of the warm-up, which a replay that a checkpoint left out goes through again.
        """
        steps_short = float(self.warmup_steps) - state.collector.steps.as_float()
        short = jnp.maximum(steps_short, self.memory.shortfall(state.memory, self.warmup_steps))
        return jnp.maximum(short, 0) // self.steps_per_iteration

    def _sample_and_update(
        self, agent: Agent[Any], state: RunState, keys: Key, verdict: Verdict | None
    ) -> tuple[PyTree, Tally]:
        if self.relabeller:
            batch = self.relabeller.sample(agent, state.memory, state.collector, keys[0], verdict)
        else:
            batch = self.memory.sample(state.memory, keys[0], agent.gamma)
        step = state.collector.steps.as_float()
        agent_state, metrics = agent.update(state.agent, batch, keys[1], step=step)
        means = {name: UpdateMean.of(value, True) for name, value in metrics.items()}
        counts: Tally = {"updates": Count.of(True)}
        if self.frames:
            kept = rows_held(state.memory) / state.memory.cursor.filled
            counts[REPLAY_KEPT] = Least.of(replicas.mean(kept), True)
        return agent_state, means | counts


def _update_keys(key: Key, index: ArrayLike) -> Key:
    """Those of one of an iteration's updates: for sampling, and for the agent."""
    return jax.random.split(jax.random.fold_in(key, index))
