"""Prioritised experience replay: its memory, and the schedule of its importance weights."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl.agents.add_ons.base import AddOn
from jaxrl.agents.base import Agent, AnyAgent
from jaxrl.agents.off_policy import OffPolicyAgent
from jaxrl.core.errors import InputError
from jaxrl.core.settings import traced
from jaxrl.core.types import Key, Metrics, has_row_errors
from jaxrl.core.values import FRACTION
from jaxrl.envs.families import AnyEnv
from jaxrl.memory.base import Memory
from jaxrl.memory.prioritized import PrioritizedReplayBuffer
from jaxrl.memory.replay import ReplayBuffer


class PER(AddOn, OffPolicyAgent[Any]):
    """Prioritised experience replay (Schaul et al. 2016, arXiv:1511.05952)."""

    takes_fused_keys = True
    name: ClassVar[str] = "per"
    # Inside HER, which relabels what this draws.
    rank: ClassVar[int] = -1
    supports_multi_agent: ClassVar[bool] = True

    per_alpha: float = traced(0.6, "Exponent of the priorities; 0 samples uniformly.", FRACTION)
    per_beta: float = traced(
        0.4,
        "Initial exponent of the importance weights, which is annealed to 1 over `schedule_steps`.",
        FRACTION,
    )

    @classmethod
    def check_agent(cls, agent: Agent[Any]) -> None:
        if not isinstance(agent, OffPolicyAgent):
            raise InputError(
                f"+per prioritises a replay buffer, and {type(agent).__name__} has none; "
                "use ddpg, td3, sac, flashsac or dqn"
            )

    @property
    def has_schedule(self) -> bool:
        return True

    def make_memory(self, env: AnyEnv) -> Memory:
        buffer = super().make_memory(env)
        if type(buffer) is not ReplayBuffer:
            raise InputError(f"+per replaces a jaxrl.ReplayBuffer, not a {type(buffer).__name__}")
        # Only `update` knows the step, so it applies the exponent.
        return PrioritizedReplayBuffer(**vars(buffer), alpha=self.per_alpha, beta=1.0)

    def update(
        self, state: Any, batch: Any, key: Key, *, step: ArrayLike | None = None
    ) -> tuple[Any, Metrics]:
        if batch.weight is None:
            raise InputError(
                "+per needs a batch with weights; sample it from agent.make_memory(env)"
            )
        beta: ArrayLike = self.per_beta
        if step is not None and self.schedule_steps is not None:
            beta += (1 - self.per_beta) * jnp.minimum(step / self.schedule_steps, 1)
        batch = batch._replace(weight=batch.weight**beta)
        state, metrics = super().update(state, batch, key, step=step)
        if not has_row_errors(metrics):
            raise InputError(
                "+per needs each row's error: report it as td_error from the critic's loss, and "
                "call minimize with weight=batch.weight"
            )
        return state, metrics


def with_per(agent: AnyAgent, **settings: Any) -> AnyAgent:
    """Adds prioritised experience replay to any agent with a replay buffer.

    `settings` are the add-on's, such as `per_alpha`, or the agent's.
    """
    return PER.join(agent, **settings)
