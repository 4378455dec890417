"""Proximal policy optimisation."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from jaxrl import losses
from jaxrl.agents.base import Agent
from jaxrl.agents.multi.folding import Folding, foldings
from jaxrl.agents.multi.groups import GroupsState, act_in_groups, value_in_groups
from jaxrl.agents.on_policy import Valued, has_ended, next_values, rollout_gae, with_running_return
from jaxrl.agents.parts.early_stop import descend_until, reported_kl
from jaxrl.agents.parts.learner import Learner
from jaxrl.agents.parts.minibatches import Minibatches, dropout_keys, take_minibatch
from jaxrl.agents.parts.normalizer import Normalizer
from jaxrl.agents.parts.ppo_networks import PolicyAndValueAgent
from jaxrl.agents.state import AgentState
from jaxrl.core.errors import InputError
from jaxrl.core.multi_agent import MultiAgentSpec
from jaxrl.core.settings import Schedule, static, traced
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, Metrics, PyTree, Transition
from jaxrl.core.values import FRACTION, NON_NEGATIVE, POSITIVE, SIZE, or_default
from jaxrl.networks.mlp import Activation
from jaxrl.networks.modes import with_acting_outputs
from jaxrl.networks.recurrent import Sequences
from jaxrl.ops import replicas
from jaxrl.ops.distributions import Distribution
from jaxrl.ops.schedules import Decay
from jaxrl.ops.statistics import masked_losses, standardize
from jaxrl.ops.trees import merge_leading_axes, replace_leaves, select

# Stable-Baselines3's margin, so that its values of `target_kl` carry over.
_KL_MARGIN = 1.5
_ADAPTIVE_RATES = 1e-5, 1e-2
# Sizes that happen to fit only shorter sequences would silently cut the memory.
_SHORT_SEQUENCE = 16


class PPOState(AgentState):
    """The state of PPO.

    Attributes:
        actor: A `Learner`, whose `params` hold the `network`, the `head`, any shared `encoder` and
            any recurrent `cell`.
        critic: A `Learner`.
        log_rate_factor: With `adaptive_kl`, the log of the factor on the learning rates.
    """

    actor: Learner
    critic: Learner
    log_rate_factor: jax.Array | None = struct.field(default=None, kw_only=True)

    def learned(self) -> PyTree:
        return AgentState.learned(self.replace(log_rate_factor=None))


class Minibatch(NamedTuple):
    """What PPO's losses get: `[batch, ...]` rows of a rollout.

    Attributes:
        obs: The normalised observations.
        sample: The policy's raw sample, from before any clipping.
        log_prob: The sample's log-probability when it was drawn.
        value: The critic's value from before the update.
        target: The lambda-return.
        advantage: Standardised within the minibatch.
        valid: False for the rows whose losses are ignored.
        carry: The hidden states that a recurrent policy acted with.
        sequences: How a recurrent policy's rows follow each other.
    """

    obs: PyTree
    sample: jax.Array
    log_prob: jax.Array
    value: jax.Array
    target: jax.Array
    advantage: jax.Array
    valid: jax.Array
    carry: PyTree = ()
    sequences: Sequences | None = None


class _Draw(NamedTuple):
    """A minibatch's indices into the rollout, its standardised advantages, and its dropout key."""

    rows: jax.Array
    advantage: jax.Array
    key: Key | None


