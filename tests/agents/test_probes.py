"""Whole runs on environments whose values are known beforehand."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.agents.registry import ALGORITHMS
from tests.probes import KEY, Probe, counter, fit, flat, small


def learn(algorithm, env, steps=12_000, **settings):
    if algorithm == "ppo":
        steps, settings = 3 * steps, {"normalize_obs": False, "update_every": 8} | settings
    else:
        settings = {"tau": 0.1} | settings
    agent = small(
        algorithm, gamma=0.9, learning_rate=1e-2, learning_rate_decay="linear", **settings
    )
    return agent, fit(agent, env, steps, num_envs=4)[0].agent


def noise_free(agent, state, obs):
    return agent.act(state, obs, agent.init_carry(len(obs)), KEY, explore=False)[0]


def values(agent, state, *observations):
    obs = jnp.array(observations, jnp.float32)[:, None]
    if isinstance(agent, jaxrl.PPO):
        return agent.values(state, obs)
    return agent.q_values(state, obs, noise_free(agent, state, obs))[0]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
class TestEveryAgent:
    def test_a_time_limit_is_no_termination(self, algorithm):
        env = Probe(lambda time: 1.0, lambda time, action: 1.0, limit=5)
        np.testing.assert_allclose(values(*learn(algorithm, env), 1), [10], atol=0.2)

    def test_the_bootstrap_comes_from_the_final_observation(self, algorithm):
        env = Probe(lambda time: jnp.minimum(time, 1), lambda time, action: time >= 1, limit=2)
        np.testing.assert_allclose(values(*learn(algorithm, env), 0, 1), [9, 10], atol=0.2)

    def test_a_termination_ends_the_bootstrap(self, algorithm):
        found = values(*learn(algorithm, counter()), 0, 1, 2)
        np.testing.assert_allclose(found, [2.71, 1.9, 1], atol=0.1)

    def test_narrow_and_wide_action_bounds_learn_alike(self, algorithm):
        def best_action(bound):
            def reward(time, action):
                return -((action[0] / bound - 0.5) ** 2)

            env = Probe(lambda time: 1.0, reward, 1, actions=jaxrl.Box(-bound, bound, (1,)))
            action = noise_free(*learn(algorithm, env), jnp.ones((1, 1)))
            return env.spec.to_env_action(action)[0, 0]

        assert best_action(1) == pytest.approx(0.5, abs=0.1)
        assert best_action(100) == pytest.approx(50, abs=10)


def test_the_beta_head_finds_the_best_action():
    env = Probe(lambda time: 1.0, lambda time, action: -((action[0] + 0.5) ** 2), 1)
    action = noise_free(*learn("ppo", env, head="beta"), jnp.ones((1, 1)))
    assert action[0, 0] == pytest.approx(-0.5, abs=0.1)


def test_the_categorical_head_acts_on_what_it_observes():
    env = Probe(
        lambda time: time, lambda time, action: action == 2 - time, 3, actions=jaxrl.Discrete(3)
    )
    agent, state = learn("ppo", env, entropy_coef=0.05)
    assert noise_free(agent, state, jnp.arange(3.0)[:, None]).tolist() == [2, 1, 0]


def test_normalised_rewards_make_their_scale_irrelevant():
    def critic(scale):
        env = Probe(lambda time: time, lambda time, action: scale, 3)
        return values(*learn("ppo", env, normalize_reward=True), 0, 1, 2)

    expected = np.array([2.71, 1.9, 1]) / np.std([1, 1.9, 2.71])
    np.testing.assert_allclose(flat([critic(1.0), critic(1000.0)]), np.tile(expected, 2), atol=0.1)
