"""Joins HER's three sides: the agent's settings, the memory, and the environment's rewards."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.agents.add_ons.her import HER
from jaxrl.core.goals import Question, Verdict
from jaxrl.core.types import Batch, Key, PyTree
from jaxrl.envs.goal_rules import check_judges_goals, judge
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.registry import AnyEnv
from jaxrl.memory.frames import Frames
from jaxrl.memory.hindsight import Hindsight
from jaxrl.ops import replicas
from jaxrl.ops.trees import take


class Relabeller:
    """A compiled environment judges within `sample`; a host one is asked beforehand."""

    def __init__(self, agent: HER, env: AnyEnv, frames: Frames | None = None) -> None:
        check_judges_goals(env, "+her")
        self._env = env
        sizes = agent.replay_size, agent.batch_size, agent.n_step
        self.memory = Hindsight(
            *sizes, agent.her_strategy, env.spec.max_episode_steps, frames=frames
        )

    def question(self, agent: Any, memory: PyTree, key: Key) -> Question:
        """What `sample` with the same key needs a verdict on."""
        return self.memory.question(memory, self.memory.propose(memory, key, agent.her_ratio))

    def blank(self) -> Verdict | None:
        """Like what `sample` takes as its verdict."""
        if not isinstance(self._env, HostEnv):
            return None
        shape = self.memory.n_step, replicas.share("batch_size", self.memory.batch_size)
        return Verdict(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, bool))

    def sample(
        self, agent: Any, memory: PyTree, collector: PyTree, key: Key, verdict: Verdict | None
    ) -> Batch:
        """Draws a relabelled batch."""
        proposal = self.memory.propose(memory, key, agent.her_ratio)
        if verdict is None:
            assert not isinstance(self._env, HostEnv)
            by_row = jax.vmap(functools.partial(judge, self._env))
            params = take(collector.params, proposal.window[1][0])
            verdict = jax.vmap(by_row, (0, None))(self.memory.question(memory, proposal), params)
        return self.memory.batch(memory, proposal, verdict, agent.gamma)
