"""A point that must reach a goal in a square: p <- p + stride * a."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._platform.keys import fused
from jaxrl.core.settings import Settings, static, traced
from jaxrl.core.spaces import Box
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key
from jaxrl.core.values import POSITIVE
from jaxrl.envs.tasks.base import BuiltIn
from jaxrl.envs.tasks.canvas import BODY, GOAL, INK, Canvas
from jaxrl.envs.tasks.goal_task import GoalState, GoalTask, goal_observations

# Walls are `[wall, end, xy]` centre lines. This U-shaped wall surrounds the origin.
_U = np.array([[(-2, 3), (-2, -2)], [(-2, -2), (2, -2)], [(2, -2), (2, 3)]], np.float32)
# Eight lanes from the bottom to the top, joined on the right and on the left in turn.
_LANES = np.array(
    [[(-10 * (-1) ** i, 2.5 * i - 7.5), (7.5 * (-1) ** i, 2.5 * i - 7.5)] for i in range(7)],
    np.float32,
)
_NO_WALLS = np.zeros((0, 2, 2), np.float32)
# Wider than a step, so the point cannot tunnel; within the tolerance, so every goal is reachable.
_WALL_HALF_WIDTH = 0.25


def _spec(half_side: float, max_episode_steps: int) -> EnvSpec:
    square = Box(-half_side, half_side, (2,))
    return EnvSpec(goal_observations(square, square), Box(-1, 1, (2,)), max_episode_steps)


class _Point(BuiltIn, GoalTask):
    half_side: ClassVar[float]
    stride: ClassVar[float] = 0.1
    dt = 0.05

    def advance(self, world: jax.Array, action: jax.Array, params: Any) -> tuple[jax.Array, bool]:
        wanted = world + self.stride * jnp.clip(action, -1, 1)
        wanted = jnp.clip(wanted, -self.half_side, self.half_side)
        walls = self._walls(params)
        if not len(walls):
            return wanted, False
        # An axis at a time, so that the point slides along a wall.
        for axis in range(2):
            moved = world.at[axis].set(wanted[axis])
            world = jnp.where(_is_in_wall(moved, walls), world, moved)
        return world, False

    def look(self, world: jax.Array) -> tuple[jax.Array, jax.Array]:
        return world, world

    def render(self, state: GoalState, params: Any) -> np.ndarray:
        edge = 1.05 * self.half_side
        canvas = Canvas(left=-edge, right=edge, bottom=-edge, top=edge, width=320)
        canvas.disc(tuple(state.goal), params.tolerance, GOAL)
        for wall in self._walls(params):
            canvas.line(list(map(tuple, wall)), 2 * _WALL_HALF_WIDTH, INK)
        canvas.disc(tuple(state.world), 0.03 * self.half_side, BODY)
        return canvas.pixels()

    def _walls(self, params: Any) -> np.ndarray:
        return _NO_WALLS

    def _anywhere(self, key: Key, *count: int) -> jax.Array:
        side = self.half_side
        return jax.random.uniform(fused(key), (*count, 2), jnp.float32, -side, side)


class PointReachParams(Settings):
    """The success criterion."""

    tolerance: float = traced(0.05, "Distance to the goal that counts as success.", POSITIVE)


class PointReach(_Point):
    """Get from anywhere to anywhere, and stay there."""

    half_side: ClassVar[float] = 1.0
    reward_elsewhere: ClassVar[float] = -1.0
    ends_at_goal: ClassVar[bool] = False
    spec = _spec(half_side, 50)
    params = PointReachParams()

    def start(self, key: Key, params: PointReachParams) -> GoalState:
        return GoalState(*self._anywhere(key, 2))


class PointUMazeParams(PointReachParams):
    """The success criterion, and the maze."""

    tolerance: float = 0.5
    wall: bool = static(True, "Whether the maze has its U-shaped wall.")


class PointUMaze(_Point):
    """Get from the origin, inside a U, to anywhere (after Florensa et al. 2018)."""

    half_side: ClassVar[float] = 5.0
    reward_elsewhere: ClassVar[float] = 0.0
    ends_at_goal: ClassVar[bool] = True
    spec = _spec(half_side, 500)
    params = PointUMazeParams()

    def start(self, key: Key, params: PointUMazeParams) -> GoalState:
        return GoalState(jnp.zeros(2, jnp.float32), self._anywhere(key))

    def _walls(self, params: PointUMazeParams) -> np.ndarray:
        return _U if params.wall else _NO_WALLS


class PointWindingMaze(_Point):
    """Get from a corner to anywhere, along a corridor that is seven times the square's side."""

    half_side: ClassVar[float] = 10.0
    stride: ClassVar[float] = 0.4
    reward_elsewhere: ClassVar[float] = 0.0
    ends_at_goal: ClassVar[bool] = True
    spec = _spec(half_side, 500)
    params = PointReachParams(tolerance=0.5)

    def start(self, key: Key, params: PointReachParams) -> GoalState:
        return GoalState(jnp.full(2, -9, jnp.float32), self._anywhere(key))

    def _walls(self, params: PointReachParams) -> np.ndarray:
        return _LANES


def _is_in_wall(point: jax.Array, walls: np.ndarray) -> jax.Array:
    low = walls.min(axis=1) - _WALL_HALF_WIDTH
    high = walls.max(axis=1) + _WALL_HALF_WIDTH
    return jnp.any(((point[None] > low) & (point[None] < high)).all(axis=1))
