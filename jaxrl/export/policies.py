"""A policy as a pure function of one observation."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core.errors import InputError
from jaxrl.core.spaces import Dict, Space, zeros
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import PRIVILEGED, PyTree
from jaxrl.export.graph import Graph
from jaxrl.networks.inputs import without_privileged
from jaxrl.runs.policy import Policy
from jaxrl.runs.run import Run


def single_policy(source: Any) -> Policy:
    """A single agent's policy without a memory, or that of a run's first seed."""
    policy = source.policy() if isinstance(source, Run) else source
    if not isinstance(policy, Policy):
        raise InputError(f"pass a run or its policy(), not a {type(source).__name__}")
    if agents := policy.state.spec.agents:
        raise InputError(f"this takes a single agent's policy, not that of {', '.join(agents)}")
    if _remembers(policy):
        raise InputError("the policy remembers the episode, so it is no function of an observation")
    if policy.agent.matmul_precision is None:
        return policy
    # The formats have float32 only, as the parameters do.
    return Policy(policy.agent.replace(matmul_precision=None), policy.state)


def seen_space(spec: EnvSpec) -> Space:
    """What a policy needs of an observation."""
    space = spec.observation_space
    return Dict(without_privileged(space.spaces)) if isinstance(space, Dict) else space


def agent_action(policy: Policy, obs: PyTree, carry: PyTree = None) -> jax.Array:
    """The noise-free action, in [-1, 1] or 0..n-1, for one observation from `seen_space`."""
    spec, batch = policy.state.spec, jax.tree.map(lambda part: part[None], obs)
    if spec.has_part(PRIVILEGED):
        batch = zeros(spec.observation_space, 1) | batch
    carry = policy.agent.init_carry(1, spec) if carry is None else carry
    action, _, _ = policy.agent.act(policy.state, batch, carry, jax.random.key(0), explore=False)
    return jnp.squeeze(action, 0)


def env_action(policy: Policy, obs: PyTree) -> jax.Array:
    """`agent_action` in the environment's own space."""
    return policy.state.spec.to_env_action(agent_action(policy, obs))


def _remembers(policy: Policy) -> bool:
    """A carry may serve exploration only, as OU noise does."""
    spec = policy.state.spec
    if not (leaves := jax.tree.leaves(carry := policy.agent.init_carry(1, spec))):
        return False
    examples = carry, zeros(seen_space(spec))
    graph = Graph(lambda carry, obs: agent_action(policy, obs, carry), examples)
    return any(map(graph.needs, graph.inputs[: len(leaves)]))
