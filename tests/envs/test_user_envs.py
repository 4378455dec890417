import jax.numpy as jnp
import pytest

import jaxrl
from tests.probes import KEY, UNIT, counter, fit, gather, small


def test_action_repeat_stops_at_the_end():
    env = jaxrl.make_env(counter(ends_on=2), action_repeat=4)
    _, outcome = env.step(jnp.int32(0), jnp.zeros(1), KEY, None)
    assert (outcome.reward, outcome.obs[0], outcome.terminated) == (2, 2, True)


def test_the_time_limit_counts_the_environments_own_steps():
    env = jaxrl.make_env(counter(ends_on=None), action_repeat=4, max_episode_steps=8)
    _, _, means = gather(small("ddpg"), env, num_envs=1, steps=2)
    assert (means["episodes"], means["episode_return"]) == (1, 8)
    with pytest.raises(jaxrl.InputError, match="does not divide"):
        jaxrl.make_env(counter(), action_repeat=3)


class Duck:
    """Inherits nothing, and has no `params`."""

    spec = jaxrl.EnvSpec(UNIT, UNIT, 4)

    def reset(self, key, params):
        return {"x": 0.0}, [0.0]

    def step(self, state, action, key, params):
        return {"x": state["x"] + action[0]}, jaxrl.TimeStep(action, 1)


@pytest.mark.slow
def test_a_plain_class_with_python_numbers_trains():
    _, metrics = fit(small("ppo"), Duck(), steps=32)
    assert metrics["episode_return"].tolist() == [4, 4]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda state: (state, jnp.zeros(1), 0.0, False), "must return"),
        (lambda state: (state, jaxrl.TimeStep(jnp.zeros(2), 0.0)), r"shape \(2,\)"),
        (lambda state: (state, jaxrl.TimeStep(jnp.zeros(1), jnp.zeros(1))), "scalar as reward"),
        (lambda state: ({"x": 1}, jaxrl.TimeStep(jnp.zeros(1), 0.0)), r"state\['x'\] from float32"),
        (lambda state: ((), jaxrl.TimeStep(jnp.zeros(1), 0.0)), "structure"),
    ],
)
def test_a_faulty_step_is_named(step, message):
    env = Duck()
    env.step = lambda state, *_: step(state)
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.make_train(small("ppo"), env, steps=32)


def test_what_is_no_environment_or_never_ends_is_refused():
    with pytest.raises(jaxrl.InputError, match="nor a pure-JAX environment"):
        jaxrl.make_env(object())
    with pytest.raises(jaxrl.InputError, match="needs max_episode_steps"):
        jaxrl.make_env(counter(limit=None))
    assert jaxrl.make_env(Duck).spec == Duck.spec
