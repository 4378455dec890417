"""Proximal policy optimisation."""

import functools
from typing import ClassVar, Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrl.agents.base import Agent
from jaxrl.agents.learner import Learner, clip_gradients
from jaxrl.agents.state import AgentState
from jaxrl.core.errors import InputError
from jaxrl.core.settings import static, traced
from jaxrl.core.spaces import Choices, Discrete
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, Metrics, PyTree, Transition
from jaxrl.core.values import FRACTION, NON_NEGATIVE, POSITIVE, SIZE, or_default
from jaxrl.networks.actor_and_critic import ActorAndCritic
from jaxrl.networks.default import Encoder, Network, images_among
from jaxrl.networks.heads import BetaHead, CategoricalHead, GaussianHead, Head, MultiCategoricalHead
from jaxrl.networks.inputs import inputs_of
from jaxrl.networks.mlp import Activation, Style
from jaxrl.ops import replicas
from jaxrl.ops.branching import any_in_any_seed
from jaxrl.ops.random import shuffled_indices
from jaxrl.ops.returns import generalized_advantages, running_returns, td_target
from jaxrl.ops.statistics import masked_losses, standardize
from jaxrl.ops.trees import merge_leading_axes, select, take


def surrogate_loss(ratio: jax.Array, advantage: jax.Array, clip_range: float) -> jax.Array:
    """-min(ratio * A, clip(ratio, 1 ± clip_range) * A) for each of `[batch]` rows."""
    chex.assert_equal_shape([ratio, advantage])
    clipped = jnp.clip(ratio, 1 - clip_range, 1 + clip_range)
    return -jnp.minimum(ratio * advantage, clipped * advantage)


def value_loss(
    value: jax.Array, old_value: jax.Array, target: jax.Array, clip_range: float | None
) -> jax.Array:
    """(V - R)^2 for each of `[batch]` rows; with a clip, the worse of that and a clipped V's."""
    chex.assert_equal_shape([value, old_value, target])
    if clip_range is None:
        return (value - target) ** 2
    clipped = old_value + jnp.clip(value - old_value, -clip_range, clip_range)
    return jnp.maximum((value - target) ** 2, (clipped - target) ** 2)


class PPOState(AgentState):
    """The state of PPO. `actor.params` holds the `network`, the `head` and any shared `encoder`."""

    actor: Learner
    critic: Learner


