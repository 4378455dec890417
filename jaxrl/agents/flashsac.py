"""FlashSAC: soft actor-critic with normalised networks and distributional critics."""

import functools
import math
from typing import ClassVar, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl import losses
from jaxrl.agents.parts.critics import categorical_loss, categorical_target
from jaxrl.agents.parts.driving import DrivingCritic
from jaxrl.agents.parts.learner import Learner
from jaxrl.agents.parts.normalizer import ReturnScale
from jaxrl.agents.sac import SAC, SACState, State, no_actor_metrics
from jaxrl.agents.state import AgentState
from jaxrl.core.errors import InputError
from jaxrl.core.settings import part_of, traced
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Batch, Key, Metrics, PyTree, Transition
from jaxrl.core.values import FRACTION
from jaxrl.networks.default import Network
from jaxrl.networks.flags import TRAINING
from jaxrl.networks.modes import in_mode
from jaxrl.networks.residual import ResidualNetwork, project
from jaxrl.ops.distributions import SquashedGaussian

_LEAST_LOG_STD, _MOST_LOG_STD = -10.0, 2.0


class FlashSACState(SACState):
    """The state of FlashSAC."""

    return_scale: ReturnScale

    def learned(self) -> PyTree:
        # Unlike SAC's state, this one has `actor_metrics` under any settings.
        return AgentState.learned(self)


