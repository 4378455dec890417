"""The observations, rewards, terminations and initial states of Gymnasium's v5 MuJoCo tasks.

A task's fields are the arguments of Gymnasium's class, and its reward terms have Gymnasium's names.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.core.types import Key

Range = tuple[float, float]
Terms = dict[str, jax.Array]


class Readings(NamedTuple):
    """What the tasks read of `MjData`. As in MuJoCo, all but `qpos`, `qvel` and `act` lag."""

    qpos: jax.Array
    qvel: jax.Array
    qacc: jax.Array
    act: jax.Array
    xpos: jax.Array
    xipos: jax.Array
    site_xpos: jax.Array
    cinert: jax.Array
    cvel: jax.Array
    cfrc_ext: jax.Array
    qfrc_actuator: jax.Array
    qfrc_constraint: jax.Array


class Moment(NamedTuple):
    """What a task's methods get.

    Attributes:
        model: The `mjx.Model`.
        mj_model: The `MjModel`, for names.
        data: The readings.
        velocity: The mean velocity of the task's `position` over the last step.
    """

    model: Any
    mj_model: Any
    data: Readings
    velocity: jax.Array

    def body(self, name: int | str) -> jax.Array:
        """The position of a body's frame."""
        return self.data.xpos[self.mj_model.body(name).id]


@dataclass(frozen=True)
class Task:
    """A task on one model.

    Attributes:
        travels_in: How many of the first coordinates place the robot on the floor.
    """

    travels_in: ClassVar[int] = 0
    max_episode_steps: ClassVar[int] = 1000

    xml_file: str = ""
    frame_skip: int = 5

    def start(self, key: Key, model: Any) -> tuple[jax.Array, jax.Array]:
        """Draws `qpos` and `qvel`."""
        raise NotImplementedError

    def observe(self, now: Moment) -> list[jax.Array]:
        """The parts of the observation."""
        raise NotImplementedError

    def reward_terms(self, now: Moment, action: jax.Array) -> Terms:
        """The terms whose sum is the reward."""
        raise NotImplementedError

    def has_terminated(self, now: Moment) -> jax.Array:
        return jnp.array(False)

    def position(self, now: Moment) -> jax.Array:
        """The `[travels_in]` place of the point whose velocity is rewarded."""
        return now.data.qpos[: self.travels_in]


@dataclass(frozen=True)
class _NearRest(Task):
    """Starts near the model's own pose, with uniform noise but for a normal velocity in some."""

    has_normal_velocity: ClassVar[bool] = False

    reset_noise_scale: float = 0.1

    def start(self, key: Key, model: Any) -> tuple[jax.Array, jax.Array]:
        position_key, velocity_key = jax.random.split(key)
        draw = jax.random.normal if self.has_normal_velocity else _uniform
        qpos = model.qpos0 + self.reset_noise_scale * _uniform(position_key, (model.nq,))
        return qpos, self.reset_noise_scale * draw(velocity_key, (model.nv,))


@dataclass(frozen=True)
class _Mobile(_NearRest):
    """A robot whose place on the floor is hidden from it."""

    travels_in: ClassVar[int] = 2

    ctrl_cost_weight: float = 0.1
    exclude_current_positions_from_observation: bool = True

    def observe(self, now: Moment) -> list[jax.Array]:
        hidden = self.travels_in if self.exclude_current_positions_from_observation else 0
        return [now.data.qpos[hidden:], now.data.qvel]


@dataclass(frozen=True)
class _Runner(_Mobile):
    """A robot that is paid for its speed along x."""

    forward_reward_weight: float = 1.0

    def reward_terms(self, now: Moment, action: jax.Array) -> Terms:
        return {
            "reward_forward": self.forward_reward_weight * now.velocity[0],
            "reward_ctrl": -self.ctrl_cost_weight * _squares(action),
        }


