"""A policy under JAX's transforms, and sampling from it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from tests.agents.test_dqn import MASKED, Table
from tests.probes import KEY, small

OBS = np.float32([[1, 0, 0.5], [-0.6, 0.8, -3]])


def policy_of(agent, spec):
    return jaxrl.Policy(agent, jax.jit(lambda: agent.init(KEY, spec))())


@pytest.fixture(scope="module")
def pendulum():
    return jaxrl.make_env("Pendulum-v1").spec


def test_transforms_give_what_plain_calls_give(pendulum):
    policy = policy_of(small("ddpg", noise="ou", activation="tanh"), pendulum)
    expected = policy(OBS)
    assert isinstance(expected, np.ndarray)
    for transformed in (jax.jit(policy), jax.vmap(policy), lambda x: jax.lax.map(policy, x)):
        np.testing.assert_allclose(transformed(OBS), expected, rtol=1e-5)
    np.testing.assert_allclose(jax.jit(lambda: policy(OBS))(), expected, rtol=1e-5)
    differences = (policy(OBS[0] + 0.01 * np.eye(3)) - policy(OBS[0] - 0.01 * np.eye(3))) / 0.02
    np.testing.assert_allclose(jax.jacfwd(policy)(OBS[0]), differences.T, atol=1e-3)
    np.testing.assert_array_equal(policy(OBS), expected)


def test_a_key_samples_in_the_environments_units(pendulum):
    policy = policy_of(small("ppo", initial_log_std=np.log(0.1)), pendulum)
    keys = jax.random.split(KEY, 4000)
    actions = jax.vmap(lambda key: policy(OBS[0], key))(keys)
    assert actions.mean() == pytest.approx(policy(OBS[0]).item(), abs=0.02)
    assert actions.std() == pytest.approx(2 * 0.1, rel=0.05)
    np.testing.assert_allclose(policy(OBS[0], key=keys[3]), actions[3], rtol=1e-5)


def test_masks_and_several_agents_pass_through_jit():
    policy = policy_of(jaxrl.DQN(critic=Table()), MASKED)
    obs = {"x": jnp.zeros(1), "action_mask": jnp.array([1, 0, 1])}
    assert jax.jit(policy)(obs) == policy(obs) == 2

    env = jaxrl.make_env("Spread-v0")
    policy, (_, obs) = policy_of(small("maddpg"), env.spec), env.reset(KEY, env.params)
    np.testing.assert_allclose(
        *map(jax.tree.leaves, (jax.jit(policy)(obs), policy(obs))), atol=1e-6
    )


def test_a_carry_that_a_transform_would_lose_is_refused(pendulum):
    policy = policy_of(small("ddpg", noise="ou"), pendulum)
    assert (policy(OBS, KEY) != policy(OBS, KEY)).all()
    with pytest.raises(jaxrl.InputError, match=r"call agent\.act"):
        jax.jit(policy)(OBS, KEY)
