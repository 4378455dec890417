"""The deterministic actor and its critics: all that DDPG and TD3 share."""

from typing import ClassVar, Literal

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl.agents.base import AgentState, OffPolicyAgent, or_default
from jaxrl.agents.learner import Learner, clip_gradients
from jaxrl.core.counters import Clock
from jaxrl.core.errors import InputError
from jaxrl.core.settings import static, traced
from jaxrl.core.spaces import Box, EnvSpec, zeros
from jaxrl.core.types import Batch, Key, Metrics, PyTree
from jaxrl.core.values import FRACTION, NON_NEGATIVE, POSITIVE
from jaxrl.networks.calls import call, init_network
from jaxrl.networks.mlp import MLP
from jaxrl.ops.noise import gaussian, linear_decay, ornstein_uhlenbeck
from jaxrl.ops.trees import polyak


def critic_loss(q_values: jax.Array, target: jax.Array) -> jax.Array:
    """Mean squared error of `[critic, batch]` values to `[batch]` targets, summed over critics."""
    chex.assert_shape(q_values, (None, *target.shape))
    return ((q_values - target[None]) ** 2).mean(axis=1).sum()


def actor_loss(q_values: jax.Array) -> jax.Array:
    """Minus the mean of `[batch]` values Q(s, mu(s)) (Silver et al. 2014)."""
    chex.assert_rank(q_values, 1)
    return -q_values.mean()


class DeterministicState(AgentState):
    """The state of DDPG and TD3. `critic.params` is a tuple with one entry per critic."""

    actor: Learner
    critic: Learner
    actor_target: PyTree
    critic_target: PyTree
    updates: Clock
    # Kept so that an update that leaves the actor alone can still report it.
    actor_loss: jax.Array


