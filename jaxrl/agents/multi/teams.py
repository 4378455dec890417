"""Sorts agents into teams, each of which is computed under `vmap`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents.multi.actions import Actions
from jaxrl.core.errors import InputError
from jaxrl.core.multi_agent import MultiAgentSpec
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, PyTree


@dataclasses.dataclass(frozen=True)
class Team:
    """The members of a group that have one kind of critic.

    Attributes:
        of: The environment's spec.
        group: The group's name.
        members: Indices into the group.
        is_central: Whether their critics see all agents.
        shares_weights: Whether they have one network together, or one each.
    """

    of: MultiAgentSpec
    group: str
    members: tuple[int, ...]
    is_central: bool
    shares_weights: bool

    @property
    def spec(self) -> EnvSpec:
        """The spec of one member."""
        return self.of.groups[self.group].spec

    @property
    def actions(self) -> Actions:
        return Actions(self.spec)

    @property
    def members_by_network(self) -> np.ndarray:
        """`[network, member]`: the members that each network plays."""
        return np.reshape(self.members, (1, -1) if self.shares_weights else (-1, 1))

    def column(self, by_agent: jax.Array, member: jax.Array) -> jax.Array:
        """A member's `[batch]` entries of a `[batch, agent]` array."""
        return jnp.asarray(by_agent)[:, self._place(member)]

    def key_of(self, key: Key, member: jax.Array) -> Key:
        """A key that no other agent gets."""
        return jax.random.fold_in(key, self._place(member))

    def own(self, by_group: PyTree, member: jax.Array) -> PyTree:
        """A member's `[batch, ...]` part of `[batch, member, ...]` arrays by group."""
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[:, member], by_group[self.group])

    def seen(self, *, all_agents: bool) -> list[str]:
        """The groups in a `view`."""
        return [self.group, *(x for x in self.of.groups if all_agents and x != self.group)]

    def view(self, by_group: PyTree, member: jax.Array, *, all_agents: bool) -> tuple[PyTree, ...]:
        """`[batch, member, ...]` arrays per group. The member's come first, to identify it."""
        count = len(self.of.groups[self.group].agents)
        order = (member + jnp.arange(count if all_agents else 1)) % count
        of_team, *others = (by_group[name] for name in self.seen(all_agents=all_agents))
        return (jax.tree.map(lambda leaf: jnp.asarray(leaf)[:, order], of_team), *others)

    def over_members(self, function: Callable[[PyTree, jax.Array], Any], params: PyTree) -> Any:
        """`function(its network, member)` for all; `[batch, ...]` gives `[batch, member, ...]`."""

        def of_network(network: PyTree, members: jax.Array) -> Any:
            return map_rows(functools.partial(function, network), members)

        results = map_rows(of_network, params, jnp.asarray(self.members_by_network))
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2).swapaxes(0, 1), results)

    def _place(self, member: jax.Array) -> jax.Array:
        return jnp.asarray(self.of.groups[self.group].places)[member]


def map_rows(function: Callable[..., Any], *arguments: PyTree) -> Any:
    """`vmap`, but a single row is computed as it is: on a CPU, batched products are slower."""
    if len(jax.tree.leaves(arguments)[0]) > 1:
        # JAX fails on a NumPy array that reaches a `custom_vjp` under `vmap`.
        return jax.vmap(function)(*jax.tree.map(jnp.asarray, arguments))
    result = function(*jax.tree.map(lambda leaf: leaf[0], arguments))
    return jax.tree.map(lambda leaf: leaf[None], result)


def form_teams(
    spec: MultiAgentSpec, independent: tuple[str, ...], shares_weights: bool
) -> dict[str, Team]:
    """A team has its group's name. Where a group has both kinds, one is `NAME_independent`."""
    alone, teams = spec.select_agents(independent), {}
    for name, group in spec.groups.items():
        kinds = {agent not in alone for agent in group.agents}
        for is_central in sorted(kinds, reverse=True):
            members = tuple(i for i, x in enumerate(group.agents) if (x not in alone) == is_central)
            title = name if is_central or len(kinds) == 1 else f"{name}_independent"
            teams[title] = Team(spec, name, members, is_central, shares_weights)
    if shares_weights and all(len(team.members) == 1 for team in teams.values()):
        raise InputError(
            "share_weights needs like agents, with equal spaces and critics and with names that "
            f"differ in a final number only; no two of {', '.join(spec.agents)} are alike"
        )
    return teams


def by_group(teams: dict[str, Team], by_team: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Joins the `[batch, member, ...]` arrays of the teams of each group."""
    joined = {}
    for group in dict.fromkeys(team.group for team in teams.values()):
        names = [name for name, team in teams.items() if team.group == group]
        whole = jnp.concatenate([by_team[name] for name in names], axis=1)
        order = np.argsort(np.concatenate([teams[name].members for name in names]))
        joined[group] = whole if len(names) == 1 else whole[:, order]
    return joined
