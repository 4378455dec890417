"""The batched environment, as users get it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from tests.probes import KEY, Probe, counter


def rollout(envs, steps, key=KEY):
    def step(episodes, key):
        episodes, *results = envs.step(episodes, jnp.zeros((envs.num_envs, 1)), key)
        return episodes, results

    return jax.lax.scan(step, envs.reset(key), jax.random.split(key, steps))[1]


@pytest.mark.parametrize("terminates", [True, False])
def test_it_resets_and_keeps_the_true_final_observation(terminates):
    env = counter() if terminates else counter(ends_on=None, limit=3)
    transitions, report = rollout(jaxrl.VectorEnv(env, 2), 5)
    assert transitions.obs[:, 1, 0].tolist() == [0, 1, 2, 0, 1]
    assert transitions.next_obs[:, 1, 0].tolist() == [1, 2, 3, 1, 2]
    ends = transitions.terminated if terminates else transitions.truncated
    assert ends[:, 1].tolist() == [False, False, True, False, False]
    assert (
        report["episode_return"][ends].tolist() == report["episode_length"][ends].tolist() == [3, 3]
    )


def test_a_step_that_gives_nan_is_invalid_and_ends_its_episode():
    env = Probe(lambda time: time, lambda time, action: jnp.where(time == 1, jnp.nan, 1.0))
    transitions, _ = rollout(jaxrl.VectorEnv(env, 1), 3)
    assert transitions.valid[:, 0].tolist() == [True, False, True]
    assert transitions.reward[:, 0].tolist() == [1, 0, 1]
    assert transitions.next_obs[:, 0, 0].tolist() == [1, 0, 1]


def test_params_may_differ_per_environment():
    envs = jaxrl.VectorEnv("Pendulum-v1", 2)
    params = envs.repeated().replace(gravity=jnp.array([0.0, 10.0]))
    episodes = envs.reset(KEY, params).replace(state=jnp.array([[jnp.pi / 2, 0]] * 2))
    _, transition, _ = envs.step(episodes, jnp.zeros((2, 1)), KEY, params)
    assert transition.next_obs[:, 2].tolist() == pytest.approx([0, 0.75])


def test_under_vmap_resets_stay_a_branch_and_every_episode_starts_anew():
    envs = jaxrl.VectorEnv(jaxrl.make_env("Pendulum-v1", max_episode_steps=1), 2)
    run = jax.vmap(lambda key: rollout(envs, 3, key)[0].obs)
    keys = jax.random.split(KEY)
    assert "cond[" in str(jax.make_jaxpr(run)(keys))
    assert len(np.unique(jax.jit(run)(keys).reshape(-1, 3), axis=0)) == 12


def test_what_it_cannot_step_is_refused():
    with pytest.raises(jaxrl.InputError, match="VectorEnv needs a pure-JAX environment"):
        jaxrl.VectorEnv("gym:CartPole-v1", 2)
    with pytest.raises(jaxrl.InputError, match="num_envs"):
        jaxrl.VectorEnv("CartPole-v1", 0)
    envs = jaxrl.VectorEnv("Pendulum-v1", 2)
    with pytest.raises(AssertionError, match="shape"):
        envs.step(envs.reset(KEY), jnp.zeros(2), KEY)
