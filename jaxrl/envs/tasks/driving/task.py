"""The driving task of navTD3, with a bicycle among boxes in place of AirSim."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._platform.keys import fused
from jaxrl.core.settings import Settings, static
from jaxrl.core.signals import SUCCESS
from jaxrl.core.spaces import Box, Dict
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, PyTree, TimeStep
from jaxrl.core.values import Range
from jaxrl.envs.tasks.base import BuiltIn
from jaxrl.envs.tasks.driving import picture, sensors, world
from jaxrl.envs.tasks.driving.world import Boxes, Car
from jaxrl.ops.trees import select

# The cameras' height and width, and the map's side.
_SIZES = {"small": (9, 18, 20), "full": (72, 128, 80)}
_SIDE = Range(5, 1024, "between 5 and 1024")
# At top speed the car moves less than its radius per substep, so it passes through no corner.
_SUBSTEPS = 5
_STEERING_COMMANDS, _TRAIL_STEPS = 5, 256
_ODOMETRY_SCALES = np.array([15, 50, 1, 1, 9.8, 15, 100], np.float32)

_PER_METRE, _FOR_CRAWLING, _FOR_GOAL, _FOR_COLLISION, _FOR_STALL = 0.35, -0.5, 120.0, -30.0, -40.0
_CRAWLING_SPEED, _STALLING_SPEED, _STEPS_TO_GET_GOING = 0.99, 0.05, 10


class DrivingParams(Settings):
    """The image sizes and the number of obstacles."""

    resolution: Literal["small", "full"] = static(
        "small", "Default size of the camera images and the map: small or full."
    )
    camera_height: int | None = static(
        None, "Camera image height in pixels. Default: 9, or 72 at full resolution.", _SIDE
    )
    camera_width: int | None = static(
        None, "Camera image width in pixels. Default: 18, or 128 at full resolution.", _SIDE
    )
    map_size: int | None = static(
        None, "Side of the map image in pixels. Default: 20, or 80 at full resolution.", _SIDE
    )
    obstacles: int = static(40, "Number of obstacles.", Range(0, 1000, "between 0 and 1000"))

    @property
    def sizes(self) -> tuple[int, ...]:
        """The cameras' height and width, and the map's side."""
        given = self.camera_height, self.camera_width, self.map_size
        return tuple(
            size or usual for size, usual in zip(given, _SIZES[self.resolution], strict=True)
        )


class DrivingState(NamedTuple):
    """The task's state. `trail` holds recent positions for `render`, and `obs` the frame stacks."""

    car: Car
    goal: jax.Array
    boxes: Boxes
    yaw_rate: jax.Array
    steps: jax.Array
    trail: jax.Array
    obs: dict[str, jax.Array]


