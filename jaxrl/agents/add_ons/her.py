"""Hindsight experience replay: a relabelling memory, and a clip on the critic's target."""

from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from jaxrl.agents.add_ons.base import AddOn
from jaxrl.agents.base import Agent, AnyAgent
from jaxrl.agents.off_policy import OffPolicyAgent
from jaxrl.core.errors import InputError
from jaxrl.core.goals import goal_space
from jaxrl.core.settings import static, traced
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Batch, Key, Metrics
from jaxrl.core.values import NON_NEGATIVE
from jaxrl.envs.families import AnyEnv
from jaxrl.envs.goal_rules import relabeller
from jaxrl.memory.base import Memory
from jaxrl.memory.hindsight import Hindsight
from jaxrl.memory.replay import ReplayBuffer
from jaxrl.ops import replicas

_SMALLEST_DISCOUNT_GAP = 1e-9


class RewardRange(struct.PyTreeNode):
    """The minimum and the maximum of 0 and the rewards that were learned from."""

    low: jax.Array
    high: jax.Array

    def widened(self, rewards: jax.Array) -> "RewardRange":
        """Takes in the `[batch]` rewards of all replicas."""
        depth, height = replicas.maximum((-rewards.min(), rewards.max()))
        return RewardRange(jnp.minimum(self.low, -depth), jnp.maximum(self.high, height))

    def clip(self, values: jax.Array, gamma: ArrayLike) -> jax.Array:
        """To what such rewards can add up to: [-1 / (1 - gamma), 0] for rewards of -1 and 0."""
        horizon = 1 / jnp.maximum(1 - gamma, _SMALLEST_DISCOUNT_GAP)
        return jnp.clip(values, self.low * horizon, self.high * horizon)


class HER(AddOn, OffPolicyAgent[Any]):
    """Hindsight experience replay (Andrychowicz et al. 2017, arXiv:1707.01495)."""

    takes_fused_keys = True
    name: ClassVar[str] = "her"
    rank: ClassVar[int] = 0
    changes: ClassVar[dict[str, Any]] = {"normalize_obs": True}
    default_action_penalty: ClassVar[float | None] = 0.1

    her_strategy: Literal["future", "final", "episode"] = static(
        "future", "HER's goal selection strategy."
    )
    her_ratio: float = traced(8.0, "Relabelled transitions per original one.", NON_NEGATIVE)
    her_clip_target: bool = static(True, "Clips the critic's target to the possible returns.")

    @classmethod
    def check_agent(cls, agent: Agent[Any]) -> None:
        if not isinstance(agent, OffPolicyAgent):
            raise InputError(
                f"+her relabels a replay buffer, and {type(agent).__name__} has none; "
                "use ddpg, td3, sac, flashsac or dqn"
            )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.normalize_reward:
            raise InputError("+her changes the rewards, so it cannot take normalize_reward")

    def init(self, key: Key, spec: EnvSpec) -> Any:
        goal_space(spec, "+her")
        state = super().init(key, spec)
        return state.with_add_on(HER.name, RewardRange(*jnp.zeros(2, jnp.float32)))

    def make_memory(self, env: AnyEnv) -> Memory:
        buffer = super().make_memory(env)
        if not (isinstance(buffer, ReplayBuffer) and type(buffer).sample is ReplayBuffer.sample):
            raise InputError(
                f"+her samples a plain ReplayBuffer, and cannot use {type(buffer).__name__}.sample"
            )
        return Hindsight(
            buffer,
            relabeller(env, "+her"),
            self.her_strategy,
            self.her_ratio,
            longest_episode=env.spec.max_episode_steps,
        )

    def update(
        self, state: Any, batch: Batch, key: Key, *, step: ArrayLike | None = None
    ) -> tuple[Any, Metrics]:
        state = state.with_add_on(HER.name, state.add_ons[HER.name].widened(batch.reward))
        return super().update(state, batch, key, step=step)

    def clip_target(self, state: Any, target: jax.Array) -> jax.Array:
        target = super().clip_target(state, target)
        rewards: RewardRange = state.add_ons[HER.name]
        return rewards.clip(target, self.gamma) if self.her_clip_target else target


def with_her(agent: AnyAgent, **settings: Any) -> AnyAgent:
    """Adds hindsight replay to an agent with a replay buffer, and turns on `normalize_obs`.

    `train` and `make_train` then relabel the goals of what they sample. `settings` are the
    add-on's, such as `her_strategy`, or the agent's.
    """
    return HER.join(agent, **settings)
