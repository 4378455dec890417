"""`jaxrl.Wrapper`, as users subclass it."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.envs.goal_rules import check_takes_goals, takes_goals
from jaxrl.envs.randomization import is_randomized, nominal
from jaxrl.envs.traits import traits
from tests.probes import KEY, UNIT, Flicker, counter, small


class Counting(jaxrl.Wrapper):
    """Adds a count of steps to the state, and does not say so."""

    def reset(self, key, params):
        inner, obs = self.env.reset(key, params)
        return (inner, 0), obs

    def step(self, state, action, key, params):
        inner, outcome = self.env.step(state[0], action, key, params)
        return (inner, state[1] + 1), outcome


class Unwrapping(Counting):
    def unwrap(self, state, params):
        return state[0], params


def test_what_is_not_overridden_is_passed_on():
    pendulum = jaxrl.make_env("Pendulum-v1")
    env = pickle.loads(pickle.dumps(Unwrapping(pendulum)))
    assert (env.spec, env.params, env.dt) == (pendulum.spec, pendulum.params, pendulum.dt)
    assert traits(Unwrapping(Flicker())).stacked_frames == 2
    assert not hasattr(env, "compute_reward")
    assert not hasattr(Unwrapping(counter()), "render")


def test_a_picture_is_of_the_inner_state_and_the_drawn_parameters():
    class Gauge(jaxrl.Wrapper):
        def render(self, state, params):
            return state, params.mass

    inner = jaxrl.make_env(Gauge(jaxrl.make_env("Pendulum-v1")), randomize={"mass": (2, 3)})
    env = jaxrl.make_env(Unwrapping(inner), history=2)
    state, _ = env.reset(KEY, env.params)
    shown, mass = env.render(state, env.params)
    np.testing.assert_array_equal(shown, state.inner[0].inner)
    assert 2 <= mass <= 3


@pytest.mark.parametrize("is_inside", [True, False])
def test_randomisation_comes_off_on_either_side(is_inside):
    ranges = {"randomize": {"mass": (2, 3)}}
    inner = jaxrl.make_env("Pendulum-v1", **ranges if is_inside else {})
    env = jaxrl.make_env(Unwrapping(inner), **{} if is_inside else ranges)
    plain = nominal(env)
    assert (is_randomized(env), is_randomized(plain)) == (True, False)
    assert isinstance(plain, Unwrapping)


def test_a_subclass_keeps_its_spec():
    class Short(jaxrl.Wrapper):
        spec = counter(limit=2).spec

    assert jaxrl.make_env(Short(counter())).spec.max_episode_steps == 2


def test_her_relabels_with_the_wrappers_reward():
    class Scaled(jaxrl.Wrapper):
        def compute_reward(self, achieved, desired, params):
            return 7 * self.env.compute_reward(achieved, desired, params)

        def step(self, state, action, key, params):
            state, outcome = self.env.step(state, action, key, params)
            return state, outcome._replace(reward=7 * outcome.reward)

    env = Scaled(jaxrl.make_env("PointReach-v0"))
    envs = jaxrl.VectorEnv(env, 2)
    memory = jaxrl.with_her(small("ddpg", batch_size=256)).make_memory(env)
    memory = memory.with_env_params(envs.repeated())

    @jax.jit
    def rewards():
        def step(episodes, key):
            return envs.step(episodes, jnp.ones((2, 2)), key)[:2]

        _, played = jax.lax.scan(step, envs.reset(KEY), jax.random.split(KEY, 100))
        return memory.sample(memory.add(memory.init(played), played), KEY, 0.9).reward

    assert set(rewards().tolist()) == {-7, 0}


def test_a_wrapper_that_would_lose_the_video_or_the_goal_is_refused():
    with pytest.raises(jaxrl.InputError, match=r"Counting adds to the state.* unwrap"):
        jaxrl.make_env(jaxrl.Wrapper(Counting(counter())))
    agent, env = jaxrl.with_goals(small("ddpg")), Unwrapping(jaxrl.make_env("PointReach-v0"))
    with pytest.raises(jaxrl.InputError, match=r"Unwrapping overrides reset.* set_goal"):
        jaxrl.make_train(agent, env, steps=64)


@pytest.mark.parametrize("env", ["Pendulum-v1", jaxrl.make_env("gym:CartPole-v1")])
def test_only_a_pure_jax_environment_is_wrapped(env):
    with pytest.raises(jaxrl.InputError, match="wraps a pure-JAX environment"):
        Unwrapping(env)


def test_a_typo_in_a_wrapper_is_named():
    class Typo(jaxrl.Wrapper):
        def reset(self, key, params):
            return self.scael

    with pytest.raises(AttributeError, match="scael"):
        jaxrl.make_env(Typo(counter()))


def test_a_wrapper_may_add_goals_or_leave_them_out():
    class Aiming(jaxrl.Wrapper):
        spec = jaxrl.EnvSpec({"achieved_goal": UNIT, "desired_goal": UNIT}, UNIT, 5)

        def set_goal(self, state, goal, params):
            return state, {"achieved_goal": jnp.zeros(1), "desired_goal": goal}

    assert takes_goals(jaxrl.Wrapper(Aiming(counter())))
    assert check_takes_goals(Aiming(counter()), "+goals")
    assert not takes_goals(Unwrapping(jaxrl.make_env("PointReach-v0")))
    assert takes_goals(jaxrl.make_env("PointReach-v0", history=2))
