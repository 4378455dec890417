"""The one training loop: collect, store, update, observe."""

import copy
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from jaxrl._platform import lapack
from jaxrl._platform.keys import fused, key_for, standard
from jaxrl.agents.base import Agent
from jaxrl.core.errors import InputError
from jaxrl.core.signals import SIGNAL_NAMES, SUCCESS, declared_signals, is_signal
from jaxrl.core.types import TD_ERROR, Key, Metrics, PyTree, Transition, has_row_errors
from jaxrl.core.values import or_default
from jaxrl.envs.checked import as_arrays, time_limit
from jaxrl.envs.families import AnyEnv
from jaxrl.envs.goal_rules import check_takes_goals
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.wrappers import TimeLimit
from jaxrl.memory.base import Memory
from jaxrl.networks.default import Network
from jaxrl.ops import replicas
from jaxrl.ops.branching import without_seed_axis
from jaxrl.ops.statistics import running_returns
from jaxrl.ops.streams import IterationStream
from jaxrl.ops.trees import is_key, type_change
from jaxrl.training.collect import Collected, Collector
from jaxrl.training.host.collect import HostCollector
from jaxrl.training.metrics import Count, MetricSums, UpdateMean, add, minimum, pooled, read


class RunState(struct.PyTreeNode):
    """All that one seed needs to go on.

    Attributes:
        agent: The agent's state, as its `act` and `update` take it.
        memory: The state of the agent's memory: its replay buffer, or the last rollout.
        collector: The environments, and the count of their `steps`.
        key: Constant. Each iteration folds the step count into it.
    """

    agent: PyTree
    memory: PyTree
    collector: PyTree
    key: Key