class _Rows(NamedTuple):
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
    surrogate_loss + value_coef * value_loss - entropy_coef * entropy.
    """

    network_settings: ClassVar[tuple[str, ...]] = (*Agent.network_settings, "head", "share_cnn")

    max_grad_norm: float | None = 0.5
    adam_epsilon: float = 1e-5
    batch_size: int = 64
    update_every: int = 2048
    hidden: tuple[int, ...] = (64, 64)
    activation: Activation = "tanh"
    normalize_obs: bool = True

    epochs: int = static(10, "Passes over each rollout.", SIZE)
    gae_lambda: float = traced(0.95, "Lambda of the advantage estimate.", FRACTION)
    clip_range: float = traced(0.2, "How far the probability ratio may leave 1.", POSITIVE)
    value_clip_range: float | None = traced(None, "The same for the value's change.", POSITIVE)
    value_coef: float = traced(1.0, "Weight of the value loss.", NON_NEGATIVE)
    entropy_coef: float = traced(0.0, "Weight of the entropy bonus.", NON_NEGATIVE)
    head: Literal["categorical", "gaussian", "beta"] | None = static(
        None, "The policy's distribution. Default: categorical or gaussian, by the action space."
    )
    initial_log_std: float = traced(0.0, "Where the Gaussian head's log deviation starts.")
    share_cnn: bool = static(True, "The default actor and critic encode images together.")

    def check_sizes(self, num_envs: int) -> None:
        """Refuses minibatches that cannot be standardised or do not tile the rollout."""
        self._count_minibatches(num_envs * self.update_every)

    def init(self, key: Key, spec: EnvSpec) -> PPOState:
        """Draws the networks."""
        self.check_spec(spec)
        actor, critic = self._networks(spec).init(key)
        return PPOState(
            spec=spec,
            normalizer=self.init_normalizer(spec),
            actor=self.init_learner(actor),
            critic=self.init_learner(critic, is_critic=True),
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
        networks, actor = self._networks(state.spec), state.actor.params
        policy = networks.policy(actor, networks.encode(actor, state.see(obs)))
        sample = policy.sample(key) if explore else policy.noise_free()
        extras = {"sample": sample, "log_prob": policy.log_prob(sample)}
        return policy.to_action(sample), extras, carry

    def update(
        self, state: PPOState, batch: Transition, key: Key, *, step: ArrayLike | None = None
    ) -> tuple[PPOState, Metrics]:
        """Learns from one `[time, env]` rollout. The metrics are means over its minibatches."""
        rows = self._estimate_advantages(state, batch)
        of_actor, of_critic = self._optimizer_at(step), self._optimizer_at(step, is_critic=True)
        size, keys = len(rows.valid), jax.random.split(replicas.own(key), self.epochs)
        minibatches = jax.vmap(shuffled_indices, (0, None))(keys, size).reshape(
            self.epochs * self._count_minibatches(size * replicas.count()),
            replicas.share("batch_size", self.batch_size),
        )
        # For all minibatches at once, since replicas must exchange their moments.
        advantages = jax.vmap(standardize)(rows.advantage[minibatches], rows.valid[minibatches])

        def descend(state: PPOState, minibatch: tuple[jax.Array, ...]) -> tuple[PPOState, Metrics]:
            params, (indices, advantage) = (state.actor.params, state.critic.params), minibatch
            own = take(rows, indices)._replace(advantage=advantage)
            loss = functools.partial(self._loss, spec=state.spec, rows=own)
            (_, metrics), gradients = replicas.value_and_grad(loss, params, has_aux=True)
            actor_gradients, critic_gradients = clip_gradients(gradients, self.max_grad_norm)
            actor = state.actor.descend(actor_gradients, of_actor)
            critic = state.critic.descend(critic_gradients, of_critic)
            return state.replace(actor=actor, critic=critic), metrics

        state, metrics = jax.lax.scan(descend, state, (minibatches, advantages))
        return state, jax.tree.map(jnp.mean, metrics)

    def values(self, state: PPOState, obs: PyTree) -> jax.Array:
        """The critic's `[batch]` values of raw observations."""
        return self._values(state, state.see(obs))

    def _values(self, state: PPOState, obs: PyTree) -> jax.Array:
        networks = self._networks(state.spec)
        return networks.value(state.critic.params, networks.encode(state.actor.params, obs))

    def _rollout_values(self, state: PPOState, rollout: Transition) -> tuple[jax.Array, jax.Array]:
        """The `[time, env]` values of the observations, and of the next ones where they count."""

        def values(obs: PyTree) -> jax.Array:
            return self._values(state, merge_leading_axes(obs)).reshape(-1, rollout.valid.shape[1])

        # A next observation is the following step's, unless the rollout or an episode is cut there.
        is_cut = (~jnp.roll(rollout.valid, -1, axis=0) | rollout.truncated).at[-1].set(False)
        is_cut &= rollout.valid & ~rollout.terminated
        length, envs = is_cut.shape
        times = jnp.stack([jnp.full(envs, length - 1), is_cut.argmax(axis=0)])
        value = values(rollout.obs)
        next_obs = jax.tree.map(jnp.asarray, rollout.next_obs)
        last, at_cut = values(take(next_obs, (times, np.arange(envs)[None])))
        return value, jax.lax.cond(
            any_in_any_seed(is_cut.sum(axis=0) > 1),
            lambda: values(next_obs),
            lambda: jnp.where(is_cut, at_cut[None], jnp.concatenate([value[1:], last[None]])),
        )

    def _estimate_advantages(self, state: PPOState, rollout: Transition) -> _Rows:
        axes = rollout.action.shape[:2]
        state.spec.assert_obs(rollout.obs, *axes)
        state.spec.assert_obs(rollout.next_obs, *axes)
        chex.assert_shape(
            [rollout.reward, rollout.terminated, rollout.truncated, rollout.valid], axes
        )
        ended = rollout.terminated | rollout.truncated | ~rollout.valid
        if self.normalize_reward and rollout.running_return is None:
            returns = running_returns(rollout.reward, ended, self.gamma)
            rollout = rollout._replace(running_return=returns)
        rollout = state.normalizer.normalize(rollout)
        value, next_value = self._rollout_values(state, rollout)
        discount = jnp.where(rollout.terminated, 0.0, self.gamma)
        td_errors = td_target(rollout.reward, discount, next_value) - value
        advantage = generalized_advantages(
            jnp.where(rollout.valid, td_errors, 0.0), ended, self.gamma * self.gae_lambda
        )
        sample, log_prob = rollout.extras["sample"], rollout.extras["log_prob"]
        rows: _Rows = merge_leading_axes(
            _Rows(rollout.obs, sample, log_prob, value, value + advantage, advantage, rollout.valid)
        )
        return rows

    def _loss(self, params: PyTree, spec: EnvSpec, rows: _Rows) -> tuple[jax.Array, Metrics]:
        (actor, critic), networks = params, self._networks(spec)
        seen = networks.encode(actor, rows.obs)
        policy = networks.policy(actor, seen)
        # A hole's zero sample may be impossible, and its infinite slope would survive a mask.
        sample = select(rows.valid, rows.sample, jax.lax.stop_gradient(policy.noise_free()))
        log_ratio = jnp.where(rows.valid, policy.log_prob(sample) - rows.log_prob, 0.0)
        ratio = jnp.exp(log_ratio)
        value = networks.value(critic, seen)
        per_row = {
            "actor_loss": surrogate_loss(ratio, rows.advantage, self.clip_range),
            "critic_loss": value_loss(value, rows.value, rows.target, self.value_clip_range),
            "entropy": policy.entropy(),
            "kl": ratio - 1 - log_ratio,
            "clip_fraction": (jnp.abs(ratio - 1) > self.clip_range).astype(jnp.float32),
        }
        means = masked_losses(per_row, rows.valid)
        loss = means["actor_loss"] + self.value_coef * means["critic_loss"]
        return loss - self.entropy_coef * means["entropy"], means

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
        head, vision = self._head(spec), self._vision(orthogonal=True)
        shares = self.share_cnn and self.actor is None and self.critic is None
        shared = images_among(inputs_of(spec, privileged=False), vision) if shares else ()

        def default(
            hidden: tuple[int, ...], style: Style, size: int, gain: float, *, privileged: bool
        ) -> Network:
            own = (part for part in inputs_of(spec, privileged=privileged) if part not in shared)
            return Network(tuple(own), vision, hidden, size, style, gain)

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
        return GaussianHead(space.size, self.initial_log_std)
