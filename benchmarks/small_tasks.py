"""Four small tasks that no preset was tuned on, each with a hand-written controller."""

import jax
import jax.numpy as jnp

import jaxrl


class Dock(jaxrl.Environment):
    """Sparse: a puck with momentum earns 1 a step within 0.15 of a goal, in a square of side 2."""

    spec = jaxrl.EnvSpec(jaxrl.Box(-jnp.inf, jnp.inf, (6,)), jaxrl.Box(-1, 1, (2,)), 200)
    dt = 0.05

    def reset(self, key, params):
        place, goal = jax.random.uniform(key, (2, 2), minval=-0.9, maxval=0.9)
        state = jnp.stack([place, jnp.zeros(2), goal])
        return state, state.ravel()

    def step(self, state, action, key, params):
        place, velocity, goal = state
        velocity += self.dt * action
        moved = place + self.dt * velocity
        place = jnp.clip(moved, -1, 1)
        state = jnp.stack([place, jnp.where(place == moved, velocity, 0), goal])
        is_there = jnp.linalg.norm(place - goal) < 0.15
        return state, jaxrl.TimeStep(state.ravel(), is_there.astype(jnp.float32), False, False)

    def control(self, obs):
        place, velocity, goal = obs.reshape(3, 2)
        # The speed from which nine tenths of the force can still stop it.
        wanted = jnp.sign(goal - place) * jnp.sqrt(1.8 * jnp.abs(goal - place))
        return jnp.clip(10 * (wanted - velocity), -1, 1)


class Beam(jaxrl.Environment):
    """Terminating: a motor tilts a beam at 200 Hz, until gusts have rolled a ball off it."""

    spec = jaxrl.EnvSpec(jaxrl.Box(-jnp.inf, jnp.inf, (4,)), jaxrl.Box(-5, 5, (1,)), 2000)
    dt = 0.005

    def reset(self, key, params):
        state = jax.random.uniform(key, (4,), minval=-1) * jnp.array([0.5, 0.2, 0.05, 0.0])
        return state, state

    def step(self, state, action, key, params):
        _, speed, tilt, spin = state
        rolling = -7 * jnp.sin(tilt) + 2 * jax.random.normal(key)
        state += self.dt * jnp.array([speed, rolling, spin, action[0]])
        has_fallen = (jnp.abs(state[0]) > 1) | (jnp.abs(state[2]) > 0.8)
        return state, jaxrl.TimeStep(state, 1 - jnp.abs(state[0]), has_fallen, False)

    def control(self, obs):
        # Four poles near -4.
        return jnp.clip(jnp.array([36.6, 36.6, -96.0, -16.0]) @ obs, -5, 5)[None]


class Stage(jaxrl.Environment):
    """Odd units: a microscope's stage, in metres, nanometres a second, pascals and volts."""

    spec = jaxrl.EnvSpec(jaxrl.Box(-jnp.inf, jnp.inf, (3,)), jaxrl.Box(0, 150, (1,)), 100)
    UNITS = 1e-6, 1e4, 200.0
    ORIGIN = 0.0, 0.0, 101_325.0

    def reset(self, key, params):
        """The state is the offset, the speed and the load of the air's pressure, all near 1."""
        state = jax.random.uniform(key, (3,), minval=-1) * jnp.array([1.0, 0.0, 0.5])
        return state, self.observe(state)

    def step(self, state, action, key, params):
        _, speed, load = state
        state += 0.1 * jnp.array([speed, 4 * (action[0] / 75 - 1 + load) - speed, 0.0])
        reward = 5000 * jnp.exp(-jnp.abs(state[0]) / 0.1)
        return state, jaxrl.TimeStep(self.observe(state), reward, False, False)

    def observe(self, state):
        return state * jnp.array(self.UNITS) + jnp.array(self.ORIGIN)

    def control(self, obs):
        offset, speed, load = (obs - jnp.array(self.ORIGIN)) / jnp.array(self.UNITS)
        return 75 * (1 + jnp.clip(-6 * offset - 2.25 * speed - load, -1, 1))[None]


class Catch(jaxrl.Environment):
    """Discrete: a paddle moves left or right, and earns a thousandth for each slanting ball."""

    spec = jaxrl.EnvSpec(jaxrl.Box(-jnp.inf, jnp.inf, (4,)), jaxrl.Discrete(3), 300)

    def reset(self, key, params):
        state = self.drop(key, paddle=0.0)
        return state, state

    def step(self, state, action, key, params):
        paddle, ball, drift, height = state
        paddle = jnp.clip(paddle + 0.1 * (action - 1), -1, 1)
        state = jnp.array([paddle, ball + drift, drift, height - 1])
        has_landed = height == 1
        is_caught = has_landed & (jnp.abs(ball + drift - paddle) < 0.1)
        state = jnp.where(has_landed, self.drop(key, paddle), state)
        return state, jaxrl.TimeStep(state, 0.001 * is_caught, False, False)

    def drop(self, key, paddle):
        start, end = jax.random.uniform(key, (2,), minval=-1)
        return jnp.array([paddle, start, (end - start) / 20, 20.0])

    def control(self, obs):
        paddle, ball, drift, height = obs
        gap = ball + drift * height - paddle
        return 1 + jnp.clip(jnp.round(gap / 0.1), -1, 1).astype(jnp.int32)
