"""Deep Q-learning."""

from typing import Literal

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxrl import losses
from jaxrl.agents.base import Rate
from jaxrl.agents.off_policy import OffPolicyAgent, OffPolicyState
from jaxrl.agents.parts.exploration import EpsilonSchedule, LastUpdate, epsilon_at, explore_choices
from jaxrl.agents.parts.q_network import (
    action_at,
    allowed_outputs,
    check_no_actor,
    index_of,
    init_q_network,
    q_network,
)
from jaxrl.core.counters import Clock
from jaxrl.core.settings import static, traced
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Batch, Key, Metrics, PyTree
from jaxrl.core.values import POSITIVE, or_default
from jaxrl.networks.calls import call_network
from jaxrl.networks.inputs import without_privileged
from jaxrl.networks.modes import for_acting
from jaxrl.ops.distributions import Categorical, masked, pick


class DQNState(OffPolicyState):
    """The state of DQN.

    Attributes:
        critic: The `Learner` of its one network.
        critic_target: Parameters like the critic's.
        updates: The count of updates, with `add(1)` and `is_multiple_of(n)`.
        last_update: The environment `step` of the last update.
    """

    last_update: LastUpdate


class DQN(EpsilonSchedule, OffPolicyAgent[DQNState]):
    """Double DQN (van Hasselt et al. 2016, arXiv:1509.06461).

    Q(s, a) regresses on y = r + discount * Q'(s', argmax Q(s', .)), where Q' is a copy that is
    renewed every `target_every` steps. Where `step` is not given, each update counts as one.
    """

    takes_fused_keys = True  # JAX's random bits, but faster on a CPU: see _platform/keys.py.

    learning_rate: Rate = 1e-3
    hidden: tuple[int, ...] = (128, 128)
    batch_size: int = 128
    replay_size: int = 5000
    warmup_steps: int = 128
    tau: float = 1.0

    double: bool = static(True, "Double DQN: the online network chooses the next action.")
    loss: Literal["mse", "huber"] = static("mse", "Loss on the TD error.")
    target_every: float = traced(
        100.0, "Environment steps between updates of the target network.", POSITIVE
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_no_actor(self)

    def init(self, key: Key, spec: EnvSpec) -> DQNState:
        """Initialises the network; the target starts as a copy."""
        params = init_q_network(self, key, spec)
        return DQNState(
            spec=spec,
            normalizer=self.init_normalizer(spec),
            critic=self.init_learner(params, is_critic=True),
            critic_target=jax.tree.map(jnp.copy, params),
            updates=Clock.at(0),
            last_update=LastUpdate(jnp.zeros((), jnp.float32)),
        )

    def act(
        self,
        state: DQNState,
        obs: PyTree,
        carry: PyTree,
        key: Key,
        *,
        step: ArrayLike | None = None,
        explore: bool = True,
    ) -> tuple[jax.Array, PyTree, PyTree]:
        """Acts greedily or explores, among the allowed actions."""
        q_values = self.q_values(for_acting(state, key, explore=explore), obs)
        mask = allowed_outputs(state.spec, obs)
        if explore:
            epsilon = self.epsilon(or_default(step, state.last_update.step))
            index = explore_choices(self, q_values, key, epsilon, mask)
        else:
            index = Categorical(masked(q_values, mask)).mode()
        return action_at(state.spec, index), (), carry

    def update(
        self, state: DQNState, batch: Batch, key: Key, *, step: ArrayLike | None = None
    ) -> tuple[DQNState, Metrics]:
        """One gradient step of the network and, when it is due, a step of the target network."""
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

        updates = state.updates.add(1)
        now = jnp.asarray(or_default(step, updates.as_float()), jnp.float32)
        # Updates need not fall on the multiples of the period, so a modulo would miss most.
        is_due = now // self.target_every != state.last_update.step // self.target_every
        tau = jnp.where(is_due, self.tau, 0.0)
        state = state.replace(
            critic=critic,
            critic_target=losses.polyak(state.critic_target, critic.params, tau),
            updates=updates,
            last_update=LastUpdate(now),
        )
        if self.exploration == "epsilon_greedy":
            metrics["epsilon"] = self.epsilon(now)
        return state, metrics

    def td_target(self, state: DQNState, batch: Batch, key: Key) -> jax.Array:
        """The `[batch]` targets y of a normalised batch."""
        q_target = self.apply_critic(state, state.critic_target, batch.next_obs)
        q_online = q_target
        if self.double:
            q_online = self.apply_critic(state, state.critic.params, batch.next_obs)
        mask = allowed_outputs(state.spec, batch.next_obs)
        next_value = losses.double_q(q_target, q_online, mask)
        return self.clip_target(state, losses.td_target(batch.reward, batch.discount, next_value))

    def critic_loss(
        self, params: PyTree, state: DQNState, batch: Batch, target: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """The `[batch]` squared or Huber losses of Q(s, a) - y under `params`, and metrics."""
        q_values = self.apply_critic(state, params, batch.obs)
        q_value = pick(q_values, index_of(state.spec, batch.action))
        td_error = q_value - target
        loss = td_error**2 if self.loss == "mse" else optax.huber_loss(td_error)
        return loss, {"q_value": q_value.mean(), "td_error": td_error}

    def apply_critic(self, state: DQNState, params: PyTree, obs: PyTree) -> jax.Array:
        """For a loss: the `[batch, n]` Q values of normalised observations."""
        return call_network(q_network(self, state.spec), params, without_privileged(obs))

    def q_values(self, state: DQNState, obs: PyTree) -> jax.Array:
        """The `[batch, n]` values of raw observations, masked actions included."""
        return self.apply_critic(state, state.critic.params, state.see(obs))

    def epsilon(self, step: ArrayLike) -> jax.Array:
        """The probability of a random action after so many steps."""
        return epsilon_at(self, step)