@dataclass(frozen=True)
class _Upright(_Runner):
    """A runner that is also paid while it has not fallen."""

    healthy_reward: float = 1.0
    terminate_when_unhealthy: bool = True

    def is_healthy(self, data: Readings) -> jax.Array:
        raise NotImplementedError

    def reward_terms(self, now: Moment, action: jax.Array) -> Terms:
        survival = self.healthy_reward * self.is_healthy(now.data)
        return super().reward_terms(now, action) | {"reward_survive": survival}

    def has_terminated(self, now: Moment) -> jax.Array:
        return ~self.is_healthy(now.data) & self.terminate_when_unhealthy


@dataclass(frozen=True)
class HalfCheetah(_Runner):
    """A planar robot with two legs."""

    travels_in: ClassVar[int] = 1
    has_normal_velocity: ClassVar[bool] = True

    xml_file: str = "half_cheetah.xml"


@dataclass(frozen=True)
class Swimmer(_Runner):
    """Three links in a viscous fluid."""

    xml_file: str = "swimmer.xml"
    frame_skip: int = 4
    ctrl_cost_weight: float = 1e-4


@dataclass(frozen=True)
class Walker2d(_Upright):
    """A planar biped."""

    travels_in: ClassVar[int] = 1

    xml_file: str = "walker2d_v5.xml"
    frame_skip: int = 4
    ctrl_cost_weight: float = 1e-3
    reset_noise_scale: float = 5e-3
    healthy_z_range: Range = (0.8, 2.0)
    healthy_angle_range: Range = (-1.0, 1.0)

    def observe(self, now: Moment) -> list[jax.Array]:
        qpos, qvel = super().observe(now)
        return [qpos, qvel.clip(-10, 10)]

    def is_healthy(self, data: Readings) -> jax.Array:
        is_high = _within(data.qpos[1], self.healthy_z_range)
        return is_high & _within(data.qpos[2], self.healthy_angle_range)


@dataclass(frozen=True)
class Hopper(Walker2d):
    """A planar leg."""

    xml_file: str = "hopper.xml"
    healthy_z_range: Range = (0.7, math.inf)
    healthy_angle_range: Range = (-0.2, 0.2)
    healthy_state_range: Range = (-100.0, 100.0)

    def is_healthy(self, data: Readings) -> jax.Array:
        state = jnp.concatenate([data.qpos[2:], data.qvel])
        return super().is_healthy(data) & _within(state, self.healthy_state_range)


@dataclass(frozen=True)
class Ant(_Upright):
    """A quadruped."""

    has_normal_velocity: ClassVar[bool] = True

    xml_file: str = "ant.xml"
    ctrl_cost_weight: float = 0.5
    contact_cost_weight: float = 5e-4
    main_body: int | str = 1
    healthy_z_range: Range = (0.2, 1.0)
    contact_force_range: Range = (-1.0, 1.0)
    include_cfrc_ext_in_observation: bool = True

    def position(self, now: Moment) -> jax.Array:
        return now.body(self.main_body)[:2]

    def observe(self, now: Moment) -> list[jax.Array]:
        forces = now.data.cfrc_ext[1:].clip(*self.contact_force_range)
        return super().observe(now) + ([forces] if self.include_cfrc_ext_in_observation else [])

    def reward_terms(self, now: Moment, action: jax.Array) -> Terms:
        cost = self.contact_cost_weight * _squares(
            now.data.cfrc_ext.clip(*self.contact_force_range)
        )
        return super().reward_terms(now, action) | {"reward_contact": -cost}

    def is_healthy(self, data: Readings) -> jax.Array:
        return _within(data.qpos[2], self.healthy_z_range)


@dataclass(frozen=True)
class _Human(_Mobile):
    """The humanoid's body, and what it senses."""

    reset_noise_scale: float = 1e-2
    include_cinert_in_observation: bool = True
    include_cvel_in_observation: bool = True
    include_qfrc_actuator_in_observation: bool = True
    include_cfrc_ext_in_observation: bool = True

    def observe(self, now: Moment) -> list[jax.Array]:
        optional = [
            (self.include_cinert_in_observation, now.data.cinert[1:]),
            (self.include_cvel_in_observation, now.data.cvel[1:]),
            (self.include_qfrc_actuator_in_observation, now.data.qfrc_actuator[6:]),
            (self.include_cfrc_ext_in_observation, now.data.cfrc_ext[1:]),
        ]
        return super().observe(now) + [part for is_included, part in optional if is_included]


