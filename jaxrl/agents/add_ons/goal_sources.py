"""Add-ons that choose the goals of training episodes."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents.add_ons.base import AddOn
from jaxrl.agents.base import Agent, AnyAgent
from jaxrl.core.errors import InputError
from jaxrl.core.goals import bounded_goal_space, read_goals
from jaxrl.core.settings import static
from jaxrl.core.spaces import Box
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key


def uniform_goals(space: Box, key: Key, count: int) -> jax.Array:
    """`[count, *goal_shape]` goals within a space's bounds."""
    shape = (count, *space.shape)
    low, high = (np.broadcast_to(bound, shape) for bound in (space.low, space.high))
    return jax.random.uniform(key, shape, space.dtype, low, high)


class GoalSource(AddOn):
    """Is asked for a goal at each reset, and gets each episode's `success` in `observe`."""

    rank: ClassVar[int] = 2

    @classmethod
    def check_agent(cls, agent: Agent[Any]) -> None:
        if agent.chooses_goals:
            raise InputError(
                f"{type(agent).__name__} chooses goals already, so it takes no +{cls.name}"
            )


class Goals(GoalSource):
    """Training goals drawn uniformly, from a list or from the whole space."""

    takes_fused_keys = True
    name: ClassVar[str] = "goals"

    goals: tuple[tuple[float, ...], ...] | None = static(
        None, "Goals to train on, one per row. Default: any within the space's bounds."
    )

    def init(self, key: Key, spec: EnvSpec) -> Any:
        state = super().init(key, spec)
        jax.eval_shape(lambda: self.draw_goals(state, key, 1))
        return state

    def draw_goals(self, state: Any, key: Key, count: int) -> jax.Array:
        if self.goals is not None:
            goals = jnp.asarray(read_goals(self.goals, state.spec, "+goals"))
            return goals[jax.random.randint(key, (count,), 0, len(goals))]
        space = bounded_goal_space(state.spec, "+goals without a list of goals")
        return uniform_goals(space, key, count)


def with_goals(agent: AnyAgent, goals: Any = None, **settings: Any) -> AnyAgent:
    """Trains on the `[goal, size]` goals given, or else on uniform ones, not the environment's."""
    if isinstance(goals, jax.core.Tracer):
        raise InputError("goals are a static setting, so they must be known outside jit and vmap")
    return Goals.join(agent, goals=goals, **settings)