class Driving(BuiltIn):
    """Reach a goal without touching a box. Actions are `[pedal, steer]`.

    Observed, each oldest first: `depth`, `[frame, camera, height, width]`; `map`,
    `[frame, side, side]`; the last `steering` commands; and the present `odometry`.
    """

    params = DrivingParams()
    dt = 0.25
    stacked_frames = 4

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        (height, width, side), frames = self.params.sizes, self.stacked_frames
        parts = {
            "depth": Box(0, 255, (frames, len(sensors.CAMERA_YAWS), height, width), np.uint8),
            "map": Box(0, 255, (frames, side, side), np.uint8),
            "odometry": Box(-np.inf, np.inf, _ODOMETRY_SCALES.shape),
            "steering": Box(-1, 1, (_STEERING_COMMANDS,)),
        }
        self.spec = EnvSpec(Dict(parts), Box(-1, 1, (2,)), 1000)

    def reset(self, key: Key, params: DrivingParams) -> tuple[DrivingState, PyTree]:
        return self.start(*world.draw_layout(fused(key), params.obstacles), params)

    def start(
        self, car: Car, goal: jax.Array, boxes: Boxes, params: DrivingParams
    ) -> tuple[DrivingState, PyTree]:
        """Like `reset`, in a given layout. The stacks repeat the first frame."""
        zero = jnp.zeros((), jnp.float32)
        obs = {
            name: jnp.stack([frame] * self.stacked_frames)
            for name, frame in _frames(car, goal, boxes, params).items()
        }
        obs["odometry"] = _odometry(car, goal, zero, zero, zero)
        obs["steering"] = jnp.zeros(_STEERING_COMMANDS, jnp.float32)
        trail = jnp.tile(car.position, (_TRAIL_STEPS, 1))
        return DrivingState(car, goal, boxes, zero, jnp.zeros((), jnp.int32), trail, obs), obs

    def step(
        self, state: DrivingState, action: jax.Array, key: Key, params: DrivingParams
    ) -> tuple[DrivingState, TimeStep]:
        action, before, goal = jnp.clip(action, -1, 1), state.car, state.goal

        def substep(_: jax.Array, car: Car) -> Any:
            has_ended = jnp.logical_or(*_endings(car, state))
            return select(has_ended, car, world.drive(car, action, self.dt / _SUBSTEPS))

        car = jax.lax.fori_loop(0, _SUBSTEPS, substep, before)
        (arrived, collided), steps = _endings(car, state), state.steps + 1
        is_idle = (action[0] <= world.COASTING[1]) & (car.speed < _STALLING_SPEED)
        stalled = is_idle & (steps > _STEPS_TO_GET_GOING) & ~(arrived | collided)
        progress = _distance(before, goal) - _distance(car, goal)
        reward = jnp.select(
            [arrived, collided, stalled],
            [_FOR_GOAL, _FOR_COLLISION, _FOR_STALL],
            _PER_METRE * progress + jnp.where(car.speed < _CRAWLING_SPEED, _FOR_CRAWLING, 0),
        )

        yaw_rate = (car.heading - before.heading) / self.dt
        acceleration = jnp.linalg.norm(_velocity(car) - _velocity(before)) / self.dt
        newest = _frames(car, goal, state.boxes, params) | {"steering": action[1]}
        obs = {name: _pushed(state.obs[name], item) for name, item in newest.items()}
        yaw_acceleration = (yaw_rate - state.yaw_rate) / self.dt
        obs["odometry"] = _odometry(car, goal, acceleration, yaw_rate, yaw_acceleration)
        trail = _pushed(state.trail, car.position)
        state = DrivingState(car, goal, state.boxes, yaw_rate, steps, trail, obs)
        info = {SUCCESS: arrived, "collision": collided, "stall": stalled}
        return state, TimeStep(obs, reward, arrived | collided | stalled, info=info)

    def render(self, state: DrivingState, params: DrivingParams) -> np.ndarray:
        above = picture.from_above(state.car, state.goal, state.boxes, state.trail)
        return np.hstack([above, picture.as_seen(state.obs["depth"][-1], state.obs["map"][-1])])


def _endings(car: Car, state: DrivingState) -> tuple[jax.Array, jax.Array]:
    """Whether the car has arrived, and whether it has collided."""
    collided = state.boxes.distances(car.position).min() < world.CAR_RADIUS
    return (_distance(car, state.goal) < world.GOAL_RADIUS) & ~collided, collided


def _frames(car: Car, goal: jax.Array, boxes: Boxes, params: DrivingParams) -> dict[str, jax.Array]:
    height, width, side = params.sizes
    depth = sensors.depth_images(car, boxes, height, width)
    return {"depth": depth, "map": sensors.map_image(car, boxes, goal, side)}


def _odometry(car: Car, goal: jax.Array, *rates: jax.Array) -> jax.Array:
    """The scaled speed, goal distance and bearing, and `rates`. The car moves along its heading."""
    distance = _distance(car, goal)
    cos, sin = sensors.as_seen_from(car, goal) / jnp.maximum(distance, 1e-6)
    return jnp.stack([car.speed, distance, cos, sin, *rates]) / _ODOMETRY_SCALES


def _distance(car: Car, point: jax.Array) -> jax.Array:
    return jnp.hypot(*(point - car.position))


def _velocity(car: Car) -> jax.Array:
    return car.speed * world.direction(car.heading)


def _pushed(stack: jax.Array, newest: jax.Array) -> jax.Array:
    return jnp.concatenate([stack[1:], newest[None]])