@dataclass(frozen=True)
class Humanoid(_Human, _Upright):
    """The humanoid runs."""

    xml_file: str = "humanoid.xml"
    forward_reward_weight: float = 1.25
    contact_cost_weight: float = 5e-7
    contact_cost_range: Range = (-math.inf, 10.0)
    healthy_reward: float = 5.0
    healthy_z_range: Range = (1.0, 2.0)

    def position(self, now: Moment) -> jax.Array:
        shares: jax.Array = now.model.body_mass / now.model.body_mass.sum()
        return shares @ now.data.xipos[:, :2]

    def reward_terms(self, now: Moment, action: jax.Array) -> Terms:
        cost = (self.contact_cost_weight * _squares(now.data.cfrc_ext)).clip(
            *self.contact_cost_range
        )
        return super().reward_terms(now, action) | {"reward_contact": -cost}

    def is_healthy(self, data: Readings) -> jax.Array:
        return _within(data.qpos[2], self.healthy_z_range)


@dataclass(frozen=True)
class HumanoidStandup(_Human):
    """The humanoid gets up from the floor."""

    xml_file: str = "humanoidstandup.xml"
    uph_cost_weight: float = 1.0
    impact_cost_weight: float = 5e-7
    impact_cost_range: Range = (-math.inf, 10.0)

    def reward_terms(self, now: Moment, action: jax.Array) -> Terms:
        impact = self.impact_cost_weight * _squares(now.data.cfrc_ext)
        return {
            "reward_linup": self.uph_cost_weight * now.data.qpos[2] / now.model.opt.timestep,
            "reward_quadctrl": -self.ctrl_cost_weight * _squares(action),
            "reward_impact": -impact.clip(*self.impact_cost_range),
            "reward_survive": jnp.ones(()),
        }


@dataclass(frozen=True)
class InvertedPendulum(_NearRest):
    """A pole on a cart."""

    xml_file: str = "inverted_pendulum.xml"
    frame_skip: int = 2
    reset_noise_scale: float = 0.01

    def observe(self, now: Moment) -> list[jax.Array]:
        return [now.data.qpos, now.data.qvel]

    def reward_terms(self, now: Moment, action: jax.Array) -> Terms:
        return {"reward_survive": 1.0 - self.has_terminated(now)}

    def has_terminated(self, now: Moment) -> jax.Array:
        return abs(now.data.qpos[1]) > 0.2


@dataclass(frozen=True)
class InvertedDoublePendulum(_NearRest):
    """Two poles on a cart."""

    has_normal_velocity: ClassVar[bool] = True

    xml_file: str = "inverted_double_pendulum.xml"
    healthy_reward: float = 10.0

    def observe(self, now: Moment) -> list[jax.Array]:
        cart, angles = jnp.split(now.data.qpos, [1])
        limited = jnp.append(now.data.qvel, now.data.qfrc_constraint[0]).clip(-10, 10)
        return [cart, jnp.sin(angles), jnp.cos(angles), limited]

    def reward_terms(self, now: Moment, action: jax.Array) -> Terms:
        x, _, height = now.data.site_xpos[0]
        lower, upper = now.data.qvel[1:3]
        return {
            "reward_survive": self.healthy_reward * ~self.has_terminated(now),
            "distance_penalty": -0.01 * x**2 - (height - 2) ** 2,
            "velocity_penalty": -1e-3 * lower**2 - 5e-3 * upper**2,
        }

    def has_terminated(self, now: Moment) -> jax.Array:
        return now.data.site_xpos[0, 2] <= 1


