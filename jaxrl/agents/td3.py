"""Twin delayed DDPG."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl import losses
from jaxrl.agents import deterministic
from jaxrl.agents.actor_critic import ActorCriticAgent
from jaxrl.agents.deterministic import DeterministicState
from jaxrl.agents.parts.driving import DrivingActor
from jaxrl.agents.parts.exploration import ActionNoise
from jaxrl.core.settings import setting_of, static, traced
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Batch, Key, Metrics, PyTree
from jaxrl.core.values import NON_NEGATIVE, SIZE
from jaxrl.networks.modes import for_acting


class TD3(ActorCriticAgent[DeterministicState], includes=[DrivingActor]):
    """TD3 (Fujimoto et al. 2018, arXiv:1802.09477).

    Two critics regress on y = r + discount * min_i Q_i'(s', a'), where a' is the target actor's
    action with clipped noise. On every `policy_delay`-th update the actor ascends Q_1(s, mu(s)),
    and all target networks take a Polyak step.
    """

    takes_fused_keys = True  # JAX's random bits, but faster on a CPU: see _platform/keys.py.

    target_noise: float = traced(0.2, "Sigma of the target policy smoothing noise.", NON_NEGATIVE)
    target_noise_clip: float = traced(
        0.5, "Bound of the target policy smoothing noise.", NON_NEGATIVE
    )
    policy_delay: int = static(2, "Critic updates per update of the actor and targets.", SIZE)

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
        """One gradient step of the critics and, when it is due, of the actor and the targets."""
        batch = self.prepare(state, batch)

        fixed = self.in_inference_mode(state, key)
        target = self.td_target(fixed, batch, self.replica_key(key))
        critic, metrics = self.minimize(
            lambda params: self.critic_loss(params, fixed, batch, target),
            state.critic,
            step,
            is_critic=True,
            name="critic_loss",
            weight=batch.weight,
            key=key,
        )
        state = state.replace(critic=critic, updates=state.updates.add(1))

        def update_actor_and_targets() -> DeterministicState:
            fixed = self.in_inference_mode(state, key)
            actor, actor_metrics = self.minimize(
                lambda params: self.actor_loss(params, fixed, batch, jax.random.fold_in(key, 1)),
                state.actor,
                step,
                name="actor_loss",
                key=key,
            )
            targets_are_due = state.updates.is_multiple_of(self.policy_delay * self.target_delay)
            tau = jnp.where(targets_are_due, self.tau, 0.0)
            return state.replace(
                actor=actor,
                actor_loss=actor_metrics["actor_loss"],
                actor_target=losses.polyak(state.actor_target, actor.params, tau),
                critic_target=losses.polyak(state.critic_target, critic.params, tau),
            )

        actor_is_due = state.updates.is_multiple_of(self.policy_delay)
        after = jax.lax.cond(actor_is_due, update_actor_and_targets, lambda: state)
        return after, metrics | {"actor_loss": after.actor_loss}

    def td_target(self, state: DeterministicState, batch: Batch, key: Key) -> jax.Array:
        """The `[batch]` targets y of a normalised batch; with `critic_atoms`, `[batch, atom]`."""
        # Target policy smoothing.
        next_action = jnp.tanh(self.apply_actor(state, state.actor_target, batch.next_obs))
        noise = self.target_noise * jax.random.normal(key, next_action.shape, next_action.dtype)
        noise = jnp.clip(noise, -self.target_noise_clip, self.target_noise_clip)
        next_action = jnp.clip(next_action + noise, -1, 1)
        if self.critic_atoms:
            return self.distributional_target(state, batch, next_action)
        next_q = self.apply_critics(state, state.critic_target, batch.next_obs, next_action)
        target = losses.td_target(batch.reward, batch.discount, self.reduce_critics(next_q))
        return self.clip_target(state, target)

    def actor_loss(
        self, params: PyTree, state: DeterministicState, batch: Batch, key: Key
    ) -> tuple[jax.Array, Metrics]:
        """The `[batch]` losses -Q_1(s, mu(s)) of the actor's `params`, and metrics.

        Since the actor skips updates, TD3 reports the loss alone.
        """
        pre_tanh = self.apply_actor(state, params, batch.obs)
        (q_value,) = self.apply_critics(
            state, state.critic.params[:1], batch.obs, jnp.tanh(pre_tanh)
        )
        return -q_value + self.actor_penalty(pre_tanh), {}

    def actor_penalty(self, pre_tanh: jax.Array) -> ArrayLike:
        """For an actor's loss: `action_penalty` and `saturation_penalty` on each row of outputs."""
        return deterministic.output_penalty(self, pre_tanh)
