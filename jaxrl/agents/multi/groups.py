"""Lets one agent's on-policy `act` and values serve several agents, with a policy per group."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.agents.multi.folding import Folding
from jaxrl.agents.on_policy import Valued
from jaxrl.agents.state import AgentState
from jaxrl.core.multi_agent import ACTING, GONE, STATUS, MultiAgentSpec
from jaxrl.core.types import Key, PyTree, Transition
from jaxrl.ops.trees import merge_leading_axes

Groups = Mapping[str, Folding]
Acted = tuple[PyTree, PyTree, PyTree]


class GroupsState(AgentState):
    """The state of PPO for several agents.

    Attributes:
        groups: The state of each group's one policy, which takes normalised observations.
    """

    spec: MultiAgentSpec = struct.field(pytree_node=False)
    groups: dict[str, Any]

    def learned(self) -> PyTree:
        return self.replace(groups={name: group.learned() for name, group in self.groups.items()})


def act_in_groups(
    act: Callable[..., Acted],
    groups: Groups,
    state: GroupsState,
    obs: PyTree,
    carry: PyTree,
    key: Key,
) -> Acted:
    """The actions, extras and carry by group, from one agent's `act(state, obs, carry, key)`."""
    obs = state.normalizer.normalize_obs(obs)
    action, extras, next_carry = {}, {}, {}
    for index, (name, group) in enumerate(groups.items()):
        before = merge_leading_axes(carry[name]) if carry else ()
        group_key = jax.random.fold_in(key, index)
        *acted, after = act(state.groups[name], group.obs(obs), before, group_key)
        action[name], extras[name] = group.unfold(tuple(acted))
        if carry:
            next_carry[name] = group.next_carry(obs, carry[name], before, after)
    return action, extras, next_carry or ()


def value_in_groups(
    value: Callable[[Any, Transition], Valued],
    groups: Groups,
    state: GroupsState,
    rollout: Transition,
) -> dict[str, Valued]:
    """Each group's `[time, env * member]` part of a raw rollout, from one agent's `value`."""
    rollout = state.normalizer.normalize(rollout)
    own = {name: value(state.groups[name], x.rollout(rollout)) for name, x in groups.items()}
    if not state.spec.team_reward:
        return own
    # Under a team's reward, an agent's return goes on to the team's end.
    acts = rollout.obs[STATUS] == ACTING
    remains = rollout.next_obs[STATUS] != GONE
    values = _with_teams_value({name: x.value for name, x in own.items()}, acts, groups)
    following = _with_teams_value({name: x.next_value for name, x in own.items()}, remains, groups)
    return {
        name: own[name]._replace(
            paid=group.with_episode_flags(own[name].rollout, rollout),
            value=values[name],
            next_value=following[name],
        )
        for name, group in groups.items()
    }


def _with_teams_value(
    values: dict[str, jax.Array], counts: jax.Array, groups: Groups
) -> dict[str, jax.Array]:
    """Gives the agents that are out the mean value of the others, whose reward they still share.

    Args:
        values: `[time, env * member]`, by group.
        counts: `[time, env, agent]` flags of the agents whose values hold.
        groups: From `foldings`.
    """
    holds = {name: group.columns(counts) for name, group in groups.items()}
    total = sum(
        jnp.where(holds[name], values[name], 0).reshape(*counts.shape[:2], -1).sum(axis=2)
        for name in groups
    )
    mean = total / jnp.maximum(counts.sum(axis=2), 1)
    return {
        name: jnp.where(holds[name], values[name], jnp.repeat(mean, group.members, axis=1))
        for name, group in groups.items()
    }