class FlashSAC(SAC):
    """FlashSAC, after its authors' code (github.com/Holiday-Robot/FlashSAC).

    It is SAC on residual networks with batch norm, whose weights are projected after every step.
    The critics are categorical, on rewards that are scaled to fit their atoms. They see (s, a) and
    (s', a') in one batch, so that both share their batch statistics.
    """

    takes_fused_keys = True
    default_network: ClassVar[type[Network]] = ResidualNetwork
    halting_schedules: ClassVar[tuple[str, ...]] = ()
    # The entropy of a Gaussian with a standard deviation of 0.15.
    default_entropy_per_action: ClassVar[float] = 0.5 * math.log(2 * math.pi * math.e * 0.15**2)

    hidden: tuple[int, ...] = (128, 128)
    critic_hidden: tuple[int, ...] | None = (256, 256)
    batch_size: int = 512
    tau: float = 0.01
    temperature: float = 0.01
    policy_delay: int = 2
    noise_steps: int | None = 16
    critic_atoms: int | None = 101
    value_min: float | None = -5.0
    value_max: float | None = 5.0

    target_entropy: float | None = traced(
        None, "Entropy that the temperature is tuned for. Default: -0.478 times the action's size."
    )
    final_rate: float = traced(
        0.5, "Fraction of the learning rates at which `learning_rate_decay` ends.", FRACTION
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.normalize_reward or self.layer_norm or self.critic_layer_norm:
            raise InputError("FlashSAC normalises itself; drop normalize_reward and layer_norm")
        if not self.critic_atoms or part_of(self, DrivingCritic).critic_action_layers != "first":
            raise InputError("FlashSAC needs critic_atoms, and critic_action_layers=first")

    def init(self, key: Key, spec: EnvSpec) -> FlashSACState:
        """Initialises and projects the networks; the critics' targets start as copies."""
        state = super().init(key, spec)
        critic = self._project(state.critic, is_critic=True)
        state = state.replace(
            actor=self._project(state.actor, is_critic=False),
            critic=critic,
            critic_target=jax.tree.map(jnp.copy, critic.params),
            actor_metrics=no_actor_metrics(),
        )
        return FlashSACState(**vars(state), return_scale=ReturnScale.create())

    def observe(self, state: FlashSACState, transitions: Transition) -> FlashSACState:  # type: ignore[override]
        return_scale = state.return_scale.observe(transitions)
        return cast(FlashSACState, super().observe(state, transitions)).replace(
            return_scale=return_scale
        )

    def update(  # type: ignore[override]
        self, state: FlashSACState, batch: Batch, key: Key, *, step: ArrayLike | None = None
    ) -> tuple[FlashSACState, Metrics]:
        """A step of the actor and the temperature when it is due, then one of the critics."""
        batch = self.prepare(state, batch)
        state = state.replace(return_scale=state.return_scale.widened(batch.reward))
        reward_scale = state.return_scale.divisor(bound=jnp.abs(self._atoms(state)).max())
        actor_key, next_key, target_key = jax.random.split(self.replica_key(key), 3)

        state, actor_metrics = self._when_due(
            lambda: self._update_actor(state, batch, actor_key, key, step), state
        )
        temperature = self.current_temperature(state)

        fixed = self.in_inference_mode(state, key)
        next_policy = self.policy(state, fixed.actor.params, batch.next_obs)
        next_action, next_log_prob = next_policy.sample_and_log_prob(next_key)
        obs, action = _stacked((batch.obs, batch.action), (batch.next_obs, next_action))
        soft_reward = batch.reward / reward_scale - batch.discount * temperature * next_log_prob
        both = batch._replace(obs=obs, action=action, reward=soft_reward)

        target = self.td_target(fixed, both, target_key)
        critic, metrics = self.minimize(
            lambda params: self.critic_loss(params, fixed, both, target),
            state.critic,
            step,
            is_critic=True,
            name="critic_loss",
            weight=batch.weight,
            key=key,
        )
        critic = self._project(critic, is_critic=True)

        updates = state.updates.add(1)
        tau = jnp.where(updates.is_multiple_of(self.target_delay), self.tau, 0.0)
        critic_target = losses.polyak(state.critic_target, critic.params, tau)
        state = state.replace(critic=critic, critic_target=critic_target, updates=updates)
        scales = {"temperature": temperature, "reward_scale": reward_scale}
        return state, metrics | actor_metrics | scales

    def td_target(self, state: SACState, batch: Batch, key: Key) -> jax.Array:
        """The `[batch, atom]` targets, from target critics in training mode.

        The batch is the one that `critic_loss` gets. Its rewards are scaled, and include the
        discounted entropy bonus of a'.
        """
        targets = in_mode(TRAINING, state.critic_target, key)
        logits = self.apply_critics(state, targets, batch.obs, batch.action, logits=True)
        next_logits = logits[:, len(batch.reward) :]
        backup = functools.partial(losses.td_target, batch.reward, batch.discount)
        return categorical_target(next_logits, self._atoms(state), backup, self.critic_reduction)

    def critic_loss(
        self, params: PyTree, state: SACState, batch: Batch, target: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """The `[batch]` cross-entropies to a `[batch, atom]` target, and metrics.

        The batch's `obs` and `action` have twice the rows: (s, a), and then (s', a').
        """
        logits = self.apply_critics(state, params, batch.obs, batch.action, logits=True)
        return categorical_loss(logits[:, : len(target)], target, self._atoms(state))

    def actor_loss(
        self, params: PyTree, state: SACState, batch: Batch, key: Key
    ) -> tuple[jax.Array, Metrics]:
        """SAC's losses, with the actor on the batch statistics of s and s' together."""
        both = self.policy(state, params, _stacked(batch.obs, batch.next_obs))
        rows = len(batch.reward)
        policy = SquashedGaussian(both.mean[:rows], both.log_std[:rows])
        return self._policy_loss(policy, state, batch, key)

    def policy(self, state: SACState, params: PyTree, obs: PyTree) -> SquashedGaussian:
        """The squashed Gaussian, whose log standard deviation is a tanh mapped onto [-10, 2]."""
        mean, spread = jnp.split(self.apply_actor(state, params, obs), 2, axis=-1)
        fraction = (1 + jnp.tanh(spread)) / 2
        return SquashedGaussian(mean, _LEAST_LOG_STD + (_MOST_LOG_STD - _LEAST_LOG_STD) * fraction)

    def learning_rate_at(self, step: ArrayLike | None, *, is_critic: bool = False) -> ArrayLike:
        decayed = super().learning_rate_at(step, is_critic=is_critic)
        initial: ArrayLike = self._learning_rate(is_critic, step)
        return decayed + self.final_rate * jnp.subtract(initial, decayed)

    def _update_actor(
        self, state: State, batch: Batch, noise_key: Key, key: Key, step: ArrayLike | None
    ) -> tuple[State, Metrics]:
        state, metrics = super()._update_actor(state, batch, noise_key, key, step)
        return state.replace(actor=self._project(state.actor, is_critic=False)), metrics

    def _temperature_loss(self, log_alpha: jax.Array, excess_entropy: jax.Array) -> jax.Array:
        return jnp.exp(log_alpha) * excess_entropy

    def _project(self, learner: Learner, *, is_critic: bool) -> Learner:
        """The user's modules stay as they are."""
        if isinstance(self.critic if is_critic else self.actor, nn.Module):
            return learner
        params = learner.params
        return learner.replace(params=tuple(map(project, params)) if is_critic else project(params))


def _stacked(first: PyTree, second: PyTree) -> PyTree:
    return jax.tree.map(lambda *halves: jnp.concatenate(halves), first, second)
