"""A team's actor and critic, and what each of them is shown."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.agents.multi.actions import Actions
from jaxrl.agents.multi.teams import Team
from jaxrl.core.multi_agent import GROUPS, MultiAgentSpec
from jaxrl.core.types import Key, PyTree
from jaxrl.networks.calls import call_network, init_network
from jaxrl.networks.inputs import without_privileged
from jaxrl.ops.trees import zero_unless


@dataclasses.dataclass(frozen=True)
class TeamNetworks:
    """Each method computes for one member. Observations are normalised, and actions `encode`d."""

    team: Team
    actor: nn.Module
    critic: nn.Module
    joint_observations: bool

    def init(self, key: Key) -> tuple[PyTree, PyTree]:
        """The parameters of one actor and one critic."""
        spec, member, keys = self.team.of, jnp.zeros((), int), jax.random.split(key)
        obs, size = spec.example_obs(2), self.team.actions.outputs
        action = {
            name: jnp.zeros(
                (2, len(group.agents), *group.spec.action_shape), Actions(group.spec).dtype
            )
            for name, group in spec.groups.items()
        }
        encoded = encode(spec, action, jnp.ones((2, len(spec.agents)), bool))
        inputs = self._for_critic(obs, encoded, member)
        return (
            init_network(
                self.actor, keys[0], self._for_actor(obs, member), size=size, role="actor"
            ),
            init_network(self.critic, keys[1], *inputs, size=1, role="critic"),
        )

    def outputs(self, params: PyTree, obs: PyTree, member: jax.Array) -> jax.Array:
        """The actor's `[batch, n]` outputs."""
        return call_network(self.actor, params, self._for_actor(obs, member))

    def mask(self, obs: PyTree, member: jax.Array) -> jax.Array | None:
        """The member's allowed actions."""
        return self.team.spec.action_mask(self.team.own(obs[GROUPS], member))

    def q_value(
        self,
        params: PyTree,
        obs: PyTree,
        encoded: PyTree,
        member: jax.Array,
        member_action: jax.Array | None = None,
    ) -> jax.Array:
        """The `[batch]` Q values, with `member_action`, if given, in place of the member's."""
        obs, action = self._for_critic(obs, encoded, member)
        if member_action is not None:
            action = jnp.concatenate([member_action, action[:, member_action.shape[1] :]], axis=1)
        return call_network(self.critic, params, obs, action)[:, 0]

    def _for_actor(self, obs: PyTree, member: jax.Array) -> PyTree:
        if not self.joint_observations:
            return without_privileged(self.team.own(obs[GROUPS], member))
        return tuple(map(without_privileged, self.team.view(obs[GROUPS], member, all_agents=True)))

    def _for_critic(
        self, obs: PyTree, encoded: PyTree, member: jax.Array
    ) -> tuple[PyTree, jax.Array]:
        team, sees_all = self.team, self.team.is_central or self.joint_observations
        actions = team.view(encoded, member, all_agents=team.is_central)
        action = jnp.concatenate([jax.lax.collapse(each, 1) for each in actions], axis=1)
        return team.view(obs[GROUPS], member, all_agents=sees_all), action


def encode(spec: MultiAgentSpec, action: PyTree, counts: jax.Array) -> PyTree:
    """`[batch, member, n]` by group, with zeros except where `[batch, agent]` flags count."""
    return {
        name: zero_unless(
            counts[:, group.places], jax.vmap(Actions(group.spec).encoded, 1, 1)(action[name])
        )
        for name, group in spec.groups.items()
    }
