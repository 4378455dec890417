"""Soft actor-critic."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl import losses
from jaxrl.agents.actor_critic import ActorCriticAgent, ActorCriticState
from jaxrl.agents.learner import Learner
from jaxrl.core.errors import InputError
from jaxrl.core.settings import static, traced
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Batch, Key, Metrics, PyTree
from jaxrl.core.values import POSITIVE, or_default
from jaxrl.networks.modes import for_acting
from jaxrl.ops.distributions import SquashedGaussian

# The authors' bounds.
_LOG_STD_RANGE = (-20.0, 2.0)


class SACState(ActorCriticState):
    """The state of SAC."""

    log_temperature: Learner


class SAC(ActorCriticAgent[SACState]):
    """SAC with a tuned temperature alpha (Haarnoja et al. 2018, arXiv:1812.05905).

    Two critics regress on y = r + discount * (min_i Q_i'(s', a') - alpha * log pi(a'|s')), with a'
    drawn from the actor. The actor ascends the soft value of its reparameterised actions, alpha
    steers the entropy to `target_entropy`, and the target critics take a Polyak step.
    """

    outputs_per_action: ClassVar[int] = 2

    temperature: float = traced(
        1.0, "Entropy coefficient alpha; its initial value, if it is tuned.", POSITIVE
    )
    tune_temperature: bool = static(True, "Learns the temperature, at `learning_rate`.")
    target_entropy: float | None = traced(
        None, "Entropy that the temperature is tuned for. Default: minus the action's size."
    )

    def init(self, key: Key, spec: EnvSpec) -> SACState:
        """Initialises the networks; the critics' targets start as copies."""
        log_temperature = self.init_learner(jnp.log(jnp.asarray(self.temperature, jnp.float32)))
        return SACState(**vars(self.init_networks(key, spec)), log_temperature=log_temperature)

    def act(
        self,
        state: SACState,
        obs: PyTree,
        carry: PyTree,
        key: Key,
        *,
        step: ArrayLike | None = None,
        explore: bool = True,
    ) -> tuple[jax.Array, PyTree, PyTree]:
        """Samples the policy, or acts uniformly during the warm-up."""
        params = for_acting(state.actor.params, key, explore=explore)
        policy = self.policy(state, params, state.see(obs))
        if not explore:
            return policy.mode(), (), carry
        sample_key, warmup_key = jax.random.split(key)
        action, _ = policy.sample_and_log_prob(sample_key)
        return self.mix_in_random(action, warmup_key, step), (), carry

    def update(
        self, state: SACState, batch: Batch, key: Key, *, step: ArrayLike | None = None
    ) -> tuple[SACState, Metrics]:
        """One gradient step of the critics, the actor and the temperature, then the Polyak step."""
        batch = self.prepare(state, batch)
        target_key, actor_key = jax.random.split(self.replica_key(key))
        temperature = self.current_temperature(state)

        fixed = self.in_inference_mode(state, key)
        next_policy = self.policy(state, fixed.actor.params, batch.next_obs)
        next_action, next_log_prob = next_policy.sample_and_log_prob(target_key)
        entropy_bonus = -temperature * next_log_prob
        if self.critic_atoms:
            target = self.distributional_target(fixed, batch, next_action, entropy_bonus)
        else:
            next_q = self.apply_critics(state, fixed.critic_target, batch.next_obs, next_action)
            soft_value = losses.clipped_double_q(next_q) + entropy_bonus
            target = losses.td_target(batch.reward, batch.discount, soft_value)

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
            lambda params: self.actor_loss(params, fixed, batch, actor_key),
            state.actor,
            step,
            name="actor_loss",
            key=key,
        )
        metrics = critic_metrics | actor_metrics | {"temperature": temperature}

        log_temperature = state.log_temperature
        if self.tune_temperature:
            if "entropy" not in metrics:
                raise InputError("to tune the temperature, actor_loss must report the `entropy`")
            wanted = or_default(self.target_entropy, -float(state.spec.action_space.size))
            log_temperature, _ = self.minimize(
                lambda log_alpha: (log_alpha * (metrics["entropy"] - wanted), {}),
                log_temperature,
                step,
                learning_rate=self.learning_rate_at(step),
            )

        tau = jnp.where(state.updates.is_multiple_of(self.target_delay), self.tau, 0.0)
        state = state.replace(
            actor=actor,
            log_temperature=log_temperature,
            critic_target=losses.polyak(state.critic_target, critic.params, tau),
        )
        return state, metrics

    def critic_loss(
        self, params: PyTree, state: SACState, batch: Batch, target: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """The `[batch]` losses sum_i (Q_i(s, a) - y)^2 of the critics' `params`, and metrics."""
        if self.critic_atoms:
            return self.distributional_loss(params, state, batch, target)
        q_values = self.apply_critics(state, params, batch.obs, batch.action)
        td_error = q_values - target[None]
        return (td_error**2).sum(axis=0), {"q_value": q_values.mean(), "td_error": td_error}

    def actor_loss(
        self, params: PyTree, state: SACState, batch: Batch, key: Key
    ) -> tuple[jax.Array, Metrics]:
        """The `[batch]` losses alpha * log pi(a|s) - min_i Q_i(s, a), and the mean `entropy`."""
        return self._policy_loss(self.policy(state, params, batch.obs), state, batch, key)

    def _policy_loss(
        self, policy: SquashedGaussian, state: SACState, batch: Batch, key: Key
    ) -> tuple[jax.Array, Metrics]:
        action, log_prob = policy.sample_and_log_prob(key)
        q_values = self.apply_critics(state, state.critic.params, batch.obs, action)
        loss = self.current_temperature(state) * log_prob - losses.clipped_double_q(q_values)
        return loss + self.action_cost(action), {"entropy": -log_prob.mean()}

    def policy(self, state: SACState, params: PyTree, obs: PyTree) -> SquashedGaussian:
        """The squashed Gaussian of normalised observations, with `sample_and_log_prob(key)`."""
        mean, log_std = jnp.split(self.apply_actor(state, params, obs), 2, axis=-1)
        return SquashedGaussian(mean, jnp.clip(log_std, *_LOG_STD_RANGE))

    def current_temperature(self, state: SACState) -> jax.Array:
        """The scalar alpha."""
        if self.tune_temperature:
            return jnp.exp(state.log_temperature.params)
        return jnp.asarray(self.temperature, jnp.float32)
