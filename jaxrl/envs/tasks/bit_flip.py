"""The bit flipping task of Andrychowicz et al. 2017."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._platform.keys import fused
from jaxrl.core.settings import Settings, static
from jaxrl.core.spaces import Discrete, MultiBinary
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key
from jaxrl.core.values import Range
from jaxrl.envs.tasks.base import BuiltIn
from jaxrl.envs.tasks.canvas import BODY, GOAL, INK, Canvas
from jaxrl.envs.tasks.goal_task import GoalState, GoalTask, goal_observations


class BitFlipParams(Settings):
    """The task's size."""

    bits: int = static(
        30,
        "Number of bits, which is also the time limit.",
        Range(1, 10**6, "between 1 and 1000000"),
    )


class BitFlip(BuiltIn, GoalTask):
    """Turn one string of bits into another, a flip at a time."""

    reward_elsewhere: ClassVar[float] = -1.0
    # Every action flips a bit, so the agent could not stay at the goal.
    ends_at_goal: ClassVar[bool] = True
    dt = 0.3
    params = BitFlipParams()

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        bits = MultiBinary(self.params.bits)
        self.spec = EnvSpec(goal_observations(bits, bits), Discrete(bits.size), bits.size)

    def start(self, key: Key, params: BitFlipParams) -> GoalState:
        bits, goal = jax.random.bernoulli(fused(key), shape=(2, params.bits))
        goal = goal.at[0].set(goal[0] ^ (bits == goal).all())
        return GoalState(bits.astype(jnp.int8), goal.astype(jnp.int8))

    def advance(
        self, world: jax.Array, action: jax.Array, params: BitFlipParams
    ) -> tuple[jax.Array, bool]:
        return jnp.where(jnp.arange(params.bits) == action, 1 - world, world), False

    def look(self, world: jax.Array) -> tuple[jax.Array, jax.Array]:
        return world, world

    def is_reached(self, achieved: jax.Array, desired: jax.Array, params: Any) -> jax.Array:
        return jnp.all(achieved == desired)

    def render(self, state: GoalState, params: BitFlipParams) -> np.ndarray:
        canvas = Canvas(left=-1, right=params.bits, bottom=-1, top=2, width=480)
        for place, (bit, wanted) in enumerate(zip(*state, strict=True)):
            canvas.disc((place, 1), 0.4 if wanted else 0.15, INK)
            canvas.disc((place, 0), 0.4 if bit else 0.15, GOAL if bit == wanted else BODY)
        return canvas.pixels()
