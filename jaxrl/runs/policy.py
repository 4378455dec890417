"""A trained agent as a plain function for any environment loop."""

from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxrl.agents.base import Agent, AgentState
from jaxrl.core.errors import InputError
from jaxrl.core.types import PyTree


class Policy:
    """Maps observations, as the environment gives them, to noise-free actions, as it takes them."""

    def __init__(self, agent: Agent[Any], state: AgentState) -> None:
        self.agent, self.state = agent, state
        self._carry: PyTree = None
        self._rows: int | None = None

        def act(state: AgentState, obs: jax.Array, carry: PyTree) -> tuple[jax.Array, PyTree]:
            action, _, carry = agent.act(state, obs, carry, jax.random.key(0), explore=False)
            return state.spec.to_env_action(action), carry

        self._act = jax.jit(act)

    def __call__(self, obs: ArrayLike) -> Any:
        """Takes one observation or a batch, and returns one NumPy action or a batch."""
        space = self.state.spec.observation_space
        obs = np.asarray(obs, space.dtype)
        is_single = obs.shape == space.shape
        if not is_single and obs.shape[1:] != space.shape:
            raise InputError(
                f"the policy takes an observation of shape {space.shape} or a batch of them, "
                f"not the shape {obs.shape}"
            )
        batch = obs[None] if is_single else obs
        if self._rows != len(batch):
            self._rows, self._carry = len(batch), self.agent.init_carry(len(batch), self.state.spec)
        action, self._carry = self._act(self.state, batch, self._carry)
        return np.array(action)[0] if is_single else np.array(action)

    def reset(self) -> None:
        """Forgets the episode so far. It matters only for agents that remember it."""
        self._rows = None
