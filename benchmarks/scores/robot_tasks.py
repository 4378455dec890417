"""Two tasks for Brax's ant: one with a level of difficulty, and one with a cost."""

import math

import jax
import jax.numpy as jnp

import jaxrl


class Errand(jaxrl.Wrapper):
    """Reach a place `distance` metres away within ten seconds. Only the arrival pays."""

    def __init__(self):
        super().__init__(jaxrl.make_env("brax:ant"))
        self.params = {"distance": 5.0}
        (size,) = self.env.spec.observation_space.shape
        observations = jaxrl.Box(-math.inf, math.inf, (size + 2,))
        self.spec = jaxrl.EnvSpec(observations, self.env.spec.action_space, 200)

    def reset(self, key, params):
        body_key, goal_key = jax.random.split(key)
        body, _ = self.env.reset(body_key, None)
        angle = jax.random.uniform(goal_key, maxval=2 * math.pi)
        # The goal counts as reached from half a metre away.
        way = (params["distance"] + 0.5) * jnp.array([jnp.cos(angle), jnp.sin(angle)])
        state = body, body.pipeline_state.x.pos[0, :2] + way
        return state, self._observe(*state)[0]

    def step(self, state, action, key, params):
        body, goal = state
        body, outcome = self.env.step(body, action, key, None)
        obs, is_there = self._observe(body, goal)
        ends = is_there | outcome.terminated
        return (body, goal), jaxrl.TimeStep(
            obs, 1.0 * is_there, ends, info={"is_success": is_there}
        )

    def unwrap(self, state, params):
        return state[0], None

    def _observe(self, body, goal):
        way = goal - body.pipeline_state.x.pos[0, :2]
        distance = jnp.linalg.norm(way)
        return jnp.concatenate([body.obs, way / distance]), distance < 0.5


class Speeding(jaxrl.Wrapper):
    """Brax's ant, whose cost is the square of its speed."""

    signal_names = ("cost",)

    def __init__(self):
        super().__init__(jaxrl.make_env("brax:ant"))

    def step(self, state, action, key, params):
        state, outcome = self.env.step(state, action, key, params)
        cost = outcome.info["x_velocity"] ** 2 + outcome.info["y_velocity"] ** 2
        return state, outcome._replace(info={**outcome.info, "cost": cost})
