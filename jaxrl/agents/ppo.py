"""Proximal policy optimisation."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from jaxrl import losses
from jaxrl._platform.keys import shuffled_indices
from jaxrl.agents.base import Agent
from jaxrl.agents.learner import Learner
from jaxrl.agents.state import AgentState
from jaxrl.core.errors import InputError
from jaxrl.core.settings import static, traced
from jaxrl.core.spaces import Choices, Discrete
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, Metrics, PyTree, Transition
from jaxrl.core.values import FRACTION, NON_NEGATIVE, POSITIVE, SIZE, or_default
from jaxrl.networks.actor_and_critic import ActorAndCritic
from jaxrl.networks.default import Encoder, Network, images_among
from jaxrl.networks.heads import (
    BetaHead,
    CategoricalHead,
    GaussianHead,
    Head,
    MultiCategoricalHead,
    TanhGaussianHead,
)
from jaxrl.networks.inputs import inputs_of
from jaxrl.networks.mlp import Activation, Style
from jaxrl.ops import replicas
from jaxrl.ops.branching import any_in_any_seed
from jaxrl.ops.distributions import Distribution
from jaxrl.ops.schedules import Decay
from jaxrl.ops.statistics import masked_losses, running_returns, standardize
from jaxrl.ops.trees import merge_leading_axes, replace_leaves, select, take

# Stable-Baselines3's, so that its values of `target_kl` carry over.
_KL_MARGIN = 1.5
_ADAPTIVE_RATES = 1e-5, 1e-2


class PPOState(AgentState):
    """The state of PPO. `actor.params` holds the `network`, the `head` and any shared `encoder`.

    With `adaptive_kl`, `log_rate_factor` is the log of the factor on the learning rates.
    """

    actor: Learner
    critic: Learner
    log_rate_factor: jax.Array | None = struct.field(default=None, kw_only=True)

    def learned(self) -> PyTree:
        return AgentState.learned(self.replace(log_rate_factor=None))


class Minibatch(NamedTuple):
    """What PPO's losses get: `[batch, ...]` rows of a rollout.

    Attributes:
        obs: Normalised.
        sample: The policy's raw sample, from before any clipping.
        log_prob: That of the sample, when it was drawn.
        value: The critic's, from before the update.
        target: The lambda-return.
        advantage: Standardised within the minibatch.
        valid: False for the rows whose losses are ignored.
    """

    obs: PyTree
    sample: jax.Array
    log_prob: jax.Array
    value: jax.Array
    target: jax.Array
    advantage: jax.Array
    valid: jax.Array


class PPO(Agent[PPOState]):
    """PPO (Schulman et al. 2017, arXiv:1707.06347) with generalised advantage estimation.

    Each rollout of `update_every` steps per environment is shuffled into minibatches of
    `batch_size`, `epochs` times over. Each minibatch descends
    actor_loss + value_coef * critic_loss - entropy_coef * entropy.
    """

    network_settings: ClassVar[tuple[str, ...]] = (*Agent.network_settings, "head", "share_cnn")
    halting_schedules: ClassVar[tuple[str, ...]] = (*Agent.halting_schedules, "clip_range_decay")

    max_grad_norm: float | None = 0.5
    adam_epsilon: float = 1e-5
    batch_size: int = 64
    update_every: int = 2048
    hidden: tuple[int, ...] = (64, 64)
    activation: Activation = "tanh"
    normalize_obs: bool = True

    epochs: int = static(10, "Passes over each rollout.", SIZE)
    gae_lambda: float = traced(0.95, "Lambda of generalised advantage estimation.", FRACTION)
    clip_range: float = traced(0.2, "Clips the probability ratio to 1 ± this.", POSITIVE)
    clip_range_decay: Decay | None = static(None, "Schedule that anneals `clip_range` to 0.")
    target_kl: float | None = traced(
        None, "Ends an update early, once a minibatch's KL exceeds 1.5 times this.", POSITIVE
    )
    adaptive_kl: float | None = traced(
        None, "Adapts the learning rates to keep the KL near this, such as 0.01.", POSITIVE
    )
    value_clip_range: float | None = traced(
        None, "Clips the value's change within an update, in the value loss.", POSITIVE
    )
    value_coef: float = traced(1.0, "Weight of the value loss.", NON_NEGATIVE)
    entropy_coef: float = traced(0.0, "Weight of the entropy bonus.", NON_NEGATIVE)
    entropy_coef_decay: Decay | None = static(None, "Schedule that anneals `entropy_coef` to 0.")
    head: Literal["categorical", "gaussian", "tanh_gaussian", "beta"] | None = static(
        None, "The policy's distribution. Default: categorical or gaussian, by the action space."
    )
    initial_log_std: float = traced(0.0, "Initial log standard deviation of the Gaussian policy.")
    share_cnn: bool = static(True, "Whether the default actor and critic share their CNN.")

    @property
    def has_schedule(self) -> bool:
        return super().has_schedule or bool(self.clip_range_decay or self.entropy_coef_decay)

    def check_sizes(self, num_envs: int) -> None:
        """Refuses minibatches that cannot be standardised or do not tile the rollout."""
        self._count_minibatches(num_envs * self.update_every)

    def init(self, key: Key, spec: EnvSpec) -> PPOState:
        """Initialises the networks."""
        self.check_spec(spec)
        actor, critic = self._networks(spec).init(key)
        return PPOState(
            spec=spec,
            normalizer=self.init_normalizer(spec),
            actor=self.init_learner(actor),
            critic=self.init_learner(critic, is_critic=True),
            log_rate_factor=None if self.adaptive_kl is None else jnp.zeros((), jnp.float32),
        )

    def act(
        self,
        state: PPOState,
        obs: PyTree,
        carry: PyTree,
        key: Key,
        *,
        step: ArrayLike | None = None,
        explore: bool = True,
    ) -> tuple[jax.Array, PyTree, PyTree]:
        """Samples the policy. The extras are the raw `sample` and its `log_prob`."""
        networks = self._networks(state.spec)
        features = networks.encode(state.actor.params, state.see(obs))
        policy = networks.policy(state.actor.params, features)
        sample = policy.sample(key) if explore else policy.mode()
        extras = {"sample": sample, "log_prob": policy.log_prob(sample)}
        return policy.to_action(sample), extras, carry

    def update(
        self, state: PPOState, batch: Transition, key: Key, *, step: ArrayLike | None = None
    ) -> tuple[PPOState, Metrics]:
        """Learns from one `[time, env]` rollout. The metrics are means over its minibatches."""
        rows = self.estimate_advantages(state, batch)
        indices = self._shuffle(key, len(rows.valid))
        # For all minibatches at once, since several devices must exchange their moments.
        advantages = jax.vmap(standardize)(rows.advantage[indices], rows.valid[indices])

        annealed = {
            "clip_range": self.annealed("clip_range_decay", self.clip_range, step),
            "entropy_coef": self.annealed("entropy_coef_decay", self.entropy_coef, step),
        }
        agent: PPO = replace_leaves(self, annealed)

        def descend(state: PPOState, inputs: tuple[jax.Array, ...]) -> tuple[PPOState, Metrics]:
            index, advantage = inputs
            minibatch = take(rows, index)._replace(advantage=advantage)
            (actor, critic), metrics = self.minimize(
                lambda params: agent.total_loss(params, state, minibatch),
                (state.actor, state.critic),
                step,
                rate_factor=lambda metrics: self._rate_factor(state, metrics),
            )
            if self.adaptive_kl is not None:
                factor = self._rate_factor(state, metrics)
                state = state.replace(log_rate_factor=jnp.log(factor).astype(jnp.float32))
                metrics["learning_rate"] = jnp.asarray(factor * self.learning_rate_at(step))
            return state.replace(actor=actor, critic=critic), metrics

        if self.target_kl is not None:
            return _descend_until(
                _KL_MARGIN * self.target_kl, descend, state, (indices, advantages)
            )
        state, metrics = jax.lax.scan(descend, state, (indices, advantages))
        return state, jax.tree.map(jnp.mean, metrics)

    def estimate_advantages(self, state: PPOState, rollout: Transition) -> Minibatch:
        """GAE on a raw `[time, env]` rollout, as `[time * env]` rows with raw advantages."""
        axes = rollout.action.shape[:2]
        state.spec.assert_obs(rollout.obs, *axes)
        state.spec.assert_obs(rollout.next_obs, *axes)
        chex.assert_shape(
            [rollout.reward, rollout.terminated, rollout.truncated, rollout.valid], axes
        )
        done = rollout.terminated | rollout.truncated | ~rollout.valid
        if self.normalize_reward and rollout.running_return is None:
            returns = running_returns(rollout.reward, done, self.gamma)
            rollout = rollout._replace(running_return=returns)
        rollout = state.normalizer.normalize(rollout)

        value, next_value = self._rollout_values(state, rollout)
        discount = jnp.where(rollout.terminated, 0.0, self.gamma)
        advantage = losses.gae(
            # An invalid step gets a TD error of 0.
            reward=jnp.where(rollout.valid, rollout.reward, value),
            discount=jnp.where(rollout.valid, discount, 0.0),
            value=value,
            next_value=next_value,
            done=done,
            gae_lambda=self.gae_lambda,
        )
        rows = Minibatch(
            obs=rollout.obs,
            sample=rollout.extras["sample"],
            log_prob=rollout.extras["log_prob"],
            value=value,
            target=value + advantage,
            advantage=advantage,
            valid=rollout.valid,
        )
        flat: Minibatch = merge_leading_axes(rows)
        return flat

    def total_loss(
        self, params: PyTree, state: PPOState, batch: Minibatch
    ) -> tuple[jax.Array, Metrics]:
        """The scalar objective of the `(actor, critic)` parameters, and scalar metrics."""
        actor, critic = params
        networks = self._networks(state.spec)
        features = networks.encode(actor, batch.obs)
        policy = networks.policy(actor, features)
        # Padding can have log-probability -inf, whose gradient is NaN even when masked.
        sample = select(batch.valid, batch.sample, jax.lax.stop_gradient(policy.mode()))
        batch = batch._replace(sample=sample)

        actor_loss, actor_metrics = self.actor_loss(policy, batch)
        critic_loss, critic_metrics = self.critic_loss(networks.value(critic, features), batch)
        terms = {"actor_loss": actor_loss, "critic_loss": critic_loss, "entropy": policy.entropy()}
        means = masked_losses(actor_metrics | critic_metrics | terms, batch.valid)
        loss = means["actor_loss"] + self.value_coef * means["critic_loss"]
        return loss - self.entropy_coef * means["entropy"], means

    def actor_loss(self, policy: Distribution, batch: Minibatch) -> tuple[jax.Array, Metrics]:
        """The `[batch]` clipped surrogate losses, and metrics, `[batch]` or scalar.

        The losses take the networks' outputs, since the networks may share a CNN. `policy` has
        `log_prob(sample)` and `entropy()`, both `[batch]`.
        """
        log_ratio = jnp.where(batch.valid, policy.log_prob(batch.sample) - batch.log_prob, 0.0)
        ratio = jnp.exp(log_ratio)
        metrics = {
            "kl": ratio - 1 - log_ratio,
            "clip_fraction": (jnp.abs(ratio - 1) > self.clip_range).astype(jnp.float32),
        }
        return losses.ppo_clip(ratio, batch.advantage, self.clip_range), metrics

    def critic_loss(self, value: jax.Array, batch: Minibatch) -> tuple[jax.Array, Metrics]:
        """The `[batch]` losses of the critic's `[batch]` values, and metrics."""
        return losses.value_loss(value, batch.value, batch.target, self.value_clip_range), {}

    def values(self, state: PPOState, obs: PyTree) -> jax.Array:
        """The critic's `[batch]` values of raw observations."""
        return self._values(state, state.see(obs))

    def _rate_factor(self, state: PPOState, metrics: Metrics) -> ArrayLike:
        """The rule of rsl_rl (Rudin et al. 2021, arXiv:2109.11978), before a minibatch's step."""
        if self.adaptive_kl is None:
            return 1.0
        if state.log_rate_factor is None:
            raise InputError("adaptive_kl needs a state from an agent that has it")
        kl = _kl(metrics)
        rate = self.learning_rate * jnp.exp(state.log_rate_factor)
        rate = jnp.where(kl > 2 * self.adaptive_kl, rate / 1.5, rate)
        rate = jnp.where(kl < self.adaptive_kl / 2, rate * 1.5, rate)
        return jnp.clip(rate, *_ADAPTIVE_RATES) / self.learning_rate

    def _rollout_values(self, state: PPOState, rollout: Transition) -> tuple[jax.Array, jax.Array]:
        """The `[time, env]` values of the observations, and of the next ones where they count.

        A next observation is the following step's, except after the last step and where an episode
        is cut. With at most one cut per environment, only those two need a pass of their own.
        """
        length, num_envs = rollout.valid.shape

        def values(obs: PyTree) -> jax.Array:
            return self._values(state, merge_leading_axes(obs)).reshape(-1, num_envs)

        is_cut = (~jnp.roll(rollout.valid, -1, axis=0) | rollout.truncated).at[-1].set(False)
        is_cut &= rollout.valid & ~rollout.terminated
        times = jnp.stack([jnp.full(num_envs, length - 1), is_cut.argmax(axis=0)])
        value = values(rollout.obs)
        next_obs = jax.tree.map(jnp.asarray, rollout.next_obs)
        last, at_cut = values(take(next_obs, (times, np.arange(num_envs)[None])))
        return value, jax.lax.cond(
            any_in_any_seed(is_cut.sum(axis=0) > 1),
            lambda: values(next_obs),
            lambda: jnp.where(is_cut, at_cut[None], jnp.concatenate([value[1:], last[None]])),
        )

    def _values(self, state: PPOState, obs: PyTree) -> jax.Array:
        networks = self._networks(state.spec)
        return networks.value(state.critic.params, networks.encode(state.actor.params, obs))

    def _shuffle(self, key: Key, rows: int) -> jax.Array:
        """The `[minibatch, batch]` indices of all epochs, into this device's rows."""
        keys = jax.random.split(self.replica_key(key), self.epochs)
        minibatches = self.epochs * self._count_minibatches(rows * replicas.count())
        size = replicas.share("batch_size", self.batch_size)
        return jax.vmap(shuffled_indices, (0, None))(keys, rows).reshape(minibatches, size)

    def _count_minibatches(self, rows: int) -> int:
        if self.batch_size < 2:
            raise InputError("PPO's batch_size must be 2 or more, to standardise advantages")
        if rows % self.batch_size:
            raise InputError(
                f"batch_size {self.batch_size} does not divide the rollout's {rows} steps "
                "(num_envs x update_every); change one of the three"
            )
        return rows // self.batch_size

    def _networks(self, spec: EnvSpec) -> ActorAndCritic:
        head = self._head(spec)
        vision = self._vision(orthogonal=True)
        shares = self.share_cnn and self.actor is None and self.critic is None
        shared = images_among(inputs_of(spec, privileged=False), vision) if shares else ()

        def default(
            hidden: tuple[int, ...], style: Style, size: int, gain: float, *, privileged: bool
        ) -> Network:
            parts = (part for part in inputs_of(spec, privileged=privileged) if part not in shared)
            return Network(tuple(parts), vision, hidden, size, style, gain)

        actor = default(self.hidden, self._style, head.inputs, 0.01, privileged=False)
        critic = default(self._critic_hidden, self._critic_style, 1, 1.0, privileged=True)
        return ActorAndCritic(
            spec,
            encoder=Encoder(shared, vision) if shared else None,
            actor=or_default(self.actor, actor),
            head=head,
            critic=or_default(self.critic, critic),
        )

    def _head(self, spec: EnvSpec) -> Head:
        space = spec.action_space
        if self.head is not None and (self.head == "categorical") != isinstance(space, Choices):
            raise InputError(
                f"the {self.head} head cannot give actions in {space}; leave head unset"
            )
        if isinstance(space, Discrete):
            return CategoricalHead(space.n)
        if isinstance(space, Choices):
            return MultiCategoricalHead(space.counts)
        if self.head == "beta":
            return BetaHead(2 * space.size)
        if self.head == "tanh_gaussian":
            return TanhGaussianHead(2 * space.size, self.initial_log_std)
        return GaussianHead(space.size, self.initial_log_std)


