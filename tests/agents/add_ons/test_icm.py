import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.agents.add_ons.icm import Models, intrinsic_reward, inverse_loss
from tests.probes import KEY, UNIT, actions_for, counter, fit, flat, gather, small


def curious(algorithm, **settings):
    return jaxrl.with_icm(small(algorithm), **{"icm_hidden": (16,)} | settings)


def test_the_reward_is_each_rows_own_norm_up_to_its_bound():
    error = jnp.array([[3.0, 4.0], [0.0, 0.0], [30.0, 40.0]])
    np.testing.assert_allclose(intrinsic_reward(error, 0.01, 0.1), [0.05, 0, 0.1], rtol=1e-6)


def test_the_inverse_loss_for_each_kind_of_action():
    guess = jnp.log(jnp.array([[1.0, 3.0, 1.0, 1.0, 2.0]]))
    found = inverse_loss(guess, jnp.array([[1, 2]]), jaxrl.MultiDiscrete([2, 3]))
    assert found == pytest.approx(-(np.log(0.75) + np.log(0.5)) / 2)
    assert inverse_loss(guess, jnp.array([4]), jaxrl.Discrete(5)) == pytest.approx(np.log(4))
    assert inverse_loss(jnp.array([[1.0, 3.0]]), jnp.zeros((1, 2)), UNIT) == 5


def test_the_forward_loss_does_not_pull_on_the_features_that_it_predicts():
    models, ones = Models(nn.Dense(3), UNIT, (16,)), jnp.ones((2, 1))
    params = models.init(KEY, ones, ones, ones)

    def error(obs, next_obs):
        return (models.apply(params, obs, ones, next_obs)[0] ** 2).sum()

    of_obs, of_next_obs = jax.grad(error, (0, 1))(ones, 2 * ones)
    assert of_obs.all()
    assert not of_next_obs.any()


@pytest.mark.slow(in_ci="dqn|ppo")
@pytest.mark.parametrize("algorithm", ["dqn", "ppo", "sac"])
def test_the_agent_learns_from_the_sum_and_the_parts_are_reported(algorithm):
    """The bound is so low that every step gets just that."""
    plain, env = small(algorithm, optimizer=optax.sgd), counter(actions=actions_for(algorithm))
    agent = jaxrl.with_icm(plain, icm_hidden=(16,), icm_scale=1e6, icm_max_reward=0.25)
    state = jax.jit(lambda: agent.init(KEY, env.spec))()
    batch = rows = gather(plain, env, num_envs=1, steps=16, state=state)[1]
    if algorithm != "ppo":
        rows = jax.tree.map(lambda leaf: leaf[:, 0], rows)
        batch = jaxrl.Batch(rows.obs, rows.action, rows.reward, 0.9 * rows.valid, rows.next_obs)
    found, metrics = jax.jit(agent.update)(state, batch, KEY)
    expected, _ = jax.jit(plain.update)(state, batch._replace(reward=batch.reward + 0.25), KEY)
    chex.assert_trees_all_close(found.critic, expected.critic, atol=1e-6)
    assert (metrics["intrinsic_reward"], metrics["extrinsic_reward"]) == (0.25, 1)
    assert (flat(found.add_ons) != flat(state.add_ons)).any()


@pytest.mark.slow
def test_the_replay_the_returns_and_the_evaluation_are_extrinsic():
    agent, env = curious("td3", icm_scale=1, icm_max_reward=5, normalize_reward=True), counter()
    state, metrics = fit(agent, env, 60)
    assert np.nanmax(metrics["extrinsic_reward"]) == 1
    assert np.nanmin(metrics["intrinsic_reward"]) > 0
    assert set(np.asarray(state.memory.storage.reward)[:60, 0]) == {1}
    assert np.nanmax(metrics["episode_return"]) == 3
    assert jaxrl.evaluate(agent, state.agent, env, KEY, 2).tolist() == [3, 3]


@pytest.mark.slow
def test_familiar_steps_pay_less_than_new_ones():
    agent = curious("td3", icm_learning_rate=3e-3, icm_scale=1, icm_max_reward=100)

    def walk(key, around):
        place, action = jax.random.uniform(key, (2, 64, 1), minval=-1, maxval=1)
        place += around
        return jaxrl.Batch(place, action, jnp.zeros(64), jnp.zeros(64), place + 0.5 * action)

    @jax.jit
    def rewards():
        state, metrics = jax.lax.scan(
            lambda state, key: agent.update(state, walk(key, 0), key),
            agent.init(KEY, counter().spec),
            jax.random.split(KEY, 600),
        )
        return metrics, agent.update(state, walk(KEY, 6), KEY)[1]

    familiar, new = rewards()
    assert familiar["icm_inverse_loss"][-1] < familiar["icm_inverse_loss"][0] / 20
    assert familiar["intrinsic_reward"][-1] < new["intrinsic_reward"] / 4
