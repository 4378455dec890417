"""What the learners for several agents share."""

from typing import ClassVar

import chex
import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.agents.base import State
from jaxrl.agents.off_policy import OffPolicyAgent
from jaxrl.agents.state import AgentState
from jaxrl.core.counters import Clock
from jaxrl.core.errors import InputError
from jaxrl.core.multi_agent import MultiAgentSpec
from jaxrl.core.spec import EnvSpec


class MultiAgentState(AgentState):
    """What the states of the learners for several agents start with."""

    spec: MultiAgentSpec = struct.field(pytree_node=False)
    updates: Clock


class MultiAgent(OffPolicyAgent[State]):
    """Takes observations from `MultiAgentSpec.stack_obs`, and gives actions as `stack` does."""

    plays_several: ClassVar[bool] = True

    def _multi_agent_spec(self, spec: EnvSpec | None) -> MultiAgentSpec:
        if spec is None:
            raise InputError("the carry depends on the agents: call init_carry(num_envs, env.spec)")
        self.check_spec(spec)
        assert isinstance(spec, MultiAgentSpec)
        return spec


def mean_where(counts: jax.Array, values: jax.Array) -> jax.Array:
    """The mean over `[batch]`. Rows that do not count add 0, so that replicas' means average."""
    chex.assert_equal_shape([counts, values])
    return jnp.where(counts, values, 0.0).mean()