class PPO(PolicyAndValueAgent[Any]):
    """PPO (Schulman et al. 2017, arXiv:1707.06347) with generalised advantage estimation.

    Each rollout of `update_every` steps per environment is shuffled into minibatches of
    `batch_size`, `epochs` times over. Each minibatch descends
    actor_loss + value_coef * critic_loss - entropy_coef * entropy. A `recurrent` policy's
    minibatches are whole sequences, which it replays from the hidden states that it acted with.

    With several agents it is IPPO (de Witt et al. 2020, arXiv:2011.09533): each group shares one
    actor and critic, and its members are folded into the batch.
    """

    takes_fused_keys = True  # JAX's random bits, but faster on a CPU: see _platform/keys.py.
    plays_any_number: ClassVar[bool] = True
    halting_schedules: ClassVar[tuple[str, ...]] = (*Agent.halting_schedules, "clip_range_decay")

    max_grad_norm: float | None = 0.5
    adam_epsilon: float = 1e-5
    batch_size: int = 64
    update_every: int = 2048
    hidden: tuple[int, ...] = (64, 64)
    activation: Activation = "tanh"
    normalize_obs: bool = True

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
    sequence_length: int | None = static(
        None,
        "Steps of the sequences that a `recurrent` policy learns from. Default: the most that fit.",
        SIZE,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.adaptive_kl is not None and isinstance(self.learning_rate, Schedule):
            raise InputError("adaptive_kl sets the learning rate, so that cannot be a schedule")
        if self.trunk is not None and self.trunk_hidden:
            raise InputError("trunk takes the place of trunk_hidden; pass only one of them")

    @property
    def has_schedule(self) -> bool:
        return super().has_schedule or bool(self.clip_range_decay or self.entropy_coef_decay)

    def init(self, key: Key, spec: EnvSpec) -> PPOState | GroupsState:
        """Initialises the networks."""
        self.check_spec(spec)
        normalizer = self.init_normalizer(spec)
        if not isinstance(spec, MultiAgentSpec):
            return self._init(key, spec, normalizer)
        groups = {
            name: self._init(jax.random.fold_in(key, index), group.spec, Normalizer(None, None))
            for index, (name, group) in enumerate(self._groups(spec).items())
        }
        return GroupsState(spec, normalizer, groups)

    def init_carry(self, num_envs: int, spec: EnvSpec | None = None) -> PyTree:
        """The `[env, ...]` hidden states of a `recurrent` policy at an episode's start."""
        if self.recurrent is None:
            return ()
        if spec is None:
            raise InputError("a recurrent policy needs the spaces: call init_carry(n, env.spec)")
        if not isinstance(spec, MultiAgentSpec):
            return self._networks(spec).init_carry(num_envs)
        return {
            name: group.unfold(self._networks(group.spec).init_carry(num_envs * group.members))
            for name, group in self._groups(spec).items()
        }

    def act(
        self,
        state: PPOState | GroupsState,
        obs: PyTree,
        carry: PyTree,
        key: Key,
        *,
        step: ArrayLike | None = None,
        explore: bool = True,
    ) -> tuple[PyTree, PyTree, PyTree]:
        """Samples the policy. The extras are the raw `sample`, its `log_prob` and any `carry`."""
        if isinstance(state, GroupsState):
            # An override of `act` has been applied already, to all agents together.
            act = functools.partial(PPO.act, self, explore=explore)
            carry = carry if self.recurrent else ()
            return act_in_groups(act, self._groups(state.spec), state, obs, carry, key)
        networks = self._networks(state.spec)
        critic = state.critic.params if explore else None
        seen, next_carry = networks.encode(state.actor.params, critic, state.see(obs), carry)
        policy = networks.policy(state.actor.params, seen)
        sample = policy.sample(key) if explore else policy.mode()
        extras = {"sample": sample, "log_prob": policy.log_prob(sample)}
        if self.recurrent is not None:
            extras["carry"] = carry
        return policy.to_action(sample), extras, next_carry

    def observe(self, state: Any, transitions: Transition) -> Any:
        """Takes statistics from `[time, env]` transitions and, with a mirror, from their images."""
        state = super().observe(state, transitions)
        if state.spec.mirror is None:
            return state
        return state.replace(normalizer=state.normalizer.symmetric(state.spec.mirror))

    def update(
        self, state: Any, batch: Transition, key: Key, *, step: ArrayLike | None = None
    ) -> tuple[Any, Metrics]:
        """Learns from one `[time, env]` rollout. The metrics are means over its minibatches."""
        if isinstance(state, GroupsState):
            return self._update_groups(state, batch, key, step)
        return self._descend(state, batch, self.estimate_advantages(state, batch), key, step)

    def update_minibatch(
        self, state: PPOState, batch: Minibatch, key: Key | None, *, step: ArrayLike | None = None
    ) -> tuple[PPOState, Metrics]:
        """One gradient step of both networks on `total_loss`. `key` draws any dropout."""
        (actor, critic), metrics = self.minimize(
            lambda params: self.total_loss(self._as_they_acted(params), state, batch),
            (state.actor, state.critic),
            step,
            rate_factor=lambda metrics: self._rate_factor(state, metrics),
            key=key,
        )
        if self.adaptive_kl is not None:
            factor = self._rate_factor(state, metrics)
            state = state.replace(log_rate_factor=jnp.log(factor).astype(jnp.float32))
            metrics["learning_rate"] = jnp.asarray(factor * self.learning_rate_at(step))
        return state.replace(actor=actor, critic=critic), metrics

    def estimate_advantages(self, state: PPOState, rollout: Transition) -> Minibatch:
        """GAE on a raw `[time, env]` rollout, as `[time * env]` rows with raw advantages."""
        return self._rows(self._valued(state, rollout))

    def total_loss(
        self, params: PyTree, state: PPOState, batch: Minibatch
    ) -> tuple[jax.Array, Metrics]:
        """The scalar objective of the `(actor, critic)` parameters, and scalar metrics."""
        actor, critic = params
        networks = self._networks(state.spec)
        seen, _ = networks.encode(actor, critic, batch.obs, batch.carry, batch.sequences)
        policy = networks.policy(actor, seen)
        # Padding can have log-probability -inf, whose gradient is NaN even when masked.
        sample = select(batch.valid, batch.sample, jax.lax.stop_gradient(policy.mode()))
        batch = batch._replace(sample=sample)

        actor_loss, actor_metrics = self.actor_loss(policy, batch)
        critic_loss, critic_metrics = self.critic_loss(networks.value(critic, seen), batch)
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

    def distribution(self, state: PPOState, obs: PyTree, carry: PyTree = None) -> Distribution:
        """The policy on `[batch, ...]` raw observations. `carry` is as for `values`.

        Returns:
            A distribution with `sample(key)`, `mode()`, the `[batch]` `log_prob(sample)` and
            `entropy()`, and `to_action(sample)`, which gives the action that `act` would.
        """
        networks = self._networks(state.spec)
        carry = self._carry_or_start(state, obs, carry)
        seen, _ = networks.encode(state.actor.params, None, state.see(obs), carry)
        return networks.policy(state.actor.params, seen)

    def values(self, state: PPOState, obs: PyTree, carry: PyTree = None) -> jax.Array:
        """The critic's `[batch]` values of raw observations.

        A recurrent policy starts from the `carry` of `act`, or else from an episode's start.
        """
        return self._values(state, state.see(obs), self._carry_or_start(state, obs, carry))[0]

    def make_minibatches(self, time: int) -> Minibatches:
        if self.batch_size < 2:
            raise InputError("PPO's batch_size must be 2 or more, to standardise advantages")
        return Minibatches(self.batch_size, self.epochs, self._sequence_length(time))

    def _init(self, key: Key, spec: EnvSpec, normalizer: Normalizer) -> PPOState:
        actor, critic = self._networks(spec).init(key)
        return PPOState(
            spec=spec,
            normalizer=normalizer,
            actor=self.init_learner(actor),
            critic=self.init_learner(critic, is_critic=True),
            log_rate_factor=None if self.adaptive_kl is None else jnp.zeros((), jnp.float32),
        )

    def _rows(self, valued: Valued) -> Minibatch:
        rollout, paid, value, next_value = valued
        advantage = rollout_gae(paid, value, next_value, self.gamma, self.gae_lambda)
        rows = Minibatch(
            obs=rollout.obs,
            sample=rollout.extras["sample"],
            log_prob=rollout.extras["log_prob"],
            value=value,
            target=value + advantage,
            advantage=advantage,
            valid=rollout.valid,
            carry=rollout.extras.get("carry", ()),
        )
        flat: Minibatch = merge_leading_axes(rows)
        return flat

    def _descend(
        self,
        state: PPOState,
        rollout: Transition,
        rows: Minibatch,
        key: Key,
        step: ArrayLike | None,
        members: int = 1,
    ) -> tuple[PPOState, Metrics]:
        """All epochs over the `rows` of a rollout, which has so many for each environment step."""
        draws, minibatch_of = self._draw_minibatches(state, rollout, rows, key, members)
        agent = self._annealed_to(step)

        def descend(state: PPOState, draw: _Draw) -> tuple[PPOState, Metrics]:
            return agent.update_minibatch(state, minibatch_of(draw), draw.key, step=step)

        if self.target_kl is not None:
            return descend_until(_KL_MARGIN * self.target_kl, descend, state, draws)
        state, metrics = jax.lax.scan(descend, state, draws)
        return state, jax.tree.map(jnp.mean, metrics)

    def _groups(self, spec: MultiAgentSpec) -> dict[str, Folding]:
        return foldings(spec, is_central=self.has_central_critic)

    def _update_groups(
        self, state: GroupsState, batch: Transition, key: Key, step: ArrayLike | None
    ) -> tuple[GroupsState, Metrics]:
        if self.normalize_reward:
            batch = with_running_return(batch, self.gamma)
        groups = self._groups(state.spec)
        parts = value_in_groups(self._valued, groups, state, batch)
        learned = {}
        metrics: Metrics = {}
        for index, (name, part) in enumerate(parts.items()):
            group_key = jax.random.fold_in(key, index)
            rows = self._rows(part)
            learned[name], of_group = self._descend(
                state.groups[name], part.rollout, rows, group_key, step, groups[name].members
            )
            metrics |= {f"{metric}/{name}": value for metric, value in of_group.items()}
        return state.replace(groups=learned), metrics

    def _draw_minibatches(
        self, state: PPOState, rollout: Transition, rows: Minibatch, key: Key, members: int
    ) -> tuple[_Draw, Callable[[_Draw], Minibatch]]:
        """The draws of all epochs along a first axis, and a function from one to its rows."""
        time, num_envs = rollout.valid.shape
        minibatches = self.make_minibatches(time)
        minibatches = dataclasses.replace(minibatches, batch_size=minibatches.batch_size * members)
        indices = minibatches.indices(self.replica_key(key), time, num_envs)
        # For all minibatches at once, since several devices must exchange their moments.
        advantages = jax.vmap(standardize)(rows.advantage[indices], rows.valid[indices])
        params = state.actor.params, state.critic.params
        length = minibatches.sequence_length
        is_first = None if length == 1 else jnp.roll(has_ended(rollout), 1, axis=0).ravel()

        def minibatch_of(draw: _Draw) -> Minibatch:
            minibatch: Minibatch = take_minibatch(rows, draw.rows, params)
            sequences = None if is_first is None else Sequences(length, is_first[draw.rows])
            return minibatch._replace(advantage=draw.advantage, sequences=sequences)

        return _Draw(indices, advantages, dropout_keys(params, key, len(indices))), minibatch_of

    def _annealed_to(self, step: ArrayLike | None) -> Self:
        annealed = {
            "clip_range": self.annealed("clip_range_decay", self.clip_range, step),
            "entropy_coef": self.annealed("entropy_coef_decay", self.entropy_coef, step),
        }
        agent: Self = replace_leaves(self, annealed)
        return agent

    def _carry_or_start(self, state: PPOState, obs: PyTree, carry: PyTree) -> PyTree:
        if carry is None:
            return self.init_carry(len(jax.tree.leaves(obs)[0]), state.spec)
        return carry

    def _as_they_acted(self, params: PyTree) -> PyTree:
        """The `(actor, critic)` parameters, for outputs that compare with the rollout's.

        Batch statistics and dropout masks would otherwise count as changes of the policy.
        """
        actor, critic = params
        if self.value_clip_range is not None:
            critic = with_acting_outputs(critic)
        return with_acting_outputs(actor), critic

    def _rate_factor(self, state: PPOState, metrics: Metrics) -> ArrayLike:
        """The rule of rsl_rl (Rudin et al. 2021, arXiv:2109.11978), before a minibatch's step."""
        if self.adaptive_kl is None:
            return 1.0
        if state.log_rate_factor is None:
            raise InputError("adaptive_kl needs a state from an agent that has it")
        kl = reported_kl(metrics)
        initial = self._learning_rate(False, None)
        rate = initial * jnp.exp(state.log_rate_factor)
        rate = jnp.where(kl > 2 * self.adaptive_kl, rate / 1.5, rate)
        rate = jnp.where(kl < self.adaptive_kl / 2, rate * 1.5, rate)
        return jnp.divide(jnp.clip(rate, *_ADAPTIVE_RATES), initial)

    def _valued(self, state: PPOState, rollout: Transition) -> Valued:
        rollout = self.prepare(state, rollout)
        axes = rollout.valid.shape
        obs, carry = merge_leading_axes((rollout.obs, rollout.extras.get("carry", ())))
        value, carry = self._values(state, obs, carry)
        value = value.reshape(axes)
        if self.recurrent is None:
            next_value = next_values(rollout, value, lambda obs: self._values(state, obs)[0])
        else:
            # The carry is from before any reset, so a time limit has the ended episode's.
            next_value, _ = self._values(state, merge_leading_axes(rollout.next_obs), carry)
        return Valued(rollout, rollout, value, next_value.reshape(axes))

    def _values(self, state: PPOState, obs: PyTree, carry: PyTree = ()) -> tuple[jax.Array, PyTree]:
        networks = self._networks(state.spec)
        seen, carry = networks.encode(state.actor.params, state.critic.params, obs, carry)
        return networks.value(state.critic.params, seen), carry

    def _sequence_length(self, time: int) -> int:
        """Refuses sequences that do not tile the rollout and a device's share of a minibatch."""
        if self.recurrent is None:
            return 1
        rows = replicas.share("batch_size", self.batch_size)
        length = or_default(self.sequence_length, math.gcd(time, rows))
        if self.sequence_length is None and length < min(time, rows, _SHORT_SEQUENCE):
            length = min(time, rows)
        if time % length or rows % length:
            each = " on each device" if replicas.count() > 1 else ""
            raise InputError(
                f"sequences of {length} steps must divide update_every={time} and batch_size="
                f"{rows}{each}; change one of them, or set a sequence_length that does"
            )
        return length
