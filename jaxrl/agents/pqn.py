"""Parallelised Q-learning."""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxrl.agents.base import Rate
from jaxrl.agents.on_policy import OnPolicyAgent, next_values, rollout_gae
from jaxrl.agents.parts.architecture import Architecture
from jaxrl.agents.parts.exploration import EpsilonSchedule, LastUpdate, epsilon_at, explore_choices
from jaxrl.agents.parts.learner import Learner, radam
from jaxrl.agents.parts.minibatches import dropout_keys, take_minibatch
from jaxrl.agents.parts.q_network import (
    action_at,
    allowed_outputs,
    check_no_actor,
    index_of,
    init_q_network,
    q_network,
)
from jaxrl.agents.state import AgentState
from jaxrl.core.settings import traced
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, Metrics, PyTree, Transition
from jaxrl.core.values import FRACTION, or_default
from jaxrl.networks.calls import call_network
from jaxrl.networks.inputs import without_privileged
from jaxrl.networks.modes import for_acting
from jaxrl.ops.distributions import Categorical, masked, pick
from jaxrl.ops.statistics import masked_losses
from jaxrl.ops.trees import merge_leading_axes


class PQNState(AgentState):
    """The state of PQN, whose one network is its `critic`."""

    critic: Learner
    last_update: LastUpdate


class QMinibatch(NamedTuple):
    """What PQN's loss gets: `[batch, ...]` rows of a rollout.

    Attributes:
        obs: The normalised observations.
        action: The action that was taken.
        target: The lambda-return.
        valid: False for the rows whose losses are ignored.
    """

    obs: PyTree
    action: jax.Array
    target: jax.Array
    valid: jax.Array


class PQN(EpsilonSchedule, OnPolicyAgent[PQNState]):
    """PQN (Gallici et al. 2024, arXiv:2407.04811), without replay buffer or target network.

    Q(s, a) regresses on G = r + discount * ((1 - lambda) * max Q(s', .) + lambda * G'), from the
    values that the rollout was collected with. LayerNorm keeps that stable. The optimiser is RAdam.
    """

    takes_fused_keys = True  # JAX's random bits, but faster on a CPU: see _platform/keys.py.

    learning_rate: Rate = 5e-4
    max_grad_norm: float | None = 10.0
    batch_size: int = 128
    update_every: int = 128
    epochs: int = 4
    hidden: tuple[int, ...] = (128, 128)
    layer_norm: bool = True
    epsilon_end: float = 0.05
    epsilon_decay: Literal["exponential", "linear"] = "linear"
    epsilon_steps: float = 50_000.0

    q_lambda: float = traced(0.65, "Lambda of the Q(lambda) returns.", FRACTION)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_no_actor(self)

    def init(self, key: Key, spec: EnvSpec) -> PQNState:
        """Initialises the network."""
        return PQNState(
            spec=spec,
            critic=self.init_learner(init_q_network(self, key, spec), is_critic=True),
            normalizer=self.init_normalizer(spec),
            last_update=LastUpdate(jnp.zeros((), jnp.float32)),
        )

    def act(
        self,
        state: PQNState,
        obs: PyTree,
        carry: PyTree,
        key: Key,
        *,
        step: ArrayLike | None = None,
        explore: bool = True,
    ) -> tuple[jax.Array, PyTree, PyTree]:
        """Acts greedily or explores, among the allowed actions. The extras' `value` is max Q."""
        q_values = self.q_values(for_acting(state, key, explore=explore), obs)
        mask = allowed_outputs(state.spec, obs)
        allowed = masked(q_values, mask)
        extras = {"value": allowed.max(axis=1)}
        if explore:
            epsilon = epsilon_at(self, or_default(step, state.last_update.step))
            index = explore_choices(self, q_values, key, epsilon, mask)
        else:
            index = Categorical(allowed).mode()
        return action_at(state.spec, index), extras, carry

    def update(
        self, state: PQNState, batch: Transition, key: Key, *, step: ArrayLike | None = None
    ) -> tuple[PQNState, Metrics]:
        """Learns from one `[time, env]` rollout. Without `step`, it counts the rollouts' steps."""
        rollout = self.prepare(state, batch)
        exploring = for_acting(state, self.replica_key(key), explore=True)
        target = self.lambda_returns(exploring, rollout)
        rows = merge_leading_axes(QMinibatch(rollout.obs, rollout.action, target, rollout.valid))
        time, num_envs = rollout.valid.shape
        indices = self.make_minibatches(time).indices(self.replica_key(key), time, num_envs)

        def descend(critic: Learner, inputs: tuple[PyTree, ...]) -> tuple[Learner, Metrics]:
            index, key = inputs
            minibatch = take_minibatch(rows, index, critic.params)

            def loss(params: PyTree) -> tuple[jax.Array, Metrics]:
                per_row, metrics = self.critic_loss(params, state, minibatch)
                means = masked_losses(metrics | {"critic_loss": per_row}, minibatch.valid)
                return means["critic_loss"], means

            return self.minimize(loss, critic, step, is_critic=True, key=key)

        keys = dropout_keys(state.critic.params, key, len(indices))
        critic, metrics = jax.lax.scan(descend, state.critic, (indices, keys))

        counted = state.last_update.step + len(indices) // self.epochs * self.batch_size
        now = jnp.asarray(or_default(step, counted), jnp.float32)
        metrics = jax.tree.map(jnp.mean, metrics)
        if self.exploration == "epsilon_greedy":
            metrics["epsilon"] = epsilon_at(self, now)
        return state.replace(critic=critic, last_update=LastUpdate(now)), metrics

    def lambda_returns(self, state: PQNState, rollout: Transition) -> jax.Array:
        """The `[time, env]` targets of a normalised rollout: GAE's, with V(s) = max Q(s, .)."""

        def greedy_value(obs: PyTree) -> jax.Array:
            q_values = self.apply_critic(state, state.critic.params, obs)
            return masked(q_values, allowed_outputs(state.spec, obs)).max(axis=1)

        value: jax.Array = rollout.extras["value"]
        next_value = next_values(rollout, value, greedy_value)
        return value + rollout_gae(rollout, value, next_value, self.gamma, self.q_lambda)

    def critic_loss(
        self, params: PyTree, state: PQNState, batch: QMinibatch
    ) -> tuple[jax.Array, Metrics]:
        """The `[batch]` losses (Q(s, a) - G)^2 / 2 under `params`, and `[batch]` metrics."""
        q_values = self.apply_critic(state, params, batch.obs)
        q_value = pick(q_values, index_of(state.spec, batch.action))
        return optax.l2_loss(q_value, batch.target), {"q_value": q_value}

    def apply_critic(self, state: PQNState, params: PyTree, obs: PyTree) -> jax.Array:
        """For a loss: the `[batch, n]` Q values of normalised observations."""
        return call_network(q_network(self, state.spec), params, without_privileged(obs))

    def q_values(self, state: PQNState, obs: PyTree) -> jax.Array:
        """The `[batch, n]` values of raw observations, masked actions included."""
        return self.apply_critic(state, state.critic.params, state.see(obs))

    def make_architecture(self, *, is_critic: bool = False) -> Architecture:
        """PQN's LayerNorm applies to its convolutions too."""
        architecture = super().make_architecture(is_critic=is_critic)
        layer_norm = or_default(self.critic_layer_norm, self.layer_norm)
        vision = dataclasses.replace(architecture.vision, layer_norm=layer_norm)
        return dataclasses.replace(architecture, vision=vision)

    def _default_transform(self, learning_rate: ArrayLike) -> optax.GradientTransformation:
        return radam(learning_rate, self.adam_epsilon)
