"""Classic control tasks, with the dynamics of Gymnasium's environments of the same names."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._platform.keys import fused
from jaxrl.core.settings import Settings, traced
from jaxrl.core.signals import SUCCESS
from jaxrl.core.spaces import Box, Discrete
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, TimeStep
from jaxrl.core.values import NON_NEGATIVE, POSITIVE
from jaxrl.envs.tasks.base import BuiltIn
from jaxrl.envs.tasks.canvas import BODY, GOAL, INK, Canvas


class PendulumParams(Settings):
    """The pendulum's physics."""

    gravity: float = traced(10.0, "Gravitational acceleration, in m/s².", NON_NEGATIVE)
    mass: float = traced(1.0, "Mass of the pendulum, in kg.", POSITIVE)
    length: float = traced(1.0, "Length of the pendulum, in m.", POSITIVE)


class Pendulum(BuiltIn):
    """Swing a rod up with a weak motor. The state is (angle from upright, angular velocity)."""

    MAX_SPEED, MAX_TORQUE = 8.0, 2.0
    dt = 0.05
    spec = EnvSpec(
        observation_space=Box([-1, -1, -MAX_SPEED], [1, 1, MAX_SPEED]),
        action_space=Box(-MAX_TORQUE, MAX_TORQUE, (1,)),
        max_episode_steps=200,
    )
    params = PendulumParams()

    def reset(self, key: Key, params: PendulumParams) -> tuple[jax.Array, jax.Array]:
        bound = jnp.array([math.pi, 1.0], jnp.float32)
        state = jax.random.uniform(fused(key), (2,), jnp.float32, -bound, bound)
        return state, self._observe(state)

    def step(
        self, state: jax.Array, action: jax.Array, key: Key, params: PendulumParams
    ) -> tuple[jax.Array, TimeStep]:
        angle, speed = state
        torque = jnp.clip(action[0], -self.MAX_TORQUE, self.MAX_TORQUE)
        wrapped = (angle + math.pi) % (2 * math.pi) - math.pi
        reward = -(wrapped**2 + 0.1 * speed**2 + 0.001 * torque**2)
        inertia = params.mass * params.length**2 / 3
        acceleration = 1.5 * params.gravity / params.length * jnp.sin(angle) + torque / inertia
        speed = jnp.clip(speed + acceleration * self.dt, -self.MAX_SPEED, self.MAX_SPEED)
        state = jnp.array([angle + speed * self.dt, speed], jnp.float32)
        return state, TimeStep(self._observe(state), reward)

    def render(self, state: np.ndarray, params: PendulumParams) -> np.ndarray:
        canvas = Canvas(left=-1.25, right=1.25, bottom=-1.25, top=1.25, width=320)
        canvas.line([(0, 0), (-math.sin(state[0]), math.cos(state[0]))], 0.16, BODY)
        canvas.disc((0, 0), 0.05, INK)
        return canvas.pixels()

    def _observe(self, state: jax.Array) -> jax.Array:
        return jnp.stack([jnp.cos(state[0]), jnp.sin(state[0]), state[1]])


class CartPoleParams(Settings):
    """The cart's and the pole's physics."""

    gravity: float = traced(9.8, "Gravitational acceleration, in m/s².", NON_NEGATIVE)
    cart_mass: float = traced(1.0, "Mass of the cart, in kg.", POSITIVE)
    pole_mass: float = traced(0.1, "Mass of the pole, in kg.", POSITIVE)
    half_length: float = traced(0.5, "Half the length of the pole, in m.", POSITIVE)
    force: float = traced(10.0, "Force of a push on the cart, in N.", POSITIVE)


