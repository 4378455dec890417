"""Deep deterministic policy gradient."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl import losses
from jaxrl.agents.base import Rate
from jaxrl.agents.deterministic import DeterministicAgent, DeterministicState
from jaxrl.core.types import Batch, Key, Metrics, PyTree


class DDPG(DeterministicAgent):
    """DDPG (Lillicrap et al. 2016, arXiv:1509.02971).

    The critic regresses on y = r + discount * Q'(s', mu'(s')), where primes on networks mark
    targets. The actor then ascends Q(s, mu(s)), and both target networks take a Polyak step.
    """

    num_critics: int = 1
    learning_rate: Rate = 1e-3
    tau: float = 1e-3
    batch_size: int = 128
    replay_size: int = 20_000
    warmup_steps: int = 5000
    hidden: tuple[int, ...] = (100, 100)

    def update(
        self, state: DeterministicState, batch: Batch, key: Key, *, step: ArrayLike | None = None
    ) -> tuple[DeterministicState, Metrics]:
        """One gradient step of the critic and the actor, and a Polyak step of their targets."""
        batch = self.prepare(state, batch)

        fixed = self.in_inference_mode(state, key)
        next_action = jnp.tanh(self.apply_actor(state, fixed.actor_target, batch.next_obs))
        if self.critic_atoms:
            target = self.distributional_target(fixed, batch, next_action)
        else:
            next_q = self.apply_critics(state, fixed.critic_target, batch.next_obs, next_action)
            target = losses.td_target(batch.reward, batch.discount, self.reduce_critics(next_q))
            target = self.clip_target(state, target)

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

    def critic_loss(
        self, params: PyTree, state: DeterministicState, batch: Batch, target: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """The `[batch]` losses (Q(s, a) - y)^2 of the critic's `params`, and metrics."""
        if self.critic_atoms:
            return self.distributional_loss(params, state, batch, target)
        q_values = self.apply_critics(state, params, batch.obs, batch.action)
        td_error = q_values - target[None]
        return (td_error**2).sum(axis=0), {"q_value": q_values.mean(), "td_error": td_error}

    def actor_loss(
        self, params: PyTree, state: DeterministicState, batch: Batch, key: Key
    ) -> tuple[jax.Array, Metrics]:
        """The `[batch]` losses -Q(s, mu(s)) of the actor's `params`, and metrics."""
        pre_tanh = self.apply_actor(state, params, batch.obs)
        q_values = self.apply_critics(state, state.critic.params, batch.obs, jnp.tanh(pre_tanh))
        return -q_values.mean(axis=0) + self.actor_penalty(pre_tanh), {}
