"""The spec of an environment with several agents, and how learners get their data.

An environment uses dicts by agent. A learner gets the agents of each group stacked, so that the
size of its program does not depend on their number.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.errors import InputError, refuse_unknown
from jaxrl.core.spaces import (
    ArraySpace,
    Box,
    Dict,
    MultiBinary,
    MultiDiscrete,
    Space,
    Tuple,
    as_space,
    map_space,
)
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import PyTree
from jaxrl.core.values import SIZE, read_value

# The keys of a learner's observation.
GROUPS, STATUS = "groups", "status"
# The key of the world state, in a learner's observation and beside the agents in an environment's.
WORLD_STATE = "world_state"
# An agent's status. A truncated agent acts no more, but its last observation is bootstrapped.
GONE, ACTING, CUT = range(3)
# The keys of a player's observation in a repeated game.
OWN_MOVES, OPPONENT_MOVES = "own_moves", "opponent_moves"


class Group(NamedTuple):
    """Agents with equal spaces: their names, their indices among all agents, and their spec."""

    agents: tuple[str, ...]
    places: tuple[int, ...]
    spec: EnvSpec


@dataclasses.dataclass(frozen=True, init=False)
class MultiAgentSpec(EnvSpec):
    """The spaces of a multi-agent environment, from dicts of spaces by agent name.

    Agents form a group if their spaces are equal and their names differ only in a final number.

    Args:
        observation_spaces: By agent.
        action_spaces: By agent.
        max_episode_steps: The time limit.
        state_space: The space of a world state for central critics. The environment gives the state
            beside the agents' observations, as `world_state`.
        team_reward: Whether all agents share one reward, which an inactive agent still gets.

    Attributes:
        observation_space: The space of a learner's observations, as `stack_obs` gives them.
        action_space: A `Dict` by agent.
    """

    _specs: dict[str, EnvSpec] = dataclasses.field(hash=False)
    _order: tuple[str, ...]
    state_space: Space | None
    team_reward: bool

    def __init__(
        self,
        observation_spaces: Mapping[str, Any],
        action_spaces: Mapping[str, Any],
        max_episode_steps: int | None = None,
        *,
        state_space: Any = None,
        team_reward: bool = False,
    ) -> None:
        if not (isinstance(observation_spaces, Mapping) and isinstance(action_spaces, Mapping)):
            raise InputError("a MultiAgentSpec takes dicts of spaces, by the agents' names")
        agents = tuple(observation_spaces)
        if not agents or {*agents} != {*action_spaces} or {*map(type, agents)} != {str}:
            raise InputError(
                "observation_spaces and action_spaces must name the same agents, as strings, not "
                f"{list(agents)} and {list(action_spaces)}"
            )
        specs = {x: _spec_of(x, observation_spaces[x], action_spaces[x]) for x in agents}
        limit = read_value("max_episode_steps", max_episode_steps, int | None, SIZE)
        if state_space is not None and WORLD_STATE in agents:
            raise InputError(f"with a state_space, no agent can be named {WORLD_STATE}")
        vars(self).update(
            _order=agents,
            _specs=specs,
            max_episode_steps=limit,
            state_space=None if state_space is None else as_space(state_space),
            team_reward=read_value("team_reward", team_reward, bool),
        )
        stacked = {
            name: _stacked(group.spec.observation_space, len(group.agents))
            for name, group in self.groups.items()
        }
        status = MultiDiscrete([CUT + 1] * len(agents))
        vars(self).update(
            observation_space=Dict({GROUPS: stacked, STATUS: status} | self.world_spaces),
            action_space=Dict(self.action_spaces),
        )

    def __repr__(self) -> str:
        spaces = f"{self.observation_spaces}, {self.action_spaces}"
        return f"MultiAgentSpec({spaces}, {self.max_episode_steps})"

    @property
    def agents(self) -> tuple[str, ...]:
        return self._order

    @property
    def each_agent(self) -> tuple[EnvSpec, ...]:
        return tuple(self._specs.values())

    @property
    def observation_spaces(self) -> dict[str, Space]:
        """The observation space of each agent."""
        return {name: self.agent_spec(name).observation_space for name in self.agents}

    @property
    def world_spaces(self) -> dict[str, Space]:
        """The `state_space` under its key, or an empty dict without one."""
        return {} if self.state_space is None else {WORLD_STATE: self.state_space}

    @property
    def action_spaces(self) -> dict[str, Space]:
        """The action space of each agent."""
        return {name: self.agent_spec(name).action_space for name in self.agents}

    @functools.cached_property
    def groups(self) -> dict[str, Group]:
        """The groups by their agents' common name, or `name-0`, `name-1`, … where spaces differ."""
        alike: dict[tuple[str, EnvSpec], list[int]] = {}
        for place, (agent, spec) in enumerate(self._specs.items()):
            alike.setdefault((_role(agent), spec), []).append(place)
        roles, groups = [role for role, _ in alike], dict[str, Group]()
        for (role, spec), places in alike.items():
            numbered = (f"{role}-{number}" for number in itertools.count())
            free = (name for name in numbered if name not in {*roles, *groups})
            agents = tuple(self.agents[place] for place in places)
            name = role if roles.count(role) == 1 else next(free)
            groups[name] = Group(agents, tuple(places), spec)
        return groups

    def agent_spec(self, agent: str) -> EnvSpec:
        """The spaces of one agent."""
        refuse_unknown("agent", [agent], self.agents)
        return self._specs[agent]

    def select_agents(self, names: tuple[str, ...]) -> set[str]:
        """The agents that `names` mean, each of which is an agent's, a group's, or `all`."""
        meanings = {"all": self.agents} | {name: x.agents for name, x in self.groups.items()}
        for role in map(_role, self.agents):
            meanings[role] = tuple(agent for agent in self.agents if _role(agent) == role)
        meanings |= {agent: (agent,) for agent in self.agents}
        refuse_unknown("agent", names, meanings)
        return {agent for name in names for agent in meanings[name]}

    def with_time_limit(self, max_episode_steps: int | None) -> Self:
        return self._rebuilt(self.observation_spaces, max_episode_steps)

    def with_observations(self, observation_spaces: Mapping[str, Any]) -> Self:
        """This spec with other observation spaces for the agents."""
        return self._rebuilt(observation_spaces, self.max_episode_steps)

    def stack(self, by_agent: Mapping[str, PyTree]) -> dict[str, PyTree]:
        """Turns `[batch, ...]` arrays by agent into `[batch, member, ...]` arrays by group."""
        return {
            name: jax.tree.map(_stack_members, *(by_agent[agent] for agent in group.agents))
            for name, group in self.groups.items()
        }

    def unstack(self, by_group: Mapping[str, PyTree]) -> dict[str, PyTree]:
        """The inverse of `stack`."""
        parts = {
            agent: jax.tree.map(lambda leaf, member=member: leaf[:, member], by_group[name])
            for name, group in self.groups.items()
            for member, agent in enumerate(group.agents)
        }
        return {agent: parts[agent] for agent in self.agents}

    def stack_obs(self, by_agent: Mapping[str, PyTree], status: Any = None) -> PyTree:
        """A learner's observation, from `[batch, ...]` observations by agent.

        Args:
            by_agent: The observations. A missing agent is inactive, and gets zeros. So does
                a missing `world_state`.
            status: `[batch, agent]`, if that differs by row: 0 for inactive, 1 for active.
        """
        refuse_unknown("agent", by_agent, [*self.agents, *self.world_spaces])
        if not by_agent:
            raise InputError("there is no agent to act: the observations are an empty dict")
        rows = len(jax.tree.leaves(by_agent)[0])

        def nothing(part: ArraySpace) -> np.ndarray:
            return np.zeros((rows, *part.shape), part.dtype)

        if status is None:
            status = np.tile([ACTING if x in by_agent else GONE for x in self.agents], (rows, 1))
        whole = {
            agent: by_agent[agent] if agent in by_agent else map_space(nothing, space)
            for agent, space in (self.observation_spaces | self.world_spaces).items()
        }
        world = {name: whole[name] for name in self.world_spaces}
        return {GROUPS: self.stack(whole), STATUS: status.astype(np.int32)} | world

    def assert_action(self, action: PyTree, rows: int) -> None:
        for name, group in self.groups.items():
            chex.assert_shape(action[name], (rows, len(group.agents), *group.spec.action_shape))

    def to_env_action(self, action: PyTree) -> Any:
        """Maps a learner's `[batch, member, ...]` actions to the environment's, by agent."""
        return self.unstack(
            {name: group.spec.to_env_action(action[name]) for name, group in self.groups.items()}
        )

    def _rebuilt(self, observation_spaces: Mapping[str, Any], limit: int | None) -> Self:
        return type(self)(
            observation_spaces,
            self.action_spaces,
            limit,
            state_space=self.state_space,
            team_reward=self.team_reward,
        )


def _role(agent: str) -> str:
    return re.sub(r"[-_ ]?\d+$", "", agent) or "agent"


def _spec_of(agent: str, observations: Any, actions: Any) -> EnvSpec:
    try:
        return EnvSpec(observations, actions)
    except InputError as error:
        raise InputError(f"agent {agent}: {error}") from None


def _stack_members(*leaves: Any) -> Any:
    is_on_host = all(isinstance(leaf, np.ndarray) for leaf in leaves)
    return (np if is_on_host else jnp).stack(leaves, axis=1)


def _stacked(space: Space, count: int) -> Space:
    if isinstance(space, Dict):
        return Dict({name: _stacked(part, count) for name, part in space.spaces.items()})
    if isinstance(space, Tuple):
        return Tuple(_stacked(part, count) for part in space.spaces)
    shape = (count, *space.shape)
    if isinstance(space, Box):
        return Box(space.low, space.high, shape, space.dtype)
    if isinstance(space, MultiBinary):
        return MultiBinary(shape)
    return MultiDiscrete(np.broadcast_to(space.high - space.low + 1, shape), space.low)