class CartPole(BuiltIn):
    """Balance a pole (Barto et al. 1983). The state is (x, velocity, angle, angular velocity)."""

    MAX_X, MAX_ANGLE = 2.4, math.radians(12)
    dt = 0.02
    spec = EnvSpec(
        observation_space=Box(
            [-2 * MAX_X, -math.inf, -2 * MAX_ANGLE, -math.inf],
            [2 * MAX_X, math.inf, 2 * MAX_ANGLE, math.inf],
        ),
        action_space=Discrete(2),
        max_episode_steps=500,
    )
    params = CartPoleParams()

    def reset(self, key: Key, params: CartPoleParams) -> tuple[jax.Array, jax.Array]:
        state = jax.random.uniform(fused(key), (4,), jnp.float32, -0.05, 0.05)
        return state, state

    def step(
        self, state: jax.Array, action: jax.Array, key: Key, params: CartPoleParams
    ) -> tuple[jax.Array, TimeStep]:
        state = cart_pole_step(state, jnp.where(action == 1, params.force, -params.force), params)
        fallen = (jnp.abs(state[0]) > self.MAX_X) | (jnp.abs(state[2]) > self.MAX_ANGLE)
        return state, TimeStep(state, 1.0, fallen)

    def render(self, state: np.ndarray, params: CartPoleParams) -> np.ndarray:
        x, angle, length = state[0], state[2], 2 * params.half_length
        canvas = Canvas(left=-2.8, right=2.8, bottom=-0.5, top=length + 0.4, width=560)
        canvas.line([(-self.MAX_X, 0), (self.MAX_X, 0)], 0.02, INK)
        canvas.line([(x - 0.15, 0), (x + 0.15, 0)], 0.26, INK)
        canvas.line([(x, 0), (x + length * math.sin(angle), length * math.cos(angle))], 0.08, BODY)
        return canvas.pixels()


def cart_pole_step(state: jax.Array, force: jax.Array, params: CartPoleParams) -> jax.Array:
    """An explicit Euler step under a force on the cart, in N."""
    _, velocity, angle, spin = state
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    mass = params.cart_mass + params.pole_mass
    moment = params.pole_mass * params.half_length
    push = (force + moment * spin**2 * sin) / mass
    lever = params.half_length * (4 / 3 - params.pole_mass * cos**2 / mass)
    spin_rate = (params.gravity * sin - cos * push) / lever
    acceleration = push - moment * spin_rate * cos / mass
    return state + CartPole.dt * jnp.array([velocity, acceleration, spin, spin_rate], jnp.float32)


class MountainCarParams(Settings):
    """The car's engine and goal."""

    power: float = traced(0.0015, "Acceleration of the car at full throttle.", POSITIVE)
    goal_velocity: float = traced(0.0, "Minimum velocity at the goal for a success.")


class MountainCarContinuous(BuiltIn):
    """Rock a weak car up a hill (Moore 1990). The state is (position, velocity)."""

    LEFT, RIGHT, GOAL, MAX_SPEED = -1.2, 0.6, 0.45, 0.07
    spec = EnvSpec(
        observation_space=Box([LEFT, -MAX_SPEED], [RIGHT, MAX_SPEED]),
        action_space=Box(-1, 1, (1,)),
        max_episode_steps=999,
    )
    params = MountainCarParams()

    def reset(self, key: Key, params: MountainCarParams) -> tuple[jax.Array, jax.Array]:
        state = jnp.array(
            [jax.random.uniform(fused(key), (), jnp.float32, -0.6, -0.4), 0], jnp.float32
        )
        return state, state

    def step(
        self, state: jax.Array, action: jax.Array, key: Key, params: MountainCarParams
    ) -> tuple[jax.Array, TimeStep]:
        position, velocity = state
        velocity += params.power * jnp.clip(action[0], -1, 1) - 0.0025 * jnp.cos(3 * position)
        velocity = jnp.clip(velocity, -self.MAX_SPEED, self.MAX_SPEED)
        position = jnp.clip(position + velocity, self.LEFT, self.RIGHT)
        velocity = jnp.where((position <= self.LEFT) & (velocity < 0), 0.0, velocity)
        arrived = (position >= self.GOAL) & (velocity >= params.goal_velocity)
        reward = jnp.where(arrived, 100.0, 0.0) - 0.1 * action[0] ** 2
        state = jnp.array([position, velocity], jnp.float32)
        return state, TimeStep(state, reward, arrived, info={SUCCESS: arrived})

    def render(self, state: np.ndarray, params: MountainCarParams) -> np.ndarray:
        def above(x: float, height: float) -> tuple[float, float]:
            return x, 0.45 * math.sin(3 * x) + height

        canvas = Canvas(left=-1.3, right=0.7, bottom=-0.55, top=0.7, width=480)
        canvas.line([above(x, 0) for x in np.linspace(self.LEFT, self.RIGHT, 80)], 0.01, INK)
        canvas.line([above(self.GOAL, 0), above(self.GOAL, 0.18)], 0.01, INK)
        canvas.disc(above(self.GOAL, 0.18), 0.03, GOAL)
        canvas.line([above(state[0] - 0.03, 0.05), above(state[0] + 0.03, 0.05)], 0.07, BODY)
        return canvas.pixels()
