"""The pure functions that a run on Python environments compiles, over the members of a device."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents.state import AgentState
from jaxrl.core.goals import RelabelRequest, RelabelResult
from jaxrl.core.spaces import zeros
from jaxrl.core.types import PyTree
from jaxrl.memory.hindsight import Hindsight, Proposal
from jaxrl.ops.packing import Packing
from jaxrl.ops.trees import merge_leading_axes, take
from jaxrl.training.host.collect import HostCollector, PartialRollout
from jaxrl.training.loop import Loop, RunState, update_keys
from jaxrl.training.metrics import MetricSums
from jaxrl.training.population import Population, over_seeds
from jaxrl.training.sharding import Layout
from jaxrl.training.trainer import diagnose, split

Packed = list[jax.Array]


class HostCalls:
    """After `begin`, each chunk is `enter`, `act` per step, `learn` per iteration, and `leave`.

    With a relabelling memory, `ask` comes before `learn`: it draws for all of an iteration's
    updates, so that Python computes their rewards in one call.
    Within a chunk, the population, the states and the sums travel packed; the rollouts always do.
    All members share one batch of environments, in which each has `num_envs` copies in a row.
    """

    # These show only once `begin` and `enter` are traced.
    _rollouts: Packing
    _run: Packing
    _relabels: bool

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._collector: HostCollector = loop.collector

    def trace(
        self, layout: Layout, population: Population, shapes: RunState, sums: MetricSums
    ) -> dict[str, Any]:
        """The calls by name, ready to be lowered. The arguments are as the devices have them."""
        spec = self._loop.env.spec
        by_member = layout.by_member
        specs = layout.state_specs(shapes)
        # Each device has packed arrays of its own, as it has its own copies of the environment.
        by_device = layout.along(0)
        takes = by_member, *split(specs)
        begin = layout.jit(self.begin, takes, (specs, by_device), donate=1)
        enter = layout.jit(self.enter, (*takes, by_member), by_device, donate=1)
        calls = {
            "begin": begin.trace(population, *split(shapes)),
            "enter": enter.trace(population, *split(shapes), sums),
        }
        run = calls["enter"].out_info
        _, rollouts = calls["begin"].out_info

        copies = layout.slots * self._loop.num_envs
        steps = self._loop.steps_per_iteration // self._loop.num_envs
        obs = jax.eval_shape(lambda: zeros(spec.observation_space, copies))
        is_fresh = jax.ShapeDtypeStruct((copies,), bool)
        act = layout.jit(self.act, (by_device,) * 4, by_device, donate=1)
        calls["act"] = act.trace(run, rollouts, obs, is_fresh)

        next_obs = jax.eval_shape(lambda: zeros(spec.observation_space, steps, copies))
        scalars = jax.ShapeDtypeStruct((self._collector.scalar_rows, steps, copies), np.float32)
        iteration = run, rollouts, next_obs, scalars
        iteration_specs = by_device, by_device, layout.along(1), layout.along(2)
        relabelled = None
        if self._relabels:
            ask = layout.jit(self.ask, iteration_specs, by_device, donate=0)
            calls["ask"] = ask.trace(*iteration)
            _, proposals, requests = calls["ask"].out_info
            flags = requests.is_needed
            rewards = jax.ShapeDtypeStruct(flags.shape, np.float32)
            relabelled = proposals, RelabelResult(rewards, flags)
        learn = layout.jit(self.learn, (*iteration_specs, by_device), by_device, donate=0)
        calls["learn"] = learn.trace(*iteration, relabelled)
        leave = layout.jit(self.leave, (by_device, by_member), (specs, by_member), donate=0)
        return calls | {"leave": leave.trace(run, shapes.agent)}

    def begin(
        self, population: Population, rest: RunState, agents: AgentState
    ) -> tuple[RunState, Packed]:
        """The states with all their episodes cut, and blank rollouts."""

        def cut(member: Population, state: RunState) -> tuple[RunState, PartialRollout]:
            memory = self._loop.memory(member.agent, state)
            collector = state.collector.replace(
                running_return=jnp.zeros_like(state.collector.running_return)
            )
            state = state.replace(collector=collector, memory=memory.cut_episodes(state.memory))
            self._relabels = isinstance(memory, Hindsight)
            return state, self._collector.blank(member.agent, state.agent)

        states, rollouts = over_seeds(cut, population, rest.replace(agent=agents))
        self._rollouts = Packing(rollouts)
        return states, self._rollouts.pack(rollouts)

    def enter(
        self, population: Population, rest: RunState, agents: AgentState, sums: MetricSums
    ) -> Packed:
        """Packs a run. The population and agents are copied, since `learn` donates them."""
        population, agents = jax.tree.map(jnp.copy, (population, agents))
        run = population, rest.replace(agent=agents), sums
        self._run = Packing(run)
        return self._run.pack(run)

    def act(
        self, run: Packed, rollouts: Packed, obs: PyTree, is_fresh: jax.Array
    ) -> tuple[Packed, PyTree]:
        """The next rollouts, and the actions of all copies."""
        population, states, _ = self._run.unpack(run)

        def act(member: Population, state: RunState, *rest: Any) -> tuple[PartialRollout, PyTree]:
            key, _ = self._loop.keys(state)
            return self._collector.act(member.agent, state.agent, state.collector, key, *rest)

        seen = self._by_seed((obs, is_fresh), axis=0)
        after, actions = over_seeds(act, population, states, self._rollouts.unpack(rollouts), *seen)
        return self._rollouts.pack(after), merge_leading_axes(actions)

    def ask(
        self, run: Packed, rollouts: Packed, next_obs: PyTree, scalars: jax.Array
    ) -> tuple[Packed, Proposal, RelabelRequest]:
        """Stores an iteration, and draws for all its updates, along a first axis `[update]`."""
        loop = self._loop
        population, states, sums = self._run.unpack(run)

        def ask(member: Population, state: RunState, *answers: Any) -> Any:
            collected = self._collector.finish(member.agent, state.collector, *answers)
            state = loop.store(member.agent, state, collected)
            memory: Any = loop.memory(member.agent, state)
            _, learn_key = loop.keys(state)

            def propose(index: jax.Array) -> tuple[Proposal, RelabelRequest]:
                sample_key, _ = update_keys(learn_key, index)
                proposal = memory.propose(state.memory, sample_key)
                request = memory.request(state.memory, proposal)
                is_due = index < loop.updates_due(member.agent, state)
                return proposal, request._replace(is_needed=request.is_needed & is_due)

            return state, *jax.vmap(propose)(jnp.arange(loop.updates_per_iteration))

        answers = self._answers(rollouts, next_obs, scalars)
        states, proposals, requests = over_seeds(ask, population, states, *answers)
        return self._run.pack((population, states, sums)), proposals, requests

    def learn(
        self,
        run: Packed,
        rollouts: Packed,
        next_obs: PyTree,
        scalars: jax.Array,
        relabelled: tuple[Proposal, RelabelResult] | None,
    ) -> Packed:
        """Ends an iteration, given its `[time, copy]` next observations and its packed scalars."""
        loop = self._loop
        population, states, sums = self._run.unpack(run)

        def learn(
            member: Population, state: RunState, sums: MetricSums, relabelled: Any, *answers: Any
        ) -> Any:
            agent = member.agent
            collected = self._collector.finish(agent, state.collector, *answers)
            if relabelled is None:
                return loop.learn(agent, loop.store(agent, state, collected), sums, collected)
            memory: Any = loop.memory(agent, state)

            def sample(memory_state: PyTree, index: jax.Array) -> Any:
                return memory.batch(memory_state, *take(relabelled, index), agent.gamma)

            return loop.learn(agent, state, sums, collected, sample)

        answers = self._answers(rollouts, next_obs, scalars)
        states, sums = over_seeds(learn, population, states, sums, relabelled, *answers)
        return self._run.pack((population, states, sums))

    def leave(self, run: Packed, before: AgentState) -> tuple[RunState, Any]:
        """The states, and the arrays of the chunk's result."""
        diagnose_one = functools.partial(diagnose, self._loop)
        population, states, sums = self._run.unpack(run)
        return states, over_seeds(diagnose_one, population, before, states, sums)

    def _answers(self, rollouts: Packed, next_obs: PyTree, scalars: jax.Array) -> tuple[Any, ...]:
        """What the collector's `finish` takes, by seed."""
        return (
            self._rollouts.unpack(rollouts),
            self._by_seed(next_obs, 1),
            self._by_seed(scalars, 2),
        )

    def _by_seed(self, batch: PyTree, axis: int) -> PyTree:
        """Splits the axis of all copies, and brings the seeds to the front."""

        def separate(leaf: jax.Array) -> jax.Array:
            axes = leaf.shape[axis] // self._collector.num_envs, self._collector.num_envs
            shape = (*leaf.shape[:axis], *axes, *leaf.shape[axis + 1 :])
            return jnp.moveaxis(leaf.reshape(shape), axis, 0)

        return jax.tree.map(separate, batch)
