"""Tasks that need memory, for `--env py:benchmarks.memory_tasks:NAME`."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl

POSITIONS = np.array([0, 2])


class BlindCartPole(jaxrl.Environment):
    """CartPole without its velocities."""

    spec = jaxrl.EnvSpec(jaxrl.Box(-np.inf, np.inf, (2,)), jaxrl.Discrete(2), 500)

    def __init__(self):
        self.env = jaxrl.make_env("CartPole-v1")
        self.params = self.env.params

    def reset(self, key, params):
        state, obs = self.env.reset(key, params)
        return state, obs[POSITIONS]

    def step(self, state, action, key, params):
        state, outcome = self.env.step(state, action, key, params)
        return state, outcome._replace(obs=outcome.obs[POSITIONS])


class Cue(jaxrl.Environment):
    """Shows a sign once, and asks for it `delay` steps later. The right answer pays 1, else -1."""

    def __init__(self, delay=30):
        self.delay = delay
        self.spec = jaxrl.EnvSpec(jaxrl.Box(-1, 1, (2,)), jaxrl.Discrete(2), delay + 1)

    def reset(self, key, params):
        cue = jax.random.randint(key, (), 0, 2)
        return (cue, 0), jnp.array([2.0 * cue - 1, 0.0])

    def step(self, state, action, key, params):
        cue, time = state
        is_asked = time == self.delay
        reward = jnp.where(is_asked, jnp.where(action == cue, 1.0, -1.0), 0.0)
        obs = jnp.array([0.0, time + 1 == self.delay])
        return (cue, time + 1), jaxrl.TimeStep(obs, reward, is_asked)
