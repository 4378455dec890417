"""A policy as a pure function of one observation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.multi_agent import ACTING, GONE, MultiAgentSpec
from jaxrl.core.spaces import Dict, Space, zeros
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import PRIVILEGED, PyTree
from jaxrl.networks.inputs import without_privileged
from jaxrl.ops.tracing import used_inputs
from jaxrl.runs.policy import Policy
from jaxrl.runs.run import Run


def single_policy(source: Any) -> Policy:
    """`exported_policy`, checked to be a single agent's and not recurrent."""
    policy = exported_policy(source)
    if agents := policy.state.spec.agents:
        raise InputError(
            f"this takes a single agent's policy, not that of {', '.join(agents)}, which only "
            "onnx can hold"
        )
    if remembers(policy):
        raise InputError(
            "the policy is recurrent, so it is not a function of one observation; only onnx can "
            "hold it"
        )
    return policy


def exported_policy(source: Any) -> Policy:
    """A `Policy`, or the policy of a run's first seed, without a reduced matmul precision."""
    policy = source.policy() if isinstance(source, Run) else source
    if not isinstance(policy, Policy):
        raise InputError(f"pass a run or its policy(), not a {type(source).__name__}")
    if policy.agent.matmul_precision is None:
        return policy
    # The formats have float32 only, as the parameters do.
    return Policy(policy.agent.replace(matmul_precision=None), policy.state)


def seen_space(spec: EnvSpec) -> Space:
    """The observation space without its privileged part; for several agents, a dict of spaces."""
    if isinstance(spec, MultiAgentSpec):
        return Dict({agent: seen_space(spec.agent_spec(agent)) for agent in spec.agents})
    space = spec.observation_space
    return Dict(without_privileged(space.spaces)) if isinstance(space, Dict) else space


def agent_action(policy: Policy, obs: PyTree) -> jax.Array:
    """The deterministic action, in [-1, 1] or 0..n-1, for one observation from `seen_space`."""
    return jnp.squeeze(_act(policy, obs)[0], 0)


def env_action(policy: Policy, obs: PyTree, acting: jax.Array | None = None) -> PyTree:
    """The deterministic action, in the environment's own space.

    For several agents, observations and actions are dicts, and `acting` masks inactive agents.
    """
    spec = policy.state.spec
    if not spec.agents:
        return spec.to_env_action(agent_action(policy, obs))
    action = spec.to_env_action(_act(policy, obs, acting=acting)[0])
    return jax.tree.map(lambda batched: jnp.squeeze(batched, 0), action)


def _act(
    policy: Policy, obs: PyTree, carry: PyTree = None, acting: jax.Array | None = None
) -> tuple[PyTree, PyTree]:
    batch = _as_batch(policy.state.spec, obs, acting)
    carry = policy.agent.init_carry(1, policy.state.spec) if carry is None else carry
    action, _, carry = policy.agent.act(
        policy.state, batch, carry, jax.random.key(0), explore=False
    )
    return action, carry


def _as_batch(spec: EnvSpec, obs: PyTree, acting: jax.Array | None = None) -> PyTree:
    if isinstance(spec, MultiAgentSpec):
        by_agent = {x: _as_batch(spec.agent_spec(x), obs[x]) for x in spec.agents}
        status = None if acting is None else jnp.where(acting, ACTING, GONE)[None]
        return spec.stack_obs(by_agent, status)
    batch = jax.tree.map(lambda part: part[None], obs)
    return spec.example_obs(1) | batch if spec.has_part(PRIVILEGED) else batch


def remembers(policy: Policy) -> bool:
    """Whether the deterministic action depends on the carry: true for an RNN, not for OU noise."""
    spec = policy.state.spec
    carry = policy.agent.init_carry(1, spec)
    if not jax.tree.leaves(carry):
        return False
    obs = zeros(seen_space(spec))
    used, _ = used_inputs(lambda carry, obs: _act(policy, obs, carry)[0], carry, obs)
    return any(jax.tree.leaves(used))


class RecurrentStep:
    """A recurrent policy, as a function of one observation and one flat hidden state of floats.

    The hidden state holds the parts of the carry that deterministic acting changes, so none of a
    critic's. It stores their difference from the initial carry, so that zeros start any policy.

    Attributes:
        size: The length of the hidden state.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        spec = policy.state.spec
        self._start, self._structure = jax.tree.flatten(policy.agent.init_carry(1, spec))
        self._changed: list[int] = []

        def find_changed(leaves: list[jax.Array], obs: PyTree) -> None:
            after = self._act(obs, leaves)[1]
            self._changed = [i for i, leaf in enumerate(leaves) if after[i] is not leaf]

        jax.eval_shape(find_changed, self._start, zeros(seen_space(spec)))
        self.size = sum(self._start[index].size for index in self._changed)

    def __call__(self, obs: PyTree, hidden: jax.Array) -> tuple[PyTree, jax.Array]:
        """The action in the environment's own space, and the next hidden state."""
        leaves = list(self._start)
        ends = np.cumsum([leaves[index].size for index in self._changed])
        for index, part in zip(self._changed, jnp.split(hidden, ends[:-1]), strict=True):
            start = self._start[index]
            leaves[index] = start + part.reshape(start.shape).astype(start.dtype)
        action, after = self._act(obs, leaves)
        parts = [(after[i] - self._start[i]).ravel().astype(jnp.float32) for i in self._changed]
        action = self._policy.state.spec.to_env_action(action)
        return jax.tree.map(lambda rows: jnp.squeeze(rows, 0), action), jnp.concatenate(parts)

    def _act(self, obs: PyTree, leaves: list[jax.Array]) -> tuple[PyTree, list[jax.Array]]:
        action, carry = _act(self._policy, obs, jax.tree.unflatten(self._structure, leaves))
        return action, jax.tree.leaves(carry)
