"""Deep deterministic policy gradient."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl import losses
from jaxrl.agents import deterministic
from jaxrl.agents.actor_critic import ActorCriticAgent
from jaxrl.agents.base import Rate
from jaxrl.agents.deterministic import DeterministicState
from jaxrl.agents.parts.driving import DrivingActor
from jaxrl.agents.parts.exploration import ActionNoise
from jaxrl.core.settings import setting_of
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Batch, Key, Metrics, PyTree
from jaxrl.networks.modes import for_acting


class DDPG(ActorCriticAgent[DeterministicState], includes=[DrivingActor]):
    """DDPG (Lillicrap et al. 2016, arXiv:1509.02971).

    The critic regresses on y = r + discount * Q'(s', mu'(s')), where primes on networks mark
    targets. The actor then ascends Q(s, mu(s)), and both target networks take a Polyak step.
    """

    takes_fused_keys = True  # JAX's random bits, but faster on a CPU: see _platform/keys.py.

    num_critics: int = 1
    learning_rate: Rate = 1e-3
    tau: float = 1e-3
    batch_size: int = 128
    replay_size: int = 20_000
    warmup_steps: int = 5000
    hidden: tuple[int, ...] = (100, 100)

    noise: Literal["gaussian", "ou"] = setting_of(ActionNoise, "noise")
    noise_scale: float | None = setting_of(ActionNoise, "noise_scale")
    min_noise_scale: float | None = setting_of(ActionNoise, "min_noise_scale")
    ou_theta: float = setting_of(ActionNoise, "ou_theta")
    noise_decay: float = setting_of(ActionNoise, "noise_decay")
    noise_floor: float = setting_of(ActionNoise, "noise_floor")

    def __post_init__(self) -> None:
        super().__post_init__()
        deterministic.check_noise(self)

    def init(self, key: Key, spec: EnvSpec) -> DeterministicState:
        """Initialises the networks; the targets start as copies."""
        return deterministic.initial_state(self, key, spec)

    def init_carry(self, num_envs: int, spec: EnvSpec | None = None) -> PyTree:
        return deterministic.initial_carry(self, num_envs, spec)

    def act(
        self,
        state: DeterministicState,
        obs: PyTree,
        carry: PyTree,
        key: Key,
        *,
        step: ArrayLike | None = None,
        explore: bool = True,
    ) -> tuple[jax.Array, PyTree, PyTree]:
        """Acts with clip(mu(s) + noise), or uniformly during the warm-up."""
        params = for_acting(state.actor.params, key, explore=explore)
        action = jnp.tanh(self.apply_actor(state, params, state.see(obs)))
        if explore:
            action, carry = deterministic.explore_around(self, state, action, carry, key, step)
        return action, (), carry

    def update(
        self, state: DeterministicState, batch: Batch, key: Key, *, step: ArrayLike | None = None
    ) -> tuple[DeterministicState, Metrics]:
        """One gradient step of the critic and the actor, and a Polyak step of their targets."""
        batch = self.prepare(state, batch)

        fixed = self.in_inference_mode(state, key)
        target = self.td_target(fixed, batch, self.replica_key(key))
        critic, critic_metrics = self.minimize(
            lambda params: self.critic_loss(params, fixed, batch, target),
            state.critic,
            step,
            is_critic=True,
            name="critic_loss",
            weight=batch.weight,
            key=key,
        )
        state = state.replace(critic=critic, updates=state.updates.add(1))

        fixed = self.in_inference_mode(state, key)
        actor, actor_metrics = self.minimize(
            lambda params: self.actor_loss(params, fixed, batch, key),
            state.actor,
            step,
            name="actor_loss",
            key=key,
        )

        tau = jnp.where(state.updates.is_multiple_of(self.target_delay), self.tau, 0.0)
        state = state.replace(
            actor=actor,
            actor_loss=actor_metrics["actor_loss"],
            actor_target=losses.polyak(state.actor_target, actor.params, tau),
            critic_target=losses.polyak(state.critic_target, critic.params, tau),
        )
        return state, critic_metrics | actor_metrics

    def td_target(self, state: DeterministicState, batch: Batch, key: Key) -> jax.Array:
        """The `[batch]` targets y of a normalised batch; with `critic_atoms`, `[batch, atom]`."""
        next_action = jnp.tanh(self.apply_actor(state, state.actor_target, batch.next_obs))
        if self.critic_atoms:
            return self.distributional_target(state, batch, next_action)
        next_q = self.apply_critics(state, state.critic_target, batch.next_obs, next_action)
        target = losses.td_target(batch.reward, batch.discount, self.reduce_critics(next_q))
        return self.clip_target(state, target)

    def actor_loss(
        self, params: PyTree, state: DeterministicState, batch: Batch, key: Key
    ) -> tuple[jax.Array, Metrics]:
        """The `[batch]` losses -Q(s, mu(s)) of the actor's `params`, and metrics."""
        pre_tanh = self.apply_actor(state, params, batch.obs)
        q_values = self.apply_critics(state, state.critic.params, batch.obs, jnp.tanh(pre_tanh))
        return -q_values.mean(axis=0) + self.actor_penalty(pre_tanh), {}

    def actor_penalty(self, pre_tanh: jax.Array) -> ArrayLike:
        """For an actor's loss: `action_penalty` and `saturation_penalty` on each row of outputs."""
        return deterministic.output_penalty(self, pre_tanh)
