"""The car and the boxes, in metres, seconds and radians. Angles grow to the left."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.types import Key

CAR_RADIUS, GOAL_RADIUS = 1.0, 5.0
# Half the side of the fenced square around the start.
FIELD = 60.0
COASTING = (-0.5, -0.4)

_WHEELBASE, _FULL_LOCK = 2.5, 0.5
_FULL_THROTTLE, _FULL_BRAKE, _DRAG = 4.0, 16.0, 0.25
_GOAL_DISTANCES, _BOX_SIDES = (10.0, 50.0), (3.0, 7.0)
# The clear radius at the start. The car cannot reverse, so its tightest turn (4.6) must fit.
_ROOM_AT_START = 8.0
_FAR_AWAY = 100 * FIELD


class Car(NamedTuple):
    """The car's `[2]` position, and its scalar heading and speed."""

    position: jax.Array
    heading: jax.Array
    speed: jax.Array


class Boxes(NamedTuple):
    """Axis-aligned obstacles, by their `[box, 2]` corners."""

    low: jax.Array
    high: jax.Array

    def distances(self, point: jax.Array) -> jax.Array:
        """The distance from a `[2]` point to each box; 0 within it."""
        outside = jnp.maximum(jnp.maximum(self.low - point[None], point[None] - self.high), 0)
        return jnp.hypot(outside[:, 0], outside[:, 1])


def direction(angle: jax.Array) -> jax.Array:
    """The unit vectors at these angles, along a new last axis."""
    return jnp.stack([jnp.cos(angle), jnp.sin(angle)], axis=-1)


def drive(car: Car, action: jax.Array, seconds: float) -> Car:
    """One Euler step of the kinematic bicycle, under `[pedal, steer]` in [-1, 1]."""
    pedal, steer = action
    throttle = jnp.maximum(pedal - COASTING[1], 0) / (1 - COASTING[1])
    brake = jnp.maximum(COASTING[0] - pedal, 0)
    acceleration = _FULL_THROTTLE * throttle - _FULL_BRAKE * brake - _DRAG * car.speed
    return Car(
        position=car.position + seconds * car.speed * direction(car.heading),
        heading=car.heading + seconds * car.speed * jnp.tan(_FULL_LOCK * steer) / _WHEELBASE,
        speed=jnp.maximum(car.speed + seconds * acceleration, 0),
    )


def draw_layout(key: Key, count: int) -> tuple[Car, jax.Array, Boxes]:
    """A car at rest on the origin, a goal, and the fence with `count` boxes.

    The first box blocks the straight path. Boxes too close to the start or the goal are
    moved out of sight.
    """
    keys = jax.random.split(key, 4)
    heading, bearing = jax.random.uniform(keys[0], (2,), jnp.float32, -np.pi, np.pi)
    distance = jax.random.uniform(keys[1], (), jnp.float32, *_GOAL_DISTANCES)
    start, goal = jnp.zeros(2, jnp.float32), distance * direction(bearing)
    centres = jax.random.uniform(keys[2], (count, 2), jnp.float32, -FIELD, FIELD)
    centres = centres.at[:1].set(0.55 * goal)
    halves = jax.random.uniform(keys[3], (count, 2), jnp.float32, *_BOX_SIDES) / 2
    boxes = Boxes(centres - halves, centres + halves)
    crowds = (boxes.distances(start) < _ROOM_AT_START) | (boxes.distances(goal) < GOAL_RADIUS)
    kept = (jnp.where(crowds[:, None], _FAR_AWAY, corner) for corner in boxes)
    fenced = Boxes(*(jnp.concatenate(pair) for pair in zip(kept, _fence(), strict=True)))
    return Car(start, heading, jnp.zeros((), jnp.float32)), goal, fenced


def _fence() -> tuple[np.ndarray, np.ndarray]:
    """Four boxes, so thick that the map shows nothing beyond them."""
    centres = 2 * FIELD * np.array([(1, 0), (-1, 0), (0, 1), (0, -1)], np.float32)
    halves = np.where(centres, FIELD, 3 * FIELD).astype(np.float32)
    return centres - halves, centres + halves