@dataclass(frozen=True)
class Reacher(Task):
    """An arm of two links reaches for a target."""

    max_episode_steps: ClassVar[int] = 50

    xml_file: str = "reacher.xml"
    frame_skip: int = 2
    reward_dist_weight: float = 1.0
    reward_control_weight: float = 1.0

    def start(self, key: Key, model: Any) -> tuple[jax.Array, jax.Array]:
        position_key, velocity_key, target_key = jax.random.split(key, 3)
        area, turn = jax.random.uniform(target_key, (2,))
        angle = 2 * jnp.pi * turn
        target = 0.2 * jnp.sqrt(area) * jnp.stack([jnp.cos(angle), jnp.sin(angle)])
        qpos = model.qpos0 + 0.1 * _uniform(position_key, (model.nq,))
        qvel = 0.005 * _uniform(velocity_key, (model.nv,))
        return qpos.at[-2:].set(target), qvel.at[-2:].set(0)

    def observe(self, now: Moment) -> list[jax.Array]:
        angles, target = jnp.split(now.data.qpos, [2])
        miss = now.body("fingertip") - now.body("target")
        return [jnp.cos(angles), jnp.sin(angles), target, now.data.qvel[:2], miss[:2]]

    def reward_terms(self, now: Moment, action: jax.Array) -> Terms:
        return {
            "reward_dist": -self.reward_dist_weight * _distance(now, "fingertip", "target"),
            "reward_ctrl": -self.reward_control_weight * _squares(action),
        }


@dataclass(frozen=True)
class Pusher(Task):
    """An arm of seven joints pushes a cylinder to a goal."""

    max_episode_steps: ClassVar[int] = 100

    xml_file: str = "pusher_v5.xml"
    reward_near_weight: float = 0.5
    reward_dist_weight: float = 1.0
    reward_control_weight: float = 0.1

    def start(self, key: Key, model: Any) -> tuple[jax.Array, jax.Array]:
        def draw(drawn: tuple[Key, jax.Array]) -> tuple[Key, jax.Array]:
            key, place_key = jax.random.split(drawn[0])
            return key, jnp.array([-0.15, 0]) + jnp.array([0.15, 0.2]) * _uniform(place_key, (2,))

        def is_at_goal(drawn: tuple[Key, jax.Array]) -> jax.Array:
            return _squares(drawn[1]) <= 0.17**2

        key, place = jax.lax.while_loop(is_at_goal, draw, (key, jnp.zeros(2)))
        qpos = jnp.concatenate([model.qpos0[:-4], place, jnp.zeros(2)])
        return qpos, (0.005 * _uniform(key, (model.nv,))).at[-4:].set(0)

    def observe(self, now: Moment) -> list[jax.Array]:
        places = map(now.body, ("tips_arm", "object", "goal"))
        return [now.data.qpos[:7], now.data.qvel[:7], *places]

    def reward_terms(self, now: Moment, action: jax.Array) -> Terms:
        return {
            "reward_dist": -self.reward_dist_weight * _distance(now, "object", "goal"),
            "reward_ctrl": -self.reward_control_weight * _squares(action),
            "reward_near": -self.reward_near_weight * _distance(now, "object", "tips_arm"),
        }


TASKS: dict[str, type[Task]] = {
    f"{task.__name__}-v5": task
    for task in (
        Ant, HalfCheetah, Hopper, Humanoid, HumanoidStandup, InvertedDoublePendulum,
        InvertedPendulum, Pusher, Reacher, Swimmer, Walker2d,
    )
}  # fmt: skip


def _uniform(key: Key, shape: tuple[int, ...]) -> jax.Array:
    return jax.random.uniform(key, shape, minval=-1)


def _squares(values: jax.Array) -> jax.Array:
    return jnp.square(values).sum()


def _within(values: jax.Array, bounds: Range) -> jax.Array:
    low, high = bounds
    return jnp.all((low < values) & (values < high))


def _distance(now: Moment, first: str, second: str) -> jax.Array:
    return jnp.sqrt(_squares(now.body(first) - now.body(second)))
