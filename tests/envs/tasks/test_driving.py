"""The driving task against geometry and rewards worked by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.envs.tasks.driving import sensors, world
from jaxrl.envs.tasks.driving.world import Boxes, Car
from tests.probes import KEY

ENV = jaxrl.make_env("Driving-v0")
FAR = (500, 500, 501, 501)
depth_images = jax.jit(sensors.depth_images, static_argnums=(2, 3))
step = jax.jit(functools.partial(ENV.step, key=KEY, params=ENV.params))


def car(x=0, y=0, degrees=0, speed=0):
    return Car(np.float32([x, y]), np.float32(np.radians(degrees)), np.float32(speed))


def box(*corners):
    """From left, bottom, right and top."""
    return Boxes(*np.float32(corners).reshape(2, 1, 2))


def drive(action, steps=1, goal=(50, 0), corners=FAR, **start):
    state, _ = jax.jit(ENV.start)(car(**start), np.float32(goal), box(*corners), ENV.params)
    for _ in range(steps):
        state, outcome = step(state, np.float32(action))
    return jax.device_get((state, outcome))


def test_depth_is_the_length_of_each_ray():
    # A pixel is 2 tan(60 degrees) / 5 = 0.693 wide at a distance of 1. The wall is 3 m ahead.
    front, left, right = depth_images(car(x=1), box(4, -50, 6, 50), 5, 5)
    # Level rays: 3 sqrt(1 + u^2), for u = 0, 0.693 and 1.386.
    assert front[2].tolist() == [51, 36, 30, 36, 51]
    # Rising by 0.693, they meet the wall 3.6 m up: 3 sqrt(1 + u^2 + 0.48). The next pass over it.
    assert front[1].tolist() == [55, 42, 36, 42, 55]
    assert front[0].tolist() == [255] * 5
    # Falling by v, they meet the ground first: 1.5 / v * sqrt(1 + u^2 + v^2).
    assert front[3].tolist() == [40, 30, 26, 30, 40]
    assert front[4, 1] == 20
    # The rear cameras' foremost rays are 120 - 54.2 degrees off: 3 / cos(65.8 degrees).
    assert left[2].tolist() == [255, 255, 255, 255, 73]
    assert right[2].tolist() == [73, 255, 255, 255, 255]


def test_the_nearest_box_hides_others_and_the_cameras_turn_with_the_car():
    boxes = Boxes(np.float32([(-1, 9), (-1, 5), (-1, -4)]), np.float32([(1, 11), (1, 7), (1, -2)]))
    assert depth_images(car(degrees=90), boxes, 5, 5)[0, 2].tolist() == [255, 255, 50, 255, 255]
    assert depth_images(car(degrees=-30), boxes, 5, 5)[1, 2, 2] == 50
    assert depth_images(car(degrees=30), boxes, 5, 5)[2, 2, 2] == 20


def test_the_map_turns_with_the_car_and_keeps_a_far_goal_on_its_border():
    # Cells are 2 m. Facing north, a box 4 to 8 m ahead and 2 to 4 m west lies up and to the left.
    image = np.array(
        jax.jit(sensors.map_image, static_argnums=3)(
            car(10, 10, 90), box(6, 14, 8, 18), np.float32([60, 10]), 20
        )
    )
    assert np.argwhere(image == sensors.MAP_OBSTACLE).tolist() == [[6, 8], [7, 8]]
    assert np.argwhere(image == sensors.MAP_GOAL).tolist() == [[9, 18], [9, 19], [10, 18], [10, 19]]


@pytest.mark.parametrize(
    ("pedal", "acceleration"), [(1, 4), (0.3, 2), (-0.4, 0), (-0.45, 0), (-0.75, -4), (-1, -8)]
)
def test_the_bicycle(pedal, acceleration):
    moved = jax.jit(world.drive)(car(degrees=90, speed=4), np.float32([pedal, 0.5]), 0.1)
    np.testing.assert_allclose(moved.position, [0, 0.4], atol=1e-6)
    assert moved.heading == pytest.approx(np.pi / 2 + 0.1 * 4 * np.tan(0.25) / 2.5)
    assert moved.speed == pytest.approx(4 + 0.1 * (acceleration - 1))


def test_progress_pays_and_odometry_follows_the_motion():
    # This pedal just holds 8 m/s against the drag.
    _, outcome = drive([0.3, 0], speed=8)
    assert (outcome.reward, outcome.terminated) == (pytest.approx(0.35 * 2, abs=1e-4), False)
    state, outcome = drive([0.3, 0.5], goal=(0, 5000), speed=8)
    yaw_rate = 8 * np.tan(0.25) / 2.5
    turned = yaw_rate / 4
    chord = 2 * 8 * np.sin(turned / 2)
    expected = [8 / 15, 100, np.sin(turned), np.cos(turned), 4 * chord / 9.8, yaw_rate / 15]
    np.testing.assert_allclose(outcome.obs["odometry"], [*expected, 4 * yaw_rate / 100], atol=4e-3)
    assert state.obs["steering"].tolist() == [0, 0, 0, 0, 0.5]


@pytest.mark.parametrize(
    ("action", "steps", "layout", "reward", "ending"),
    [
        ([0.3, 0], 1, {"speed": 8, "goal": (6.5, 0)}, 120, "is_success"),
        # At top speed, past a thin wall within one step.
        ([1, 0], 1, {"speed": 16, "corners": (2, -9, 2.1, 9)}, -30, "collision"),
        ([-0.4, 0], 10, {}, -0.5, None),
        ([-0.4, 0], 11, {}, -40, "stall"),
        ([-0.399, 0], 11, {"degrees": 90}, -0.5, None),
    ],
)
def test_the_endings(action, steps, layout, reward, ending):
    _, outcome = drive(action, steps, **layout)
    assert outcome.reward == pytest.approx(reward, abs=1e-4)
    assert [name for name, flag in outcome.info.items() if flag] == [ending] * bool(ending)
    assert outcome.terminated == bool(ending)


def test_stacks_start_full_and_move_on_by_a_frame():
    state, _ = drive([0.3, 0], 2, corners=(10, -50, 12, 50), speed=8)
    assert state.obs["depth"][:, 0, 4, 8].tolist() == [100, 100, 80, 60]


def test_layouts_are_free_at_both_ends_and_defeat_steering_straight():
    def run(key):
        first, _ = ENV.reset(key, ENV.params)

        def steer(state, _):
            _, _, cos, sin, *_ = state.obs["odometry"]
            action = jnp.stack([0, jnp.clip(3 * jnp.arctan2(sin, cos), -1, 1)])
            state, outcome = ENV.step(state, action, key, ENV.params)
            return state, outcome.info["is_success"]

        room = [first.boxes.distances(end).min() for end in (first.car.position, first.goal)]
        # An episode that has ended stays where it is.
        return jnp.linalg.norm(first.goal), *room, jax.lax.scan(steer, first, length=80)[1][-1]

    distance, at_start, at_goal, arrived = jax.jit(jax.vmap(run))(jax.random.split(KEY, 100))
    assert 10 <= distance.min() < 13 < 47 < distance.max() <= 50
    assert (at_start.min() >= 8, at_goal.min() >= 5) == (True, True)
    assert 0.1 < arrived.mean() < 0.5


def test_image_sizes_are_settings():
    parts = jaxrl.make_env("Driving-v0", resolution="full", map_size=33).spec.observation_space
    assert [parts.spaces[x].shape for x in ("depth", "map")] == [(4, 3, 72, 128), (4, 33, 33)]
    with pytest.raises(jaxrl.InputError, match="camera_width must be between 5"):
        jaxrl.make_env("Driving-v0", camera_width=2)
