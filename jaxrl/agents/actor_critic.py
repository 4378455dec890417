"""The networks and hyperparameters that DDPG, TD3 and SAC share. Their updates are their own."""

import dataclasses
from typing import ClassVar, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl import losses
from jaxrl.agents.off_policy import OffPolicyAgent, OffPolicyState
from jaxrl.agents.parts.critics import Critics, Reduction, categorical_loss, categorical_target
from jaxrl.agents.parts.driving import DrivingCritic, check_unsigned_actions, with_action_layers
from jaxrl.agents.parts.learner import Learner, Optimizer
from jaxrl.core.counters import Clock
from jaxrl.core.errors import InputError
from jaxrl.core.settings import part_of, static, traced
from jaxrl.core.spaces import Box, Discrete
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Batch, Key, Metrics, PyTree
from jaxrl.core.values import COUNT, FRACTION, NON_NEGATIVE, SIZE, Range, or_default
from jaxrl.networks.calls import call_network, init_network
from jaxrl.networks.inputs import without_privileged
from jaxrl.ops.trees import select


class ActorCriticState(OffPolicyState):
    """What the states of DDPG, TD3 and SAC share. `critic.params` has an entry for each critic."""

    actor: Learner


State = TypeVar("State", bound=ActorCriticState)


class ActorCriticAgent(OffPolicyAgent[State], includes=[DrivingCritic]):
    """An actor with actions in [-1, 1], and Q functions with target networks."""

    # Numbers that the actor gives for each dimension of the action.
    outputs_per_action: ClassVar[int] = 1
    default_action_penalty: ClassVar[float | None] = None
    network_settings: ClassVar[tuple[str, ...]] = (
        *OffPolicyAgent.network_settings, "critic_action_layers", "critic_unsigned_actions",
        "critic_atoms", "value_min", "value_max", "num_critics",
    )  # fmt: skip

    num_critics: int = static(2, "Number of critics.", COUNT)
    critic_reduction: Reduction = static("min", "Combines the critics' values: `min` or `mean`.")
    noise_steps: int | None = static(
        None, "Most steps for which exploration holds its noise. Default: new at each step.", COUNT
    )
    random_warmup: bool = static(True, "Acts uniformly at random during `warmup_steps`.")
    random_actions: float | None = traced(
        None, "Probability of a uniformly random action while exploring.", FRACTION
    )
    critic_weight_decay: float = traced(0.0, "L2 penalty on the critics' weights.", NON_NEGATIVE)
    action_penalty: float | None = traced(
        None, "Weight of the mean squared action in the actor's loss.", NON_NEGATIVE
    )
    target_delay: int = static(1, "Actor updates per Polyak step of the target networks.", SIZE)
    critic_atoms: int | None = static(
        None,
        "Number of atoms of distributional (C51) critics. Default: scalar critics.",
        Range(2, SIZE.high, "2 or more"),
    )
    value_min: float | None = traced(None, "Lowest return of a distributional critic.")
    value_max: float | None = traced(None, "Highest return of a distributional critic.")

    def __post_init__(self) -> None:
        super().__post_init__()
        low = self.value_min
        high = self.value_max
        if self.critic_atoms and (low is None or high is None):
            raise InputError(
                "critic_atoms needs value_min and value_max, the range of the discounted returns"
            )
        if isinstance(low, float) and isinstance(high, float) and low >= high:
            raise InputError(f"value_min={low} must be below value_max={high}")

    def make_critics(self, spec: EnvSpec) -> Critics:
        """The `Critics` that the settings ask for."""
        module = self.make_network(spec, self.critic_atoms or 1, is_critic=True, privileged=True)
        if self.critic is None:
            module = with_action_layers(part_of(self, DrivingCritic), module)
        if not self.critic_atoms:
            return Critics(module)
        assert self.value_min is not None
        assert self.value_max is not None
        spacing = (self.value_max - self.value_min) / (self.critic_atoms - 1)
        places = jnp.arange(self.critic_atoms, dtype=jnp.float32)
        return Critics(module, self.value_min + spacing * places)

    def make_optimizer(self, step: ArrayLike | None, *, is_critic: bool = False) -> Optimizer:
        optimizer = super().make_optimizer(step, is_critic=is_critic)
        weight_decay = self.critic_weight_decay if is_critic else None
        return dataclasses.replace(optimizer, weight_decay=weight_decay)

    def q_values(self, state: State, obs: PyTree, action: jax.Array) -> jax.Array:
        """Each critic's values, `[critic, batch]`, of raw observations and actions in [-1, 1]."""
        obs = state.normalizer.normalize_obs(obs)
        return self.apply_critics(state, state.critic.params, obs, action)

    def apply_actor(self, state: State, params: PyTree, obs: PyTree) -> jax.Array:
        """For a loss: the actor's outputs before the tanh, from normalised observations."""
        return call_network(self._actor(state.spec), params, without_privileged(obs))

    def apply_critics(
        self, state: State, params: PyTree, obs: PyTree, action: jax.Array, *, logits: bool = False
    ) -> jax.Array:
        """For a loss: the `[critic, batch]` Q values of normalised observations.

        Args:
            state: The agent's.
            params: A tuple with one entry per critic, such as `state.critic.params`.
            obs: `[batch, ...]`, from a batch that `prepare` has normalised.
            action: `[batch, action_size]`, in [-1, 1].
            logits: With `critic_atoms`, gives the `[critic, batch, atom]` logits instead.
        """
        critics = self.make_critics(state.spec)
        if logits:
            return critics.outputs(params, obs, action)
        return critics.values(params, obs, action)

    def reduce_critics(self, q_values: jax.Array) -> jax.Array:
        """For a loss: `[batch]` values from `[critic, batch]` ones, by `critic_reduction`."""
        if self.critic_reduction == "mean":
            return q_values.mean(axis=0)
        return losses.clipped_double_q(q_values)

    def critic_loss(
        self, params: PyTree, state: State, batch: Batch, target: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """The `[batch]` losses sum_i (Q_i(s, a) - y)^2 of the critics' `params`, and metrics."""
        if self.critic_atoms:
            return self.distributional_loss(params, state, batch, target)
        q_values = self.apply_critics(state, params, batch.obs, batch.action)
        td_error = q_values - target[None]
        return (td_error**2).sum(axis=0), {"q_value": q_values.mean(), "td_error": td_error}

    def distributional_target(
        self, state: State, batch: Batch, next_action: jax.Array, bonus: jax.Array | None = None
    ) -> jax.Array:
        """With `critic_atoms`: the `[batch, atom]` target, with any `[batch]` entropy `bonus`."""

        def backup(next_value: jax.Array) -> jax.Array:
            if bonus is not None:
                return losses.td_target(batch.reward, batch.discount, next_value + bonus)
            target = losses.td_target(batch.reward, batch.discount, next_value)
            return self.clip_target(state, target)

        logits = self.apply_critics(
            state, state.critic_target, batch.next_obs, next_action, logits=True
        )
        return categorical_target(logits, self._atoms(state), backup, self.critic_reduction)

    def distributional_loss(
        self, params: PyTree, state: State, batch: Batch, target: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """With `critic_atoms`: the `[batch]` cross-entropies to that target, and metrics."""
        logits = self.apply_critics(state, params, batch.obs, batch.action, logits=True)
        return categorical_loss(logits, target, self._atoms(state))

    def action_cost(self, action: jax.Array) -> ArrayLike:
        """For an actor's loss: `action_penalty` on each row of `[batch, size]` actions."""
        weight = or_default(self.action_penalty, self.default_action_penalty)
        return 0.0 if weight is None else weight * jnp.mean(action**2, axis=1)

    def init_networks(self, key: Key, spec: EnvSpec) -> ActorCriticState:
        """The state that DDPG, TD3 and SAC share. The critics' targets start as copies."""
        self.check_spec(spec)
        space = spec.flat_action_space
        if not isinstance(space, Box):
            others = "ppo, pqn or dqn" if isinstance(space, Discrete) else "ppo"
            raise InputError(
                f"{type(self).__name__} needs continuous actions, but the environment's are "
                f"{spec.action_space}; use {others}"
            )
        check_unsigned_actions(part_of(self, DrivingCritic), space.size)
        obs = spec.example_obs(2)
        action = jnp.zeros((2, *spec.action_shape), "float32")
        actor_key, *critic_keys = jax.random.split(key, 1 + self.num_critics)
        outputs = self.outputs_per_action * space.size
        actor = init_network(
            self._actor(spec), actor_key, without_privileged(obs), size=outputs, role="actor"
        )
        critics = self.make_critics(spec).init(critic_keys, obs, action)
        return ActorCriticState(
            spec=spec,
            normalizer=self.init_normalizer(spec),
            actor=self.init_learner(actor),
            critic=self.init_learner(critics, is_critic=True),
            # A buffer that appears twice in the state could not be donated.
            critic_target=jax.tree.map(jnp.copy, critics),
            updates=Clock.at(0),
        )

    def mix_in_random(self, action: jax.Array, key: Key, step: ArrayLike | None) -> jax.Array:
        """Replaces actions by uniform ones: all in the warm-up, and then by `random_actions`."""
        uniform = jax.random.uniform(key, action.shape, action.dtype, -1, 1)
        if self.random_actions is not None:
            chance = jax.random.uniform(jax.random.fold_in(key, 1), (len(action),))
            action = select(chance < self.random_actions, uniform, action)
        if not self.random_warmup or step is None:
            return action
        return jnp.where(jnp.less(step, float(self.warmup_steps)), uniform, action)

    def _actor(self, spec: EnvSpec) -> nn.Module:
        return self.make_network(spec, self.outputs_per_action * spec.flat_action_space.size)

    def _atoms(self, state: State) -> jax.Array:
        """The `[atom]` returns of distributional critics."""
        atoms = self.make_critics(state.spec).atoms
        assert atoms is not None
        return atoms
