"""The one network of DQN and PQN, from an observation to a value for each action.

Where an action is several choices, each combination of them has a value.
"""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents.base import Agent
from jaxrl.core.actions import choice_counts, ravel, unravel
from jaxrl.core.errors import InputError
from jaxrl.core.spaces import Box, Discrete
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, PyTree
from jaxrl.networks.calls import init_network
from jaxrl.networks.inputs import without_privileged

_MOST_COMBINATIONS = 4096


def check_no_actor(agent: Agent[Any]) -> None:
    """Refuses an `actor`, which would go unused."""
    if agent.actor is not None:
        raise InputError(f"{type(agent).__name__} has no actor; pass your Q network as critic")


def q_network(agent: Agent[Any], spec: EnvSpec) -> nn.Module:
    """The agent's `critic`, or else the default network."""
    return agent.make_network(spec, _count_actions(agent, spec), is_critic=True)


def init_q_network(agent: Agent[Any], key: Key, spec: EnvSpec) -> PyTree:
    """The parameters of the Q network."""
    agent.check_spec(spec)
    obs = without_privileged(spec.example_obs(2))
    size = _count_actions(agent, spec)
    return init_network(q_network(agent, spec), key, obs, size=size, role="critic")


def allowed_outputs(spec: EnvSpec, obs: PyTree) -> jax.Array | None:
    """`[batch, n]` flags of the Q values whose actions are allowed, if observations have a mask."""
    mask = spec.action_mask(obs)
    if mask is None or not spec.action_shape:
        return mask
    allowed = jnp.ones((len(mask), 1), bool)
    ends = np.cumsum(choice_counts(spec.flat_action_space))
    for flags in jnp.split(mask, ends[:-1], axis=1):
        # As for PPO, flags that allow nothing are ignored, and the other choices' still hold.
        flags |= ~flags.any(axis=1, keepdims=True)
        allowed = (allowed[:, :, None] & flags[:, None, :]).reshape(len(mask), -1)
    return allowed


def action_at(spec: EnvSpec, index: jax.Array) -> jax.Array:
    """The actions of the Q values at `[batch]` indices."""
    return unravel(index, choice_counts(spec.flat_action_space)) if spec.action_shape else index


def index_of(spec: EnvSpec, action: jax.Array) -> Any:
    """The inverse of `action_at`."""
    return ravel(action, choice_counts(spec.flat_action_space)) if spec.action_shape else action


def _count_actions(agent: Agent[Any], spec: EnvSpec) -> int:
    name, space = type(agent).__name__, spec.flat_action_space
    if isinstance(space, Box):
        raise InputError(
            f"{name} needs Discrete actions, but the environment's are {spec.action_space}; "
            "use sac, td3 or ppo"
        )
    count = math.prod(choice_counts(space))
    if count > _MOST_COMBINATIONS and not isinstance(space, Discrete):
        raise InputError(
            f"{name} takes at most {_MOST_COMBINATIONS:,} combinations of choices, and "
            f"{spec.action_space} has more; use ppo"
        )
    return count