class DeterministicAgent(OffPolicyAgent[DeterministicState]):
    """A tanh actor that ascends a Q function, with target networks and additive exploration."""

    num_critics: ClassVar[int]

    noise: Literal["gaussian", "ou"] = static("gaussian", "Exploration noise process.")
    noise_scale: float | None = traced(
        None, "Its sigma. Default: 0.1, or 0.2 for OU.", NON_NEGATIVE
    )
    ou_theta: float = traced(0.15, "Share of OU noise that fades per step.", FRACTION)
    noise_decay: float = traced(
        0.0, "The noise's factor falls from 1 by this per update.", FRACTION
    )
    noise_floor: float = traced(0.1, "Where that factor stops falling.", FRACTION)
    random_warmup: bool = static(True, "Acts uniformly at random during the warm-up.")
    critic_weight_decay: float = traced(0.0, "L2 penalty on the critics.", NON_NEGATIVE)
    critic_max_grad_norm: float | None = traced(None, "Default: `max_grad_norm`.", POSITIVE)

    def init(self, key: Key, spec: EnvSpec) -> DeterministicState:
        """Draws the networks; the targets start as copies."""
        if not isinstance(spec.action_space, Box):
            raise InputError(
                f"{type(self).__name__} needs continuous actions, but the environment's are "
                f"{spec.action_space}; use ppo"
            )
        obs, action = zeros(spec.observation_space, 2), zeros(spec.action_space, 2)
        actor_key, *critic_keys = jax.random.split(key, 1 + self.num_critics)
        actor = init_network("actor", self._actor(spec), actor_key, obs, size=action.shape[1])
        critics = tuple(
            init_network("critic", self._critic(), key, obs, action, size=1) for key in critic_keys
        )
        return DeterministicState(
            spec=spec,
            normalizer=self._init_normalizer(spec),
            actor=Learner.create(actor, self._actor_optimizer()),
            critic=Learner.create(critics, self._critic_optimizer()),
            # A buffer that appears twice in the state could not be donated.
            actor_target=jax.tree.map(jnp.copy, actor),
            critic_target=jax.tree.map(jnp.copy, critics),
            updates=Clock.at(0),
            actor_loss=jnp.zeros((), jnp.float32),
        )

    def init_carry(self, num_envs: int, spec: EnvSpec | None = None) -> PyTree:
        """OU noise at rest, `[env, action_size]`. Gaussian noise has nothing to remember."""
        if self.noise == "gaussian":
            return ()
        if spec is None:
            raise InputError("OU noise has the actions' shape: call init_carry(num_envs, env.spec)")
        return zeros(spec.action_space, num_envs)

    def act(
        self,
        state: DeterministicState,
        obs: jax.Array,
        carry: PyTree,
        key: Key,
        *,
        step: ArrayLike | None = None,
        explore: bool = True,
    ) -> tuple[jax.Array, PyTree, PyTree]:
        """Acts with clip(mu(s) + factor * noise), or uniformly during the warm-up."""
        chex.assert_shape(obs, (None, *state.spec.observation_space.shape))
        action = self._policy(state.spec, state.actor.params, state.normalizer.normalize_obs(obs))
        if not explore:
            return action, (), carry
        noise_key, warmup_key = jax.random.split(key)
        if self.noise == "ou":
            sigma = or_default(self.noise_scale, 0.2)
            noise = carry = ornstein_uhlenbeck(carry, noise_key, self.ou_theta, sigma)
        else:
            noise = gaussian(action, noise_key, or_default(self.noise_scale, 0.1))
        factor = linear_decay(state.updates.as_float(), self.noise_decay, self.noise_floor)
        action = jnp.clip(action + factor * noise, -1, 1)
        if self.random_warmup and step is not None:
            uniform = jax.random.uniform(warmup_key, action.shape, action.dtype, -1, 1)
            action = jnp.where(jnp.less(step, float(self.warmup_steps)), uniform, action)
        return action, (), carry

    def q_values(self, state: DeterministicState, obs: jax.Array, action: jax.Array) -> jax.Array:
        """Each critic's values, `[critic, batch]`, of raw observations and actions in [-1, 1]."""
        return self._q_values(state.critic.params, state.normalizer.normalize_obs(obs), action)

    def _actor(self, spec: EnvSpec) -> nn.Module:
        (size,) = spec.action_space.shape
        return or_default(self.actor, MLP(self.hidden, size, self.activation))

    def _critic(self) -> nn.Module:
        hidden = or_default(self.critic_hidden, self.hidden)
        return or_default(self.critic, MLP(hidden, 1, self.activation))

    def _policy(self, spec: EnvSpec, params: PyTree, obs: jax.Array) -> jax.Array:
        return jnp.tanh(call(self._actor(spec), params, obs))

    def _q_values(self, critics: PyTree, obs: jax.Array, action: jax.Array) -> jax.Array:
        return jnp.stack([call(self._critic(), params, obs, action)[:, 0] for params in critics])

    def _prepare(self, state: DeterministicState, batch: Batch) -> Batch:
        """Normalises a batch, and checks its shapes: a stray axis would broadcast silently."""
        rows = len(batch.obs)
        chex.assert_shape([batch.obs, batch.next_obs], (rows, *state.spec.observation_space.shape))
        chex.assert_shape(batch.action, (rows, *state.spec.action_space.shape))
        chex.assert_shape([batch.reward, batch.discount], (rows,))
        return state.normalizer.normalize(batch)

    def _fit_critics(
        self, state: DeterministicState, batch: Batch, target: jax.Array, decay: ArrayLike
    ) -> tuple[DeterministicState, Metrics]:
        def loss(critics: PyTree) -> tuple[jax.Array, jax.Array]:
            q_values = self._q_values(critics, batch.obs, batch.action)
            return critic_loss(q_values, target), q_values.mean()

        params = state.critic.params
        (value, q_value), gradients = jax.value_and_grad(loss, has_aux=True)(params)
        max_norm = or_default(self.critic_max_grad_norm, self.max_grad_norm)
        gradients = jax.tree.map(
            lambda gradient, param: gradient + self.critic_weight_decay * param,
            clip_gradients(gradients, max_norm),
            params,
        )
        critic = state.critic.descend(gradients, self._critic_optimizer(decay))
        state = state.replace(critic=critic, updates=state.updates.add(1))
        return state, {"critic_loss": value, "q_value": q_value}

    def _improve_actor(
        self, state: DeterministicState, obs: jax.Array, decay: ArrayLike
    ) -> DeterministicState:
        """Ascends the first critic, then moves all targets."""

        def loss(actor: PyTree) -> jax.Array:
            action = self._policy(state.spec, actor, obs)
            return actor_loss(self._q_values(state.critic.params[:1], obs, action)[0])

        value, gradients = jax.value_and_grad(loss)(state.actor.params)
        gradients = clip_gradients(gradients, self.max_grad_norm)
        actor = state.actor.descend(gradients, self._actor_optimizer(decay))
        return state.replace(
            actor=actor,
            actor_loss=value,
            actor_target=polyak(state.actor_target, actor.params, self.tau),
            critic_target=polyak(state.critic_target, state.critic.params, self.tau),
        )
