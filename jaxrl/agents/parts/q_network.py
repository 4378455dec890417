"""The one network of DQN and PQN, from an observation to a value for each action."""

from typing import Any

import flax.linen as nn

from jaxrl.agents.base import Agent
from jaxrl.core.errors import InputError
from jaxrl.core.spaces import Box, Discrete
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, PyTree
from jaxrl.networks.calls import init_network
from jaxrl.networks.inputs import without_privileged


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


def _count_actions(agent: Agent[Any], spec: EnvSpec) -> int:
    space = spec.action_space
    if not isinstance(space, Discrete):
        others = "sac, td3 or ppo" if isinstance(space, Box) else "ppo"
        raise InputError(
            f"{type(agent).__name__} needs Discrete actions, but the environment's are {space}; "
            f"use {others}"
        )
    return space.n
