"""Twin delayed DDPG."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl import losses
from jaxrl.agents.deterministic import DeterministicAgent, DeterministicState
from jaxrl.core.settings import static, traced
from jaxrl.core.types import Batch, Key, Metrics, PyTree
from jaxrl.core.values import NON_NEGATIVE, SIZE


class TD3(DeterministicAgent):
    """TD3 (Fujimoto et al. 2018, arXiv:1802.09477).

    Two critics regress on y = r + discount * min_i Q_i'(s', a'), where a' is the target actor's
    action with clipped noise. On every `policy_delay`-th update the actor ascends Q_1(s, mu(s)),
    and all target networks take a Polyak step.
    """

    target_noise: float = traced(0.2, "Sigma of the target policy smoothing noise.", NON_NEGATIVE)
    target_noise_clip: float = traced(
        0.5, "Bound of the target policy smoothing noise.", NON_NEGATIVE
    )
    policy_delay: int = static(2, "Critic updates per update of the actor and targets.", SIZE)

    def update(
        self, state: DeterministicState, batch: Batch, key: Key, *, step: ArrayLike | None = None
    ) -> tuple[DeterministicState, Metrics]:
        """One gradient step of the critics and, when it is due, of the actor and the targets."""
        batch = self.prepare(state, batch)
        fixed = self.in_inference_mode(state, key)

        # Target policy smoothing.
        next_action = jnp.tanh(self.apply_actor(state, fixed.actor_target, batch.next_obs))
        noise = jax.random.normal(self.replica_key(key), next_action.shape, next_action.dtype)
        noise = jnp.clip(self.target_noise * noise, -self.target_noise_clip, self.target_noise_clip)
        next_action = jnp.clip(next_action + noise, -1, 1)

        if self.critic_atoms:
            target = self.distributional_target(fixed, batch, next_action)
        else:
            next_q = self.apply_critics(state, fixed.critic_target, batch.next_obs, next_action)
            next_value = self.reduce_critics(next_q)
            target = losses.td_target(batch.reward, batch.discount, next_value)
            target = self.clip_target(state, target)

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

    def critic_loss(
        self, params: PyTree, state: DeterministicState, batch: Batch, target: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """The `[batch]` losses sum_i (Q_i(s, a) - y)^2 of the critics' `params`, and metrics."""
        if self.critic_atoms:
            return self.distributional_loss(params, state, batch, target)
        q_values = self.apply_critics(state, params, batch.obs, batch.action)
        td_error = q_values - target[None]
        return (td_error**2).sum(axis=0), {"q_value": q_values.mean(), "td_error": td_error}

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
