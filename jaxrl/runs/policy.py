"""A trained agent as a plain function for any environment loop."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.agents.base import Agent, AgentState
from jaxrl.core.errors import InputError
from jaxrl.core.spaces import ArraySpace, Box, Dict, map_space, zeros
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import ACTION_MASK, PRIVILEGED, PyTree
from jaxrl.envs.host.arrays import flat_mask, mask_size, with_mask
from jaxrl.networks.inputs import without_privileged


class Policy:
    """Maps observations, as the environment gives them, to noise-free actions, as it takes them."""

    def __init__(self, agent: Agent[Any], state: AgentState) -> None:
        self.agent, self.state = agent, state
        self._carry: PyTree = None
        self._rows: int | None = None

        def act(state: AgentState, obs: PyTree, carry: PyTree) -> tuple[jax.Array, PyTree]:
            action, _, carry = agent.act(state, obs, carry, jax.random.key(0), explore=False)
            return state.spec.to_env_action(action), carry

        self._act = jax.jit(act)

    def __call__(self, obs: Any, *, action_mask: Any = None) -> Any:
        """Takes one observation or a batch, and returns one NumPy action or a batch.

        Args:
            obs: A `privileged_state` may be left out of it.
            action_mask: For an environment that gives its mask beside the observation.
        """
        spec = self.state.spec
        if action_mask is not None:
            obs = with_mask(obs, _read_mask(spec, action_mask))
        elif spec.has_part(ACTION_MASK) and not (isinstance(obs, Mapping) and ACTION_MASK in obs):
            raise InputError(
                "the policy was trained with a mask: call policy(obs, action_mask=...)"
            )
        batch, leading = _as_batch(spec, obs)
        if self._rows != (rows := math.prod(leading)):
            self._rows, self._carry = rows, self.agent.init_carry(rows, spec)
        action, self._carry = self._act(self.state, batch, self._carry)
        is_box = isinstance(spec.action_space, Box)
        return np.array(action) if leading else np.array(action)[(0, ...) if is_box else 0]

    def reset(self) -> None:
        """Forgets the episode so far. It matters only for agents that remember it."""
        self._rows = None


def _read_mask(spec: EnvSpec, mask: Any) -> np.ndarray:
    if not spec.has_part(ACTION_MASK):
        raise InputError("the policy was trained without an action_mask, so it takes none")
    return flat_mask(mask, mask_size(spec)) if isinstance(mask, tuple) else np.not_equal(mask, 0)


def _as_batch(spec: EnvSpec, obs: Any) -> tuple[PyTree, tuple[int, ...]]:
    """`[batch, ...]` arrays, and the leading axes that they came with."""
    space, leading = spec.observation_space, []
    if isinstance(space, Dict) and spec.has_part(PRIVILEGED):
        space = Dict(without_privileged(space.spaces))

    def read(part: ArraySpace, value: Any) -> np.ndarray:
        array = np.asarray(value, part.dtype)
        leading.append(() if array.shape == part.shape else array.shape[:1])
        if array.shape != leading[0] + part.shape:
            raise InputError(
                f"the policy takes an observation of shape {part.shape} or a batch of them, "
                f"not the shape {array.shape}"
            )
        return array if leading[0] else array[None]

    batch = map_space(read, space, obs)
    if space is not spec.observation_space:
        batch = zeros(spec.observation_space, math.prod(leading[0])) | batch
    return batch, leading[0]
