"""Normalisation for several agents."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.agents.parts.normalizer import Normalizer
from jaxrl.core.multi_agent import ACTING, GONE, GROUPS, STATUS, MultiAgentSpec
from jaxrl.core.types import Batch, PyTree, Transition
from jaxrl.ops.trees import merge_leading_axes, zero_unless


class GroupNormalizer(Normalizer):
    """A `Normalizer` for each group, which counts only those who act. Who is gone stays zero.

    Like agents pool their statistics, so that shared weights are one policy.
    """

    spec: MultiAgentSpec = struct.field(pytree_node=False)
    groups: dict[str, Normalizer]

    @classmethod
    def create(cls, spec: Any, *, obs: bool, reward: bool, epsilon: float) -> Self:
        groups = {
            name: Normalizer.create(group.spec, obs=obs, reward=reward, epsilon=epsilon)
            for name, group in spec.groups.items()
        }
        return cls(None, None, spec, groups)

    def observe(self, transitions: Transition) -> Self:
        rows, groups = merge_leading_axes(transitions), {}
        acts = rows.valid[:, None] & (rows.obs[STATUS] == ACTING)
        for name, group in self.spec.groups.items():
            valid, returns = acts[:, group.places], rows.running_return
            # The members take the place of environments, and the other fields are not read.
            of_group = Transition(*[None] * len(Transition._fields))._replace(  # type: ignore[arg-type]
                obs=rows.obs[GROUPS][name],
                next_obs=rows.next_obs[GROUPS][name],
                valid=valid,
                running_return=None if returns is None else returns[:, group.places],
            )
            groups[name] = self.groups[name].observe(of_group)
        return self.replace(groups=groups)

    def normalize_obs(self, obs: PyTree) -> PyTree:
        is_there = jnp.not_equal(obs[STATUS], GONE)
        groups = {
            name: zero_unless(
                is_there[..., group.places], self.groups[name].normalize_obs(obs[GROUPS][name])
            )
            for name, group in self.spec.groups.items()
        }
        return {GROUPS: groups, STATUS: obs[STATUS]}

    def scaled_rewards(self, data: Batch | Transition) -> jax.Array:
        reward = jnp.asarray(data.reward)
        for name, group in self.spec.groups.items():
            if self.groups[name].returns is not None:
                scaled = self.groups[name].normalize_reward(reward[..., group.places])
                reward = reward.at[..., np.array(group.places)].set(scaled)
        return reward