class Loop:
    """Joins an agent, the memory that it names, and an environment.

    The constructor reads the agent's static settings only. The methods take the agent again,
    as a pytree, so that one compilation serves all values of its traced settings. Under the axis
    of `ops.replicas`, they are those of one replica of a data-parallel run. With
    `episode_steps`, it truncates its episodes sooner than `env` does.
    """

    def __init__(
        self, agent: Agent[Any], env: AnyEnv, num_envs: int, episode_steps: int | None = None
    ) -> None:
        agent.check_spec(env.spec)
        agent.check_sizes(num_envs)
        if agent.chooses_goals:
            check_takes_goals(env, type(agent).__name__)
        if agent.short_episodes and isinstance(env, HostEnv):
            raise InputError("short_episodes needs a pure-JAX environment; set it to none")
        _check_signals(agent, env)
        lapack.prevent_hangs()
        self.env = env
        self.num_envs = num_envs
        self.has_replay = agent.make_memory(env).replays
        self.collector: Any = _make_collector(agent, env, num_envs, episode_steps)
        self.steps_per_iteration = num_envs * agent.update_every
        self._has_plain_layers = _has_plain_layers(agent)
        self.warmup_steps, self.updates_per_iteration = agent.update_schedule()
        # These are also asked for their output shapes; `jit` keeps that from tracing them twice.
        self._update_agent = jax.jit(self._call_update)
        self._first_state = jax.jit(self._init)

    def for_one_seed(self) -> Self:
        """This loop, for a `vmap` over one seed, which normalisation layers are quicker without."""
        # Leaving that axis costs copies of the weights, which plain layers do not repay.
        if self._has_plain_layers:
            return self
        loop = copy.copy(self)
        vars(loop)["_update_agent"] = without_seed_axis(self._update_agent)
        return loop

    def init(self, agent: Agent[Any], key: Key, env_params: PyTree = None) -> RunState:
        """The state before the first step, by default with the environment's own parameters."""
        # In one form, however they are given, so that all callers share the trace.
        params = as_arrays(or_default(env_params, getattr(self.env, "params", None)))
        state: RunState = self._first_state(agent, key, params)
        return state

    def _init(self, agent: Agent[Any], key: Key, env_params: PyTree) -> RunState:
        agent_key, env_key, _ = jax.random.split(fused(key), 3)
        agent_state = agent.init(key_for(agent, agent_key), self.env.spec)
        collector = self.collector.init(agent, agent_state, env_key, env_params)
        _, example, _ = self.collector.shapes(agent, agent_state, collector, replicas.own(env_key))
        memory = agent.make_memory(self.env)
        if collector.choice.params and memory.with_env_params(collector.params) is not memory:
            raise InputError(
                "choose_episodes cannot set parameters for a memory that computes rewards anew, "
                "as that of +her does"
            )
        return RunState(agent_state, memory.init(example), collector, run_key(key))

    def take_over(self, agent: Agent[Any], state: RunState) -> RunState:
        """A state to go on from in this pure-JAX environment, though another may have left it.

        Under other parameters or ranges, new episodes begin: a reset may have used the old ones.
        """
        collect_key, _ = self.keys(state)
        key = IterationStream.RESTART.of(collect_key)
        fresh = self.collector.init(agent, state.agent, key)
        # The cached starts may have been drawn by the other environment.
        kept = state.collector.replace(cached_starts=fresh.cached_starts)
        fresh = fresh.replace(steps=kept.steps)
        if fresh.restarts is not None and kept.restarts is not None:
            fresh = fresh.replace(restarts=kept.restarts)
        cut = self.memory(agent, state).cut_episodes(state.memory)
        if type_change("collector", kept, fresh):
            return state.replace(collector=fresh, memory=cut)
        is_same = _are_equal(kept.params, fresh.params)

        def choose(old: jax.Array, new: jax.Array) -> jax.Array:
            return old if old is new else jnp.where(is_same, old, new)

        collector, memory = jax.tree.map(choose, (kept, state.memory), (fresh, cut))
        return state.replace(collector=collector, memory=memory)

    def chunk(
        self, agent: Agent[Any], state: RunState, iterations: ArrayLike
    ) -> tuple[RunState, Metrics]:
        """Runs so many iterations, and returns the next state and their metrics."""
        state, sums = self.advance(agent, state, self.empty_sums(agent, state), iterations)
        return state, read(sums)

    def advance(
        self, agent: Agent[Any], state: RunState, sums: MetricSums, iterations: ArrayLike
    ) -> tuple[RunState, MetricSums]:
        """Runs so many iterations of a pure-JAX environment, alike however a run is cut up."""

        def iterate(_: jax.Array, carried: Any) -> Any:
            state, sums = carried
            collect_key, _ = self.keys(state)
            collected = self.collector.collect(agent, state.agent, state.collector, collect_key)
            return self.learn(agent, self.store(agent, state, collected), sums, collected)

        state = state.replace(collector=self.collector.prepare(state.collector, state.key))
        state, sums = jax.lax.fori_loop(0, iterations, iterate, (state, sums))
        return state, sums

    def store(self, agent: Agent[Any], state: RunState, collected: Collected) -> RunState:
        """Adds an iteration's transitions to the memory."""
        _, transitions, _ = collected
        return state.replace(memory=self.memory(agent, state).add(state.memory, transitions))

    def learn(
        self,
        agent: Agent[Any],
        state: RunState,
        sums: MetricSums,
        collected: Collected,
        sample: Callable[[PyTree, jax.Array], PyTree] | None = None,
    ) -> tuple[RunState, MetricSums]:
        """Ends an iteration that has been stored: updates the agent, and lets it observe.

        `state.collector` is still the one from before the iteration, and gives the keys and the
        step. `sample` maps the memory's state and an update's index to its batch, in place of
        the memory's own `sample`.
        """
        collector, transitions, episode_sums = collected
        memory = self.memory(agent, state)
        step = state.collector.steps.as_float()
        _, learn_key = self.keys(state)

        def update(index: jax.Array, carried: Any) -> Any:
            agent_state, memory_state, sums = carried
            sample_key, update_key = update_keys(learn_key, index)
            if sample is None:
                batch = memory.sample(memory_state, key_for(memory, sample_key), agent.gamma)
            else:
                batch = sample(memory_state, index)
            agent_state, metrics, td_error = self._update_agent(
                agent, agent_state, batch, update_key, step
            )
            if td_error is not None:
                memory_state = memory.write_back(memory_state, batch, td_error)
            return agent_state, memory_state, add(sums, _sums_of(metrics, memory, memory_state))

        # Observing comes last, so that PPO learns under the statistics that it acted on. But
        # without a warm-up, a replay buffer's first updates would have no statistics at all.
        observes_first = self.has_replay and self.warmup_steps < self.steps_per_iteration
        agent_state = agent.observe(state.agent, transitions) if observes_first else state.agent
        agent_state, memory_state, sums = jax.lax.fori_loop(
            0, self.updates_due(agent, state), update, (agent_state, state.memory, sums)
        )
        if not observes_first:
            agent_state = agent.observe(agent_state, transitions)
        state = state.replace(agent=agent_state, memory=memory_state, collector=collector)
        return state, add(sums, pooled(episode_sums))

    def absorb(self, agent: Agent[Any], state: RunState, transitions: Transition) -> RunState:
        """Takes in `[time, env]` transitions from elsewhere, as if they had just been collected."""
        ended = transitions.terminated | transitions.truncated
        returns = running_returns(transitions.reward, ended, agent.gamma)
        transitions = transitions._replace(running_return=returns)
        memory_state = self.memory(agent, state).add(state.memory, transitions)
        return state.replace(agent=agent.observe(state.agent, transitions), memory=memory_state)

    def memory(self, agent: Agent[Any], state: RunState) -> Memory:
        """The memory that the agent names, for this run's environments."""
        return agent.make_memory(self.env).with_env_params(state.collector.params)

    def keys(self, state: RunState) -> Key:
        """The two keys of the next iteration: for collecting, and for learning."""
        return jax.random.split(replicas.own(state.collector.steps.fold_into(fused(state.key))))

    def updates_due(self, agent: Agent[Any], state: RunState) -> jax.Array | int:
        """How many updates follow an iteration that has just been stored: none in the warm-up."""
        steps_left, shortfall = self._warmup_left(agent, state)
        # With a constant count, a single update needs no loop around it.
        if not self.warmup_steps and isinstance(shortfall, float) and shortfall < 0:
            return self.updates_per_iteration
        is_warm = (steps_left < self.steps_per_iteration) & jnp.less(shortfall, 0)
        return jnp.where(is_warm, self.updates_per_iteration, 0)

    def idle_iterations(self, agent: Agent[Any], state: RunState) -> jax.Array:
        """How many iterations will pass before the next update.

        A run goes through the warm-up again if its checkpoint left the replay buffer out.
        """
        steps_left, shortfall = self._warmup_left(agent, state)
        return jnp.maximum(jnp.maximum(steps_left, shortfall), 0) // self.steps_per_iteration

    def empty_sums(self, agent: Agent[Any], state: RunState) -> MetricSums:
        """Zeros for every metric that this loop reports."""
        key = replicas.own(fused(state.key))
        *_, episode_sums = self.collector.shapes(agent, state.agent, state.collector, key)

        def update(agent: Agent[Any], state: RunState, key: Key) -> MetricSums:
            memory = self.memory(agent, state)
            batch = memory.sample(state.memory, key_for(memory, key), agent.gamma)
            step = state.collector.steps.as_float()
            _, metrics, _ = self._update_agent(agent, state.agent, batch, key, step)
            return _sums_of(metrics, memory, state.memory)

        shapes = episode_sums | jax.eval_shape(update, agent, state, key)
        empty: MetricSums = jax.tree.map(jnp.zeros_like, shapes)
        return empty

    def _warmup_left(self, agent: Agent[Any], state: RunState) -> tuple[jax.Array, ArrayLike]:
        """The steps still to take before the first update, and the transitions still to store."""
        steps_left = float(self.warmup_steps) - state.collector.steps.as_float()
        shortfall = self.memory(agent, state).shortfall(state.memory, self.warmup_steps)
        return steps_left, shortfall

    def _call_update(
        self, agent: Agent[Any], state: PyTree, batch: PyTree, key: Key, step: jax.Array
    ) -> tuple[PyTree, Metrics, jax.Array | None]:
        """The agent's next state, its metrics, and the per-row errors among them, if any."""
        state, metrics = agent.update(state, batch, key_for(agent, key), step=step)
        metrics = dict(metrics)
        td_error = metrics.pop(TD_ERROR) if has_row_errors(metrics) else None
        return state, metrics, td_error


