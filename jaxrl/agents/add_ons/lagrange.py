"""A limit on the episodes' cost, by a Lagrange multiplier and a second critic."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from jaxrl import losses
from jaxrl.agents.add_ons.base import AddOn
from jaxrl.agents.base import Agent, AnyAgent, require_agent
from jaxrl.agents.flashsac import FlashSAC
from jaxrl.agents.parts.learner import Learner
from jaxrl.agents.parts.multiplier import COST, Multiplier, cost_of
from jaxrl.agents.ppo import PPO, Minibatch
from jaxrl.agents.sac import SAC
from jaxrl.core.errors import InputError
from jaxrl.core.settings import traced
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Batch, Key, Metrics, PyTree, Transition
from jaxrl.core.values import NON_NEGATIVE
from jaxrl.ops.statistics import masked_mean
from jaxrl.ops.streams import AgentStream


class LagrangeState(struct.PyTreeNode):
    """The multiplier, and a critic of minus the scaled cost, with its target under SAC."""

    multiplier: Multiplier
    critic: Learner
    critic_target: PyTree = None


class Lagrange(AddOn):
    """PPO- and SAC-Lagrangian (Ray et al. 2019), with a PID multiplier (arXiv:2007.03964).

    The actor ascends (reward's value - multiplier * cost's value) / (1 + multiplier). Costs are
    scaled to the size of the rewards, so the multiplier and its gains have no units.
    """

    takes_fused_keys = True
    name: ClassVar[str] = "lagrange"
    # Inside the add-ons that change rewards, which must leave the costs as they are.
    rank: ClassVar[int] = -2
    reads_signals: ClassVar[tuple[str, ...]] = (COST,)

    cost_limit: float = traced(25.0, "Limit on the mean sum of an episode's `cost`.", NON_NEGATIVE)
    lagrange_p: float = traced(1.0, "Multiplier per relative excess of the cost.", NON_NEGATIVE)
    lagrange_i: float = traced(
        30.0, "Multiplier per relative excess that lasts for `schedule_steps`.", NON_NEGATIVE
    )
    lagrange_d: float = traced(0.5, "Multiplier per relative rise of the cost.", NON_NEGATIVE)

    @classmethod
    def join(cls, agent: AnyAgent, /, **settings: Any) -> AnyAgent:
        require_agent(agent, f"+{cls.name}")
        if cls is not Lagrange:
            return super().join(agent, **settings)
        return (LagrangePPO if isinstance(agent, PPO) else LagrangeSAC).join(agent, **settings)

    @classmethod
    def check_agent(cls, agent: Agent[Any]) -> None:
        if not isinstance(agent, PPO | SAC) or isinstance(agent, FlashSAC):
            raise InputError(f"+lagrange joins ppo or sac, not {type(agent).__name__}")

    @property
    def has_schedule(self) -> bool:
        return True

    @property
    def needs_whole_episodes(self) -> bool:
        return True

    def init(self, key: Key, spec: EnvSpec) -> Any:
        other = super().init(AgentStream.COST_CRITIC.of(key), spec)
        own = LagrangeState(Multiplier.create(), other.critic, vars(other).get("critic_target"))
        return super().init(key, spec).with_add_on(self.name, own)

    def observe(self, state: Any, transitions: Transition) -> Any:
        if self.schedule_steps is None:
            raise InputError("+lagrange needs schedule_steps, the length of the run")
        multiplier = state.add_ons[self.name].multiplier.observe(
            transitions, self.cost_limit, self.schedule_steps, state.spec.max_episode_steps
        )
        return self._with(super().observe(state, transitions), multiplier=multiplier)

    def multiplier(self, state: Any) -> jax.Array:
        """The scalar Lagrange multiplier."""
        gains = self.lagrange_p, self.lagrange_i, self.lagrange_d
        value: jax.Array = state.add_ons[self.name].multiplier.value(self.cost_limit, *gains)
        return value

    def _with(self, state: Any, **changes: Any) -> Any:
        return state.with_add_on(self.name, state.add_ons[self.name].replace(**changes))

    def _paid_in_costs(self, state: Any, batch: Any) -> tuple[Any, Any]:
        """The state with the cost's critic as its own, and the batch with the costs as fines."""
        own = state.add_ons[self.name]
        reward_size, cost_size = jnp.sqrt(own.multiplier.squares)
        # Nothing gives a scale until both have been seen.
        scale = jnp.where(reward_size > 0, state.normalizer.normalize_reward(reward_size), 1)
        scale = jnp.where(cost_size > 0, scale / cost_size, 0)
        normalizer = state.normalizer.replace(passes_rewards=True)
        state = state.replace(critic=own.critic, normalizer=normalizer)
        return state, batch._replace(reward=-scale * cost_of(batch))

    def _metrics(self, state: Any, loss: jax.Array) -> Metrics:
        return {"multiplier": self.multiplier(state), "cost_critic_loss": loss}


