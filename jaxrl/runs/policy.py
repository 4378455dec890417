"""A trained agent as a plain function, with the statistics of its normalising wrappers."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents.add_ons.standardizing import with_standardizing
from jaxrl.agents.base import Agent
from jaxrl.agents.state import AgentState
from jaxrl.core.errors import InputError
from jaxrl.core.multi_agent import MultiAgentSpec
from jaxrl.core.observations import cast_exactly, check_choices
from jaxrl.core.spaces import ArraySpace, Box, Dict, map_space, zeros
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import ACTION_MASK, PRIVILEGED, Key, PyTree
from jaxrl.envs.families import AnyEnv
from jaxrl.envs.host.arrays import flat_mask, mask_parts, mask_size, with_mask
from jaxrl.envs.host.normalizers import OBSERVATIONS, Statistics
from jaxrl.envs.traits import traits
from jaxrl.networks.inputs import without_privileged
from jaxrl.ops.trees import select


class Policy:
    """Maps the environment's observations to actions in the environment's action space.

    It works under `jit`, `vmap`, `scan` and `grad`, unless the agent has a carry, as a recurrent
    one does. Then it keeps the carry between calls, until `reset` or a batch of another size.
    """

    def __init__(self, agent: Agent[Any], state: AgentState) -> None:
        self.agent = agent
        self.state = state
        self._carry: PyTree = None
        self._rows: int | None = None
        # By `explore`: whether `act` changes the carry. Tracing fills it in.
        self._remembers: dict[bool, bool] = {}

        def act(state: AgentState, obs: PyTree, carry: PyTree, key: Key | None) -> tuple[Any, Any]:
            explore = key is not None
            key = jax.random.key(0) if key is None else key
            action, _, after = agent.act(state, obs, carry, key, explore=explore)
            pairs = zip(jax.tree.leaves(carry), jax.tree.leaves(after), strict=True)
            self._remembers[explore] = any(old is not new for old, new in pairs)
            return state.spec.to_env_action(action), after

        self._act = jax.jit(act)
        self._init_carry = jax.jit(
            lambda rows: agent.init_carry(rows, state.spec), static_argnums=0
        )

    def __call__(self, obs: Any, key: Key | None = None, *, action_mask: Any = None) -> Any:
        """Takes one observation or a batch, and returns one action or a batch.

        Actions are NumPy arrays, except under a JAX transform, in dicts and tuples if their space
        has any. With several agents, the arguments and the result are dicts keyed by the agents
        that are still in the episode.

        Args:
            obs: The observation, which may omit its `privileged_state`.
            key: A PRNG key to sample the action as in training. Without one, it is deterministic.
            action_mask: The legal actions, if the environment gives them outside the observation.
        """
        spec = self.state.spec
        if isinstance(spec, MultiAgentSpec):
            return self._for_several(spec, obs, action_mask, key)
        batch, leading = _as_batch(spec, _with_own_mask(spec, obs, action_mask))
        return _as_given(spec, self._step(batch, leading, key), leading)

    def reset(self, done: Any = None) -> None:
        """Resets the carry, such as a recurrent state. It does nothing for stateless agents.

        Args:
            done: `[env]` flags of the environments to reset in a batch. Default: all.
        """
        if done is None or self._rows is None:
            self._rows = None
            return
        flags = np.atleast_1d(np.asarray(done, bool))
        if flags.shape != (self._rows,):
            raise InputError(f"reset takes {self._rows} flags, one for each row of the last call")
        if flags.any():
            self._carry = select(jnp.asarray(flags), self._init_carry(self._rows), self._carry)

    def _step(self, batch: PyTree, leading: tuple[int, ...], key: Key | None) -> PyTree:
        rows = math.prod(leading)
        carry = self._carry if rows == self._rows else self._init_carry(rows)
        action, carry = self._act(self.state, batch, carry, key)
        if not _is_traced((action, carry)):
            self._rows = rows
            self._carry = carry
        elif self._remembers[key is not None]:
            raise InputError(
                "the agent carries a state from step to step, such as a memory or OU noise, which "
                "a policy cannot keep under a JAX transform; call agent.act, and pass its carry on"
            )
        return action

    def _for_several(
        self, spec: MultiAgentSpec, obs: Any, masks: Any, key: Key | None
    ) -> dict[Any, Any]:
        if not (isinstance(obs, Mapping) and isinstance(masks, Mapping | None)):
            raise InputError(f"the policy takes dicts by agent, with keys of {list(spec.agents)}")
        obs = {agent: seen for agent, seen in obs.items() if agent not in spec.world_spaces}
        if not obs:
            return {}
        batches = {}
        leadings = set()
        for agent, seen in obs.items():
            agent_spec = spec.agent_spec(str(agent))
            seen = _with_own_mask(agent_spec, seen, masks.get(agent) if masks else None)
            batches[str(agent)], leading = _as_batch(agent_spec, seen)
            leadings.add(leading)
        if len(leadings) > 1:
            raise InputError("the policy takes one observation of each agent, or equal batches")
        action = self._step(spec.stack_obs(batches), leading, key)
        return {x: _as_given(spec.agent_spec(str(x)), action[str(x)], leading) for x in obs}


def _is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _as_given(spec: EnvSpec, action: PyTree, leading: tuple[int, ...]) -> PyTree:
    """The batch of actions, or a single action for a single observation."""

    def convert(space: ArraySpace, part: jax.Array) -> Any:
        array: Any = part if _is_traced(part) else np.array(part)
        if leading:
            return array
        return array[0, ...] if isinstance(space, Box) else array[0]

    return map_space(convert, spec.action_space, action)


def _with_own_mask(spec: EnvSpec, obs: Any, mask: Any) -> Any:
    if mask is not None:
        return with_mask(obs, _read_mask(spec, mask))
    if spec.has_part(ACTION_MASK) and not (isinstance(obs, Mapping) and ACTION_MASK in obs):
        raise InputError("the policy was trained with a mask: call policy(obs, action_mask=...)")
    return obs


def _read_mask(spec: EnvSpec, mask: Any) -> Any:
    if not spec.has_part(ACTION_MASK):
        raise InputError("the policy was trained without an action_mask, so it takes none")
    if not isinstance(mask, Mapping | tuple):
        return mask != 0 if _is_traced(mask) else np.not_equal(mask, 0)
    if _is_traced(mask):
        return jnp.concatenate(mask_parts(mask), axis=-1) != 0
    return flat_mask(mask, mask_size(spec))


def _as_batch(spec: EnvSpec, obs: Any) -> tuple[PyTree, tuple[int, ...]]:
    """The observation as `[batch, ...]` arrays, and its original leading axes."""
    space, leading = spec.observation_space, []
    if isinstance(space, Dict) and spec.has_part(PRIVILEGED):
        space = Dict(without_privileged(space.spaces))

    def read(part: ArraySpace, value: Any) -> Any:
        array: Any = (
            jnp.asarray(value, part.dtype) if _is_traced(value) else cast_exactly(part, value)
        )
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
        if not _is_traced(batch):
            check_choices(space, batch)
    except ValueError as error:
        raise InputError(str(error)) from None
    if space is not spec.observation_space:
        batch = zeros(spec.observation_space, math.prod(leading[0])) | batch
    return batch, leading[0]


def standardizing(
    agent: Agent[Any],
    state: AgentState,
    statistics: Statistics,
    how: dict[str, float | None] | None,
) -> tuple[Agent[Any], AgentState]:
    """The agent and state with `NormalizeObservation`'s statistics built in, if it has any."""
    if OBSERVATIONS not in statistics:
        return agent, state
    if how is None:
        warnings.warn(
            "wrappers may change what NormalizeObservation gives, so the policy cannot apply its "
            "statistics, and takes normalised observations; train with that wrapper outermost",
            stacklevel=3,
        )
        return agent, state
    warnings.warn(
        "the policy applies the statistics of NormalizeObservation itself, so give it "
        "observations from the environment without that wrapper",
        stacklevel=3,
    )
    moments = statistics[OBSERVATIONS]
    std = np.sqrt(np.array(moments["var"]) + how["epsilon"])
    return with_standardizing(agent, state, moments["mean"], std, how["clip"])


def check_normalizers(statistics: Sequence[Statistics], env: AnyEnv, networks: str) -> None:
    """Refuses an environment that lacks the wrapper which `networks` were trained under."""
    was_wrapped = bool(statistics) and OBSERVATIONS in statistics[0]
    if was_wrapped and OBSERVATIONS not in traits(env).normalizers:
        raise InputError(
            f"{networks} were trained under NormalizeObservation; wrap this environment in it too"
        )
