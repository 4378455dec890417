"""The car's depth cameras and map, as uint8 images."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.envs.tasks.driving.world import Boxes, Car, direction

CAMERA_YAWS = np.radians([0, 120, -120])
MAP_OBSTACLE, MAP_GOAL = 255, 128

_FIELD_OF_VIEW = np.radians(120)
_CAMERA_HEIGHT, _BOX_HEIGHT = 1.5, 4.0
_DEPTH_STEPS_PER_METRE = 10
_MAP_METRES = 40.0
_GOAL_MARK_RADIUS = 2.0


def depth_images(car: Car, boxes: Boxes, height: int, width: int) -> jax.Array:
    """`[camera, height, width]` depth images: each pixel's ray length in decimetres, up to 255.

    The cameras are level pinholes with square pixels. All boxes are equally high, and higher than
    the cameras, so a column of pixels sees no box but the nearest.
    """
    pixel = 2 * np.tan(_FIELD_OF_VIEW / 2) / width
    left, up = (pixel * _from_centre(count) for count in (width, height))
    yaws = (CAMERA_YAWS[:, None] + np.arctan(left)).astype(np.float32)
    # Per pixel: the metres that its ray climbs over one metre of ground.
    slope = (up[:, None] / np.hypot(1, left))[None].astype(np.float32)
    to_ground = np.where(slope < 0, _CAMERA_HEIGHT / np.abs(slope).clip(1e-9), np.inf)
    to_box = _cast(car.position, direction(car.heading + yaws), boxes)[:, None]
    to_box = jnp.where(to_box * slope > _BOX_HEIGHT - _CAMERA_HEIGHT, jnp.inf, to_box)
    length = jnp.minimum(to_box, to_ground) * np.hypot(1, slope)
    return jnp.minimum(jnp.round(_DEPTH_STEPS_PER_METRE * length), 255).astype(jnp.uint8)


def map_image(car: Car, boxes: Boxes, goal: jax.Array, side: int) -> jax.Array:
    """The `[side, side]` top-down map, with the car in the middle, facing up.

    A goal beyond the map is marked on the border, in its direction.
    """
    offsets = (_MAP_METRES / side * _from_centre(side)).astype(np.float32)
    ahead, left = offsets[:, None], offsets[None]
    cos, sin = direction(car.heading)
    x = car.position[0] + ahead * cos - left * sin
    y = car.position[1] + ahead * sin + left * cos
    low, high = (corner.T[..., None, None] for corner in boxes)
    is_taken = (x[None] >= low[0]) & (x[None] <= high[0]) & (y[None] >= low[1])
    is_taken = (is_taken & (y[None] <= high[1])).any(axis=0)

    mark = as_seen_from(car, goal)
    mark /= jnp.maximum(jnp.abs(mark).max() / (_MAP_METRES / 2 - _GOAL_MARK_RADIUS), 1)
    radius = max(_GOAL_MARK_RADIUS, _MAP_METRES / side)
    is_goal = jnp.hypot(ahead - mark[0], left - mark[1]) <= radius
    return jnp.where(is_taken, MAP_OBSTACLE, is_goal * MAP_GOAL).astype(jnp.uint8)


def as_seen_from(car: Car, point: jax.Array) -> jax.Array:
    """A point in the car's frame: its distance ahead, and to the left."""
    (x, y), (cos, sin) = point - car.position, direction(car.heading)
    return jnp.stack([x * cos + y * sin, y * cos - x * sin])


def _from_centre(count: int) -> np.ndarray:
    """The offsets of `count` pixels from their centre, in descending order."""
    return (count - 1) / 2 - np.arange(count)


def _cast(origin: jax.Array, rays: jax.Array, boxes: Boxes) -> jax.Array:
    """The distances along `[camera, column, 2]` unit rays to the first box, by the slab method."""
    inverse = 1 / jnp.where(rays == 0, 1e-12, rays)
    enters, leaves = [], []
    for axis in range(2):
        first, second = (
            (corner[:, axis, None, None] - origin[axis]) * inverse[None, ..., axis]
            for corner in boxes
        )
        enters.append(jnp.minimum(first, second))
        leaves.append(jnp.maximum(first, second))
    enter = jnp.maximum(jnp.maximum(*enters), 0)
    return jnp.where(enter <= jnp.minimum(*leaves), enter, jnp.inf).min(axis=0)