class LagrangePPO(Lagrange, PPO):
    """`+lagrange` on PPO, with GAE for the cost too."""

    def check_spec(self, spec: EnvSpec) -> None:
        super().check_spec(spec)
        if self.recurrent is not None and self.trunk is None and not self.trunk_hidden:
            raise InputError("under +lagrange, the critics must share the cell: set trunk_hidden")

    def estimate_advantages(self, state: Any, rollout: Transition) -> Minibatch:
        rows = super().estimate_advantages(state, rollout)
        of_costs = super().estimate_advantages(*self._paid_in_costs(state, rollout))
        multiplier = self.multiplier(state)
        advantage = (rows.advantage + multiplier * of_costs.advantage) / (1 + multiplier)
        return rows._replace(advantage=advantage)

    def update(
        self, state: Any, batch: Transition, key: Key, *, step: ArrayLike | None = None
    ) -> tuple[Any, Metrics]:
        rows = super().estimate_advantages(*self._paid_in_costs(state, batch))
        own_key = AgentStream.COST_CRITIC.of(key)
        draws, minibatch_of = self._draw_minibatches(state, batch, rows, own_key, 1)
        networks = self._networks(state.spec)

        def descend(critic: Learner, draw: Any) -> tuple[Learner, jax.Array]:
            minibatch = minibatch_of(draw)

            def loss(params: PyTree) -> tuple[jax.Array, Metrics]:
                inputs = minibatch.obs, minibatch.carry, minibatch.sequences
                seen, _ = networks.encode(state.actor.params, params, *inputs)
                errors, _ = self.critic_loss(networks.value(params, seen), minibatch)
                return masked_mean(errors, minibatch.valid), {}

            critic, metrics = self.minimize(
                loss, critic, step, is_critic=True, name="loss", key=draw.key
            )
            return critic, metrics["loss"]

        critic, errors = jax.lax.scan(descend, state.add_ons[self.name].critic, draws)
        state, metrics = super().update(state, batch, key, step=step)
        return self._with(state, critic=critic), metrics | self._metrics(state, errors.mean())


class LagrangeSAC(Lagrange, SAC):
    """`+lagrange` on SAC, whose critics of the cost get no entropy bonus."""

    def check_spec(self, spec: EnvSpec) -> None:
        super().check_spec(spec)
        if self.critic_atoms:
            raise InputError("+lagrange takes no critic_atoms, whose range is that of the rewards")

    def actor_loss(
        self, params: PyTree, state: Any, batch: Batch, key: Key
    ) -> tuple[jax.Array, Metrics]:
        loss, metrics = super().actor_loss(params, state, batch, key)
        action, _ = self.policy(state, params, batch.obs).sample_and_log_prob(key)
        critics = state.add_ons[self.name].critic.params
        cost = -self.reduce_critics(self.apply_critics(state, critics, batch.obs, action))
        multiplier = self.multiplier(state)
        return (loss + multiplier * cost) / (1 + multiplier), metrics

    def update(
        self, state: Any, batch: Batch, key: Key, *, step: ArrayLike | None = None
    ) -> tuple[Any, Metrics]:
        own_key = AgentStream.COST_CRITIC.of(key)
        fines = self.prepare(*self._paid_in_costs(state, batch))
        fixed = self.in_inference_mode(state, own_key)
        policy = self.policy(fixed, fixed.actor.params, fines.next_obs)
        action, _ = policy.sample_and_log_prob(self.replica_key(own_key))
        targets = fixed.add_ons[self.name].critic_target
        next_q = self.reduce_critics(self.apply_critics(fixed, targets, fines.next_obs, action))
        target = losses.td_target(fines.reward, fines.discount, next_q)
        own = state.add_ons[self.name]
        critic, of_costs = self.minimize(
            lambda params: self.critic_loss(params, fixed, fines, target),
            own.critic,
            step,
            is_critic=True,
            name="loss",
            weight=batch.weight,
            key=own_key,
        )
        state, metrics = super().update(self._with(state, critic=critic), batch, key, step=step)
        tau = jnp.where(state.updates.is_multiple_of(self.target_delay), self.tau, 0.0)
        state = self._with(
            state, critic_target=losses.polyak(own.critic_target, critic.params, tau)
        )
        return state, metrics | self._metrics(state, of_costs["loss"])


def with_lagrange(agent: AnyAgent, **settings: Any) -> AnyAgent:
    """Keeps the episodes' sum of the signal `cost` under `cost_limit`, for PPO or SAC.

    `settings` are the add-on's, or the agent's.
    """
    return Lagrange.join(agent, **settings)
