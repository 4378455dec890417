"""The pure functions that a run on host environments compiles, over all its seeds."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents.base import Agent, AgentState
from jaxrl.core.spaces import zeros
from jaxrl.core.types import PyTree
from jaxrl.envs.host.episodes import Figures
from jaxrl.ops.packing import Packing
from jaxrl.training.host_collection import Draft, HostCollector
from jaxrl.training.loop import Loop, RunState
from jaxrl.training.programs import inspect, split
from jaxrl.training.seeds import over_seeds
from jaxrl.training.tally import Tally

Packed = list[jax.Array]


class HostCalls:
    """After `begin`, each chunk is `enter`, `act` per step, `learn` per iteration, and `leave`.

    Within a chunk, the agent, the states and the tally travel packed; the drafts always do. All
    seeds share one batch of environments, in which each has `num_envs` copies in a row.
    """

    def __init__(self, agent: Agent[Any], loop: Loop, shapes: RunState, tally: Tally) -> None:
        assert isinstance(loop.collector, HostCollector)
        self._loop, self._collector, self._like = loop, loop.collector, (agent, shapes, tally)
        self._axes = shapes.key.shape[0], loop.num_envs
        self._run = Packing(self._like)
        self._drafts = Packing(jax.eval_shape(self._blank_drafts, agent, shapes.agent))

    def trace(self) -> dict[str, Any]:
        """The calls by name, ready to be lowered."""
        (agent, shapes, tally), count = self._like, self._axes[0] * self._axes[1]
        begin = jax.jit(self.begin, donate_argnums=1).trace(agent, *split(shapes))
        enter = jax.jit(self.enter, donate_argnums=1).trace(agent, *split(shapes), tally)
        run, drafts = enter.out_info, begin.out_info[1]
        obs, next_obs = (
            jax.eval_shape(functools.partial(zeros, self._loop.env.spec.observation_space, *axes))
            for axes in ((count,), (agent.update_every, count))
        )
        figures = np.zeros((len(Figures._fields), agent.update_every, count), np.float32)
        return {
            "learn": jax.jit(self.learn, donate_argnums=0).trace(run, drafts, next_obs, figures),
            "act": jax.jit(self.act, donate_argnums=1).trace(
                run, drafts, obs, np.zeros(count, bool)
            ),
            "leave": jax.jit(self.leave, donate_argnums=0).trace(run, shapes.agent),
            "enter": enter,
            "begin": begin,
        }

    def begin(
        self, agent: Agent[Any], rest: RunState, agents: AgentState
    ) -> tuple[RunState, Packed]:
        """The states with all their episodes cut, and blank drafts."""

        def cut(state: RunState) -> RunState:
            memory = self._loop.memory.cut_episodes(state.memory)
            return state.replace(collector=state.collector.restarted(), memory=memory)

        drafts = self._drafts.pack(self._blank_drafts(agent, agents))
        return over_seeds(cut, rest.replace(agent=agents)), drafts

    def enter(self, agent: Agent[Any], rest: RunState, agents: AgentState, tally: Tally) -> Packed:
        """Packs a run. The agents are copied, since `learn` will write over them."""
        return self._run.pack((agent, rest.replace(agent=jax.tree.map(jnp.copy, agents)), tally))

    def act(
        self, run: Packed, drafts: Packed, obs: PyTree, is_fresh: jax.Array
    ) -> tuple[Packed, jax.Array]:
        """The next drafts, and the actions of all copies."""
        agent, states, _ = self._run.unpack(run)

        def act(state: RunState, *rest: Any) -> tuple[Draft, jax.Array]:
            key, _ = self._loop.keys(state)
            return self._collector.act(agent, state.agent, state.collector, key, *rest)

        seen = self._by_seed((obs, is_fresh), axis=0)
        after, actions = over_seeds(act, states, self._drafts.unpack(drafts), *seen)
        return self._drafts.pack(after), jax.lax.collapse(actions, 0, 2)

    def learn(self, run: Packed, drafts: Packed, next_obs: PyTree, figures: jax.Array) -> Packed:
        """Ends an iteration, given its `[time, copy]` next observations and its packed figures."""
        agent, *carried = self._run.unpack(run)

        def learn(state: RunState, tally: Tally, *rest: Any) -> tuple[RunState, Tally]:
            collected = self._collector.finish(agent, state.collector, *rest)
            return self._loop.learn(agent, state, tally, collected)

        answers = self._by_seed(next_obs, axis=1), self._by_seed(figures, axis=2)
        after = over_seeds(learn, *carried, self._drafts.unpack(drafts), *answers)
        return self._run.pack((agent, *after))

    def leave(self, run: Packed, before: AgentState) -> tuple[RunState, Any]:
        """The states, and the arrays of the chunk's report."""
        _, states, tally = self._run.unpack(run)
        return states, over_seeds(functools.partial(inspect, self._loop), before, states, tally)

    def _blank_drafts(self, agent: Agent[Any], agents: AgentState) -> PyTree:
        return over_seeds(functools.partial(self._collector.blank, agent), agents)

    def _by_seed(self, batch: PyTree, axis: int) -> PyTree:
        """Splits the axis of all copies, and brings the seeds to the front."""

        def separate(leaf: jax.Array) -> jax.Array:
            shape = (*leaf.shape[:axis], *self._axes, *leaf.shape[axis + 1 :])
            return jnp.moveaxis(leaf.reshape(shape), axis, 0)

        return jax.tree.map(separate, batch)