def _descend_until(
    most_kl: float, descend: Callable[..., Any], state: PPOState, minibatches: PyTree
) -> tuple[PPOState, Metrics]:
    """Stops before the step of the first minibatch whose KL is too large. Its metrics count."""
    count = len(minibatches[0])

    def goes_on(carried: tuple[Any, ...]) -> jax.Array:
        *_, seen, has_stopped = carried
        return jnp.logical_and(seen < count, ~has_stopped)

    def advance(carried: tuple[Any, ...]) -> tuple[Any, ...]:
        state, totals, seen, _ = carried
        after, metrics = descend(state, take(minibatches, seen))
        has_stopped = _kl(metrics) > most_kl
        totals = jax.tree.map(jnp.add, totals, metrics)
        return select(has_stopped, state, after), totals, seen + 1, has_stopped

    _, like = jax.eval_shape(descend, state, take(minibatches, 0))
    start = state, jax.tree.map(jnp.zeros_like, like), jnp.int32(0), jnp.array(False)
    state, totals, seen, has_stopped = jax.lax.while_loop(goes_on, advance, start)
    means = {name: jnp.mean(total) / seen for name, total in totals.items()}
    return state, means | {"epochs_fraction": (seen - has_stopped) / count}


def _kl(metrics: Metrics) -> jax.Array:
    if "kl" not in metrics:
        raise InputError("target_kl and adaptive_kl need the loss to report `kl` among its metrics")
    return metrics["kl"]
