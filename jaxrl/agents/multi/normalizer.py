"""Normalisation for several agents."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.agents.parts.normalizer import Normalizer
from jaxrl.core.multi_agent import ACTING, GONE, GROUPS, STATUS, WORLD_STATE, MultiAgentSpec
from jaxrl.core.spaces import Discrete
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Batch, PyTree, Transition
from jaxrl.ops.trees import zero_unless


class GroupNormalizer(Normalizer):
    """A `Normalizer` for each group, which counts only those who act. Who is gone stays zero.

    Like agents pool their statistics, so that shared weights are one policy. Any world state has
    its own, in `world`.
    """

    spec: MultiAgentSpec = struct.field(pytree_node=False)
    groups: dict[str, Normalizer]
    world: Normalizer | None = None

    @classmethod
    def create(cls, spec: Any, *, obs: bool, reward: bool, epsilon: float) -> Self:
        groups = {
            name: Normalizer.create(group.spec, obs=obs, reward=reward, epsilon=epsilon)
            for name, group in spec.groups.items()
        }
        if spec.state_space is None:
            return cls(None, None, spec, groups)
        of_world = EnvSpec(spec.state_space, Discrete(1))
        world = Normalizer.create(of_world, obs=obs, reward=False, epsilon=epsilon)
        return cls(None, None, spec, groups, world)

    def observe(self, transitions: Transition) -> Self:
        groups = {
            name: normalizer.observe(self._of_group(transitions, name))
            for name, normalizer in self.groups.items()
        }
        if self.world is None:
            return self.replace(groups=groups)
        world = self.world.observe(transitions._replace(obs=transitions.obs[WORLD_STATE]))
        return self.replace(groups=groups, world=world)

    def normalize_obs(self, obs: PyTree) -> PyTree:
        is_there = jnp.not_equal(obs[STATUS], GONE)
        groups = {
            name: zero_unless(
                is_there[..., group.places], self.groups[name].normalize_obs(obs[GROUPS][name])
            )
            for name, group in self.spec.groups.items()
        }
        normalized = {GROUPS: groups, STATUS: obs[STATUS]}
        if self.world is not None and WORLD_STATE in obs:
            normalized[WORLD_STATE] = self.world.normalize_obs(obs[WORLD_STATE])
        return normalized

    def scaled_rewards(self, data: Batch | Transition) -> jax.Array:
        reward = jnp.asarray(data.reward)
        for name, group in self.spec.groups.items():
            normalizer = self.groups[name]
            if normalizer.returns is None:
                continue
            of_group = reward[..., group.places]
            if isinstance(data, Transition):
                rows = self._of_group(data, name)._replace(reward=of_group)
                scaled = normalizer.scaled_rewards(rows)
            else:
                scaled = normalizer.normalize_reward(of_group)
            reward = reward.at[..., np.array(group.places)].set(scaled)
        return reward

    def _of_group(self, transitions: Transition, name: str) -> Transition:
        """What `Normalizer.observe` reads of the transitions, as `[row, member]`."""
        axes = transitions.valid.ndim
        rows = jax.tree.map(lambda leaf: jax.lax.collapse(jnp.asarray(leaf), 0, axes), transitions)
        places = self.spec.groups[name].places
        returns = rows.running_return
        unread: Any = None
        return Transition(
            obs=rows.obs[GROUPS][name],
            action=unread,
            reward=unread,
            next_obs=rows.next_obs[GROUPS][name],
            terminated=unread,
            truncated=unread,
            valid=rows.valid[:, None] & (rows.obs[STATUS][:, places] == ACTING),
            running_return=None if returns is None else returns[:, places],
        )
