"""Two trained learners, each of which plays some of an environment's agents."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from jaxrl.agents.base import Agent
from jaxrl.agents.state import AgentState
from jaxrl.core.errors import InputError
from jaxrl.core.multi_agent import MultiAgentSpec
from jaxrl.core.settings import static, traced
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, Metrics, PyTree
from jaxrl.ops.trees import select

_ONLY_PLAYS = "a match of two runs only plays; it does not learn"


class MatchState(AgentState):
    """The states of both sides."""

    spec: MultiAgentSpec = struct.field(pytree_node=False)
    sides: tuple[AgentState, AgentState]


class Match(Agent[MatchState]):
    """Both sides act for all agents, and each agent takes its own side's action."""

    plays_several: ClassVar[bool] = True
    takes_mixed_actions: ClassVar[bool] = True

    home: Agent[Any] = traced(None, "Plays all other agents.")
    guest: Agent[Any] = traced(None, "Plays the `guests`.")
    guests: tuple[str, ...] = static((), "Names of agents.")

    def init(self, key: Key, spec: EnvSpec) -> MatchState:
        raise InputError(_ONLY_PLAYS)

    def init_carry(self, num_envs: int, spec: EnvSpec | None = None) -> PyTree:
        return self.home.init_carry(num_envs, spec), self.guest.init_carry(num_envs, spec)

    def act(
        self,
        state: MatchState,
        obs: PyTree,
        carry: PyTree,
        key: Key,
        *,
        step: ArrayLike | None = None,
        explore: bool = True,
    ) -> tuple[PyTree, PyTree, PyTree]:
        (home, _, home_carry), (guest, _, guest_carry) = (
            agent.act(agent_state, obs, carried, key, step=step, explore=explore)
            for agent, agent_state, carried, key in zip(
                (self.home, self.guest), state.sides, carry, jax.random.split(key), strict=True
            )
        )
        action = {
            name: select(jnp.asarray(np.isin([group.agents], self.guests)), guest[name], home[name])
            for name, group in state.spec.groups.items()
        }
        return action, (), (home_carry, guest_carry)

    def update(
        self, state: MatchState, batch: PyTree, key: Key, *, step: ArrayLike | None = None
    ) -> tuple[MatchState, Metrics]:
        raise InputError(_ONLY_PLAYS)
