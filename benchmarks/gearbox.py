"""A task with a discrete and a continuous action, and a hand-written controller for it."""

import jax
import jax.numpy as jnp

import jaxrl


class Gearbox(jaxrl.Environment):
    """A car starts from rest, and earns up to 1 a step for being within 0.2 of a wanted speed.

    Each gear pulls only near its own speed, so the car must shift up, and then ease the throttle.
    """

    spec = jaxrl.EnvSpec(
        observation_space=jaxrl.Box(0, 2, (2,)),
        action_space={"gear": jaxrl.Discrete(3, start=1), "throttle": jaxrl.Box(0, 1, ())},
        max_episode_steps=50,
    )

    def reset(self, key, params):
        state = jnp.array([0, jax.random.uniform(key, minval=0.2, maxval=1.0)])
        return state, state

    def step(self, state, action, key, params):
        speed, wanted = state
        speed += action["throttle"] * _pull(action["gear"], speed) - _drag(speed)
        state = jnp.stack([speed, wanted])
        reward = jnp.maximum(1 - jnp.abs(speed - wanted) / 0.2, 0)
        return state, jaxrl.TimeStep(state, reward, False)

    def control(self, obs):
        """The gear that pulls hardest, and the throttle that would reach the speed in one step."""
        speed, wanted = obs
        pulls = _pull(jnp.arange(1, 4), speed)
        throttle = (wanted - speed + _drag(speed)) / pulls.max()
        return {"gear": 1 + pulls.argmax(), "throttle": jnp.clip(throttle, 0, 1)}


def _pull(gear, speed):
    best_speed = 0.4 * gear - 0.3
    return 0.15 * jnp.maximum(1 - ((speed - best_speed) / 0.35) ** 2, 0)


def _drag(speed):
    return 0.06 * speed