def run_key(key: Key) -> Key:
    """The `key` of a run's state, from the key that the run is started with."""
    return standard(jax.random.split(fused(key), 3)[2])


def update_keys(learn_key: Key, index: ArrayLike) -> Key:
    """The two keys of an iteration's `index`-th update: for sampling, and for the agent."""
    return jax.random.split(jax.random.fold_in(learn_key, index))


def _are_equal(first: PyTree, second: PyTree) -> jax.Array:
    def is_equal(left: jax.Array, right: jax.Array) -> jax.Array:
        return (left == right).all() if is_key(left) else jnp.array_equal(left, right, True)

    return jnp.array(jax.tree.leaves(jax.tree.map(is_equal, first, second)), bool).all()


def _check_signals(agent: Agent[Any], env: AnyEnv) -> None:
    """An entry of `info` that is no signal would hold only the last step of a repeated action."""
    name = type(agent).__name__
    if isinstance(agent.reads_signals, str):
        raise InputError(f'{name}.reads_signals must be a tuple, as in ("{agent.reads_signals}",)')
    declared = (*declared_signals(env), SUCCESS)
    for signal in agent.reads_signals:
        if not is_signal(signal, declared):
            raise InputError(f"{name} reads {signal!r}; add it to the environment's {SIGNAL_NAMES}")


def _has_plain_layers(agent: Agent[Any]) -> bool:
    """Whether an agent has the default networks, without normalisation layers."""
    has_modules = any(getattr(agent, name) is not None for name in agent.module_settings)
    has_norms = agent.layer_norm or agent.critic_layer_norm
    return agent.default_network is Network and not (has_modules or has_norms)


def _make_collector(
    agent: Agent[Any], env: AnyEnv, num_envs: int, episode_steps: int | None
) -> Collector | HostCollector:
    if isinstance(env, HostEnv):
        if episode_steps:
            raise InputError("train_episode_steps needs a pure-JAX environment; set it to none")
        if agent.chooses_episodes:
            raise InputError("choose_episodes needs a pure-JAX environment")
        return HostCollector(env.spec, num_envs, agent.reads_signals)
    if episode_steps and episode_steps < time_limit(env):
        return Collector(TimeLimit(env, episode_steps), num_envs)
    return Collector(env, num_envs)


def _sums_of(metrics: Metrics, memory: Memory, memory_state: PyTree) -> MetricSums:
    """One update's contribution to the metrics."""
    of_agent = {name: UpdateMean.of(value, True) for name, value in metrics.items()}
    of_memory = {name: minimum(x, True) for name, x in memory.metrics(memory_state).items()}
    return of_agent | of_memory | {"updates": Count.of(True)}
