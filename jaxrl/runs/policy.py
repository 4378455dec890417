"""A trained agent as a plain function for any environment loop."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.agents.base import Agent
from jaxrl.agents.state import AgentState
from jaxrl.core.errors import InputError
from jaxrl.core.multi_agent import MultiAgentSpec
from jaxrl.core.observations import cast_exactly, check_choices
from jaxrl.core.spaces import ArraySpace, Box, Dict, map_space, zeros
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import ACTION_MASK, PRIVILEGED, PyTree
from jaxrl.envs.host.masks import flat_mask, mask_size, with_mask
from jaxrl.networks.inputs import without_privileged


class Policy:
    """Maps observations, as the environment gives them, to noise-free actions, as it takes them."""

    def __init__(self, agent: Agent[Any], state: AgentState) -> None:
        self.agent, self.state = agent, state
        self._carry: PyTree = None
        self._rows: int | None = None

        def act(state: AgentState, obs: PyTree, carry: PyTree) -> tuple[PyTree, PyTree]:
            action, _, carry = agent.act(state, obs, carry, jax.random.key(0), explore=False)
            return state.spec.to_env_action(action), carry

        self._act = jax.jit(act)

    def __call__(self, obs: Any, *, action_mask: Any = None) -> Any:
        """Takes one observation or a batch, and returns one NumPy action or a batch.

        With several agents, the arguments and the result are dicts of those who are left.

        Args:
            obs: A `privileged_state` may be left out of it.
            action_mask: For an environment that gives its mask beside the observation.
        """
        spec = self.state.spec
        if isinstance(spec, MultiAgentSpec):
            return self._for_several(spec, obs, action_mask)
        batch, leading = _as_batch(spec, _with_own_mask(spec, obs, action_mask))
        return _as_given(spec, self._step(batch, leading), leading)

    def reset(self) -> None:
        """Forgets the episode so far. It matters only for agents that remember it."""
        self._rows = None

    def _step(self, batch: PyTree, leading: tuple[int, ...]) -> PyTree:
        if self._rows != (rows := math.prod(leading)):
            self._rows, self._carry = rows, self.agent.init_carry(rows, self.state.spec)
        action, self._carry = self._act(self.state, batch, self._carry)
        return action

    def _for_several(self, spec: MultiAgentSpec, obs: Any, masks: Any) -> dict[Any, Any]:
        if not (isinstance(obs, Mapping) and isinstance(masks, Mapping | None)):
            raise InputError(f"the policy takes dicts by agent, with keys of {list(spec.agents)}")
        if not obs:
            return {}
        batches, leadings = {}, set()
        for agent, seen in obs.items():
            own = spec.agent_spec(str(agent))
            seen = _with_own_mask(own, seen, masks.get(agent) if masks else None)
            batches[str(agent)], leading = _as_batch(own, seen)
            leadings.add(leading)
        if len(leadings) > 1:
            raise InputError("the policy takes one observation of each agent, or equal batches")
        action = self._step(spec.stack_obs(batches), leading)
        return {x: _as_given(spec.agent_spec(str(x)), action[str(x)], leading) for x in obs}


def _as_given(spec: EnvSpec, action: jax.Array, leading: tuple[int, ...]) -> Any:
    """A batch, or a single action where there was a single observation."""
    is_box = isinstance(spec.action_space, Box)
    return np.array(action) if leading else np.array(action)[(0, ...) if is_box else 0]


def _with_own_mask(spec: EnvSpec, obs: Any, mask: Any) -> Any:
    if mask is not None:
        return with_mask(obs, _read_mask(spec, mask))
    if spec.has_part(ACTION_MASK) and not (isinstance(obs, Mapping) and ACTION_MASK in obs):
        raise InputError("the policy was trained with a mask: call policy(obs, action_mask=...)")
    return obs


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
        array = cast_exactly(part, value)
        if array.shape == () and part.size == 1:
            array = array.reshape(part.shape)
        leading.append(() if array.shape == part.shape else array.shape[:1])
        if array.shape != leading[0] + part.shape:
            raise InputError(
                f"the policy takes an observation of shape {part.shape} or a batch of them, "
                f"not the shape {array.shape}"
            )
        return array if leading[0] else array[None]

    try:
        batch = map_space(read, space, obs)
        check_choices(space, batch)
    except ValueError as error:
        raise InputError(str(error)) from None
    if space is not spec.observation_space:
        batch = zeros(spec.observation_space, math.prod(leading[0])) | batch
    return batch, leading[0]
