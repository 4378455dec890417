"""Soft actor-critic."""

from collections.abc import Callable
from typing import ClassVar, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from jaxrl import losses
from jaxrl.agents.actor_critic import ActorCriticAgent, ActorCriticState
from jaxrl.agents.parts.exploration import held_noise, initial_held_noise
from jaxrl.agents.parts.learner import Learner
from jaxrl.core.errors import InputError
from jaxrl.core.settings import static, traced
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Batch, Key, Metrics, PyTree
from jaxrl.core.values import POSITIVE, SIZE, or_default
from jaxrl.networks.modes import for_acting
from jaxrl.ops.distributions import SquashedGaussian
from jaxrl.ops.schedules import decay_factor

# The authors' bounds.
_LOG_STD_RANGE = (-20.0, 2.0)


class SACState(ActorCriticState):
    """The state of SAC.

    Attributes:
        actor: A `Learner`.
        critic: A `Learner`, whose `params` are a tuple with an entry for each critic.
        critic_target: Parameters like the critics'.
        updates: The count of updates, with `add(1)` and `is_multiple_of(n)`.
        log_temperature: A `Learner` of the scalar log alpha.
        actor_metrics: With a `policy_delay`, the metrics of the actor's last step.
    """

    log_temperature: Learner
    actor_metrics: Metrics | None = struct.field(default=None, kw_only=True)

    def learned(self) -> PyTree:
        return ActorCriticState.learned(self.replace(actor_metrics=None))


State = TypeVar("State", bound=SACState)


class SAC(ActorCriticAgent[SACState]):
    """SAC with a tuned temperature alpha (Haarnoja et al. 2018, arXiv:1812.05905).

    Two critics regress on y = r + discount * (min_i Q_i'(s', a') - alpha * log pi(a'|s')), with a'
    drawn from the actor. The actor ascends the soft value of its reparameterised actions, alpha
    steers the entropy to `target_entropy`, and the target critics take a Polyak step.
    """

    takes_fused_keys = True  # JAX's random bits, but faster on a CPU: see _platform/keys.py.
    outputs_per_action: ClassVar[int] = 2
    default_entropy_per_action: ClassVar[float] = -1.0

    temperature: float = traced(
        1.0, "Entropy coefficient alpha; its initial value, if it is tuned.", POSITIVE
    )
    tune_temperature: bool = static(True, "Learns the temperature, at `learning_rate`.")
    target_entropy: float | None = traced(
        None, "Entropy that the temperature is tuned for. Default: minus the action's size."
    )
    final_target_entropy: float | None = traced(
        None, "Moves the target entropy linearly to this, over `schedule_steps`."
    )
    policy_delay: int = static(1, "Critic updates per update of the actor and temperature.", SIZE)

    @property
    def has_schedule(self) -> bool:
        return super().has_schedule or self.final_target_entropy is not None

    def init(self, key: Key, spec: EnvSpec) -> SACState:
        """Initialises the networks; the critics' targets start as copies."""
        log_temperature = self.init_learner(jnp.log(jnp.asarray(self.temperature, jnp.float32)))
        state = SACState(**vars(self.init_networks(key, spec)), log_temperature=log_temperature)
        return state.replace(actor_metrics=no_actor_metrics()) if self.policy_delay > 1 else state

    def init_carry(self, num_envs: int, spec: EnvSpec | None = None) -> PyTree:
        """With `noise_steps`: the `[env, action_size]` noise, and the `[env]` steps left to it."""
        return initial_held_noise(spec, num_envs) if self.noise_steps else ()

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
        if self.noise_steps:
            noise, carry = held_noise(carry, sample_key, self.noise_steps)
            action = jnp.tanh(policy.mean + jnp.exp(policy.log_std) * noise)
        else:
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
        target = self.td_target(fixed, batch, target_key)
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

        def update_actor() -> tuple[SACState, Metrics]:
            return self._update_actor(state, batch, actor_key, key, step)

        after, actor_metrics = self._when_due(update_actor, state)

        tau = jnp.where(state.updates.is_multiple_of(self.target_delay), self.tau, 0.0)
        after = after.replace(critic_target=losses.polyak(state.critic_target, critic.params, tau))
        return after, critic_metrics | actor_metrics | {"temperature": temperature}

    def td_target(self, state: SACState, batch: Batch, key: Key) -> jax.Array:
        """The `[batch]` targets y of a normalised batch; with `critic_atoms`, `[batch, atom]`."""
        next_policy = self.policy(state, state.actor.params, batch.next_obs)
        next_action, next_log_prob = next_policy.sample_and_log_prob(key)
        entropy_bonus = -self.current_temperature(state) * next_log_prob
        if self.critic_atoms:
            return self.distributional_target(state, batch, next_action, entropy_bonus)
        next_q = self.apply_critics(state, state.critic_target, batch.next_obs, next_action)
        soft_value = self.reduce_critics(next_q) + entropy_bonus
        return losses.td_target(batch.reward, batch.discount, soft_value)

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
        loss = self.current_temperature(state) * log_prob - self.reduce_critics(q_values)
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

    def _when_due(
        self, update_actor: Callable[[], tuple[State, Metrics]], state: State
    ) -> tuple[State, Metrics]:
        """The actor's step on every `policy_delay`-th update; else the metrics of its last step."""
        last = state.actor_metrics
        if last is None and self.policy_delay > 1:
            raise InputError("policy_delay needs a state from the init of an agent that has it")
        if last is None:
            return update_actor()

        def update_and_keep_metrics() -> State:
            after, metrics = update_actor()
            return after.replace(
                actor_metrics={name: metrics.get(name, last[name]) for name in last}
            )

        is_due = state.updates.is_multiple_of(self.policy_delay)
        after = jax.lax.cond(is_due, update_and_keep_metrics, lambda: state)
        return after, after.actor_metrics

    def _update_actor(
        self, state: State, batch: Batch, noise_key: Key, key: Key, step: ArrayLike | None
    ) -> tuple[State, Metrics]:
        """One gradient step of the actor and the temperature."""
        fixed = self.in_inference_mode(state, key)
        actor, metrics = self.minimize(
            lambda params: self.actor_loss(params, fixed, batch, noise_key),
            state.actor,
            step,
            name="actor_loss",
            key=key,
        )
        state = state.replace(actor=actor)
        if not self.tune_temperature:
            return state, metrics
        if "entropy" not in metrics:
            raise InputError("to tune the temperature, actor_loss must report the `entropy`")
        target = self._target_entropy_at(step, state.spec.flat_action_space.size)
        excess = metrics["entropy"] - target
        log_temperature, _ = self.minimize(
            lambda log_alpha: (self._temperature_loss(log_alpha, excess), {}),
            state.log_temperature,
            step,
            learning_rate=self.learning_rate_at(step),
        )
        return state.replace(log_temperature=log_temperature), metrics

    def _temperature_loss(self, log_alpha: jax.Array, excess_entropy: jax.Array) -> jax.Array:
        return log_alpha * excess_entropy

    def _target_entropy_at(self, step: ArrayLike | None, size: int) -> ArrayLike:
        initial = or_default(self.target_entropy, self.default_entropy_per_action * size)
        if self.final_target_entropy is None:
            return initial
        left = decay_factor("linear", self._progress("final_target_entropy", step))
        return self.final_target_entropy + left * (initial - self.final_target_entropy)


def no_actor_metrics() -> Metrics:
    """The `actor_metrics` before a delayed actor's first step."""
    return {name: jnp.zeros((), jnp.float32) for name in ("actor_loss", "entropy")}
