"""Whole runs on environments whose values are known beforehand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from tests.probes import KEY, ON_POLICY, SINGLE, Probe, actions_for, fit, flat, small

pytestmark = pytest.mark.usefixtures("full_compiler")
# For values that are those of the rewards alone, without an entropy bonus, and soon reached.
COLD = {"temperature": 1e-3, "tune_temperature": False}
FOR_VALUES = {
    "dqn": {"target_every": 1},
    # Returns of 4.1 are seen, and values of 10 must fit. Batch norm needs a larger batch.
    "flashsac": COLD | {"final_rate": 0, "value_max": 15, "batch_size": 128, "critic_atoms": 21},
    "sac": COLD,
}


def learn(algorithm, env, steps=12_000, **settings):
    if algorithm in ON_POLICY:
        steps, settings = 3 * steps, {"normalize_obs": False, "update_every": 8} | settings
    else:
        settings = {"tau": 0.1} | settings
    agent = small(
        algorithm, gamma=0.9, learning_rate=1e-2, learning_rate_decay="linear", **settings
    )
    return agent, fit(agent, env, steps, num_envs=4)[0].agent


def noise_free(agent, state, obs):
    return agent.act(state, obs, agent.init_carry(len(obs), state.spec), KEY, explore=False)[0]


def values(agent, state, *observations):
    obs = jnp.array(np.reshape(observations, (len(observations), -1)), jnp.float32)
    if isinstance(agent, jaxrl.PPO):
        return agent.values(state, obs)
    if isinstance(agent, jaxrl.DQN | jaxrl.PQN):
        return agent.q_values(state, obs).max(axis=1)
    scale = state.return_scale.divisor(agent.value_max) if isinstance(agent, jaxrl.FlashSAC) else 1
    return scale * agent.q_values(state, obs, noise_free(agent, state, obs))[0]


class Tasks(jaxrl.Environment):
    """Three tasks in one, to compile once. Each episode draws one, and states are one-hot.

    0 stays, pays 1, and is cut after 5 steps. 1 leads to 2 for nothing; 2 stays and pays 1; both
    are cut after 2 steps. 3, 4 and 5 follow each other, pay 1, and terminate.
    """

    def __init__(self, actions):
        self.spec = jaxrl.EnvSpec(jaxrl.Box(0, 1, (7,)), actions, 5)

    def reset(self, key, params):
        place = jax.random.choice(key, jnp.array([0, 1, 3]))
        return (place, 0), jnp.eye(7)[place]

    def step(self, state, action, key, params):
        before, time = state
        place = jnp.array([0, 2, 2, 4, 5, 6])[before]
        is_cut = (place == 2) & (time == 1)
        return (place, time + 1), jaxrl.TimeStep(jnp.eye(7)[place], before != 1, place == 6, is_cut)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", SINGLE)
def test_a_time_limit_bootstraps_from_the_final_observation_and_a_termination_does_not(algorithm):
    learned = learn(algorithm, Tasks(actions_for(algorithm)), **FOR_VALUES.get(algorithm, {}))
    found = values(*learned, *np.eye(7)[:6])
    # Batch statistics are noisy, and the minimum of two critics turns noise into a bias.
    np.testing.assert_allclose(found[:3], [10, 9, 10], atol=0.5 if algorithm == "flashsac" else 0.2)
    np.testing.assert_allclose(
        found[3:], [2.71, 1.9, 1], atol=0.25 if algorithm == "flashsac" else 0.1
    )


@pytest.mark.slow(in_ci="ppo|td3")
@pytest.mark.parametrize("algorithm", ["ppo", "sac", "td3"])
def test_narrow_and_wide_action_bounds_learn_alike(algorithm):
    def best_action(bound):
        def reward(time, action):
            return -((action[0] / bound - 0.5) ** 2)

        env = Probe(lambda time: 1.0, reward, 1, actions=jaxrl.Box(-bound, bound, (1,)))
        action = noise_free(*learn(algorithm, env), jnp.ones((1, 1)))
        return env.spec.to_env_action(action)[0, 0]

    assert best_action(1) == pytest.approx(0.5, abs=0.1)
    assert best_action(100) == pytest.approx(50, abs=10)


@pytest.mark.slow
def test_the_beta_head_finds_the_best_action():
    env = Probe(lambda time: 1.0, lambda time, action: -((action[0] + 0.5) ** 2), 1)
    action = noise_free(*learn("ppo", env, head="beta"), jnp.ones((1, 1)))
    assert action[0, 0] == pytest.approx(-0.5, abs=0.1)


@pytest.mark.slow
def test_the_categorical_head_acts_on_what_it_observes():
    env = Probe(
        lambda time: time, lambda time, action: action == 2 - time, 3, actions=jaxrl.Discrete(3)
    )
    agent, state = learn("ppo", env, entropy_coef=0.05)
    assert noise_free(agent, state, jnp.arange(3.0)[:, None]).tolist() == [2, 1, 0]


@pytest.mark.slow
def test_normalised_rewards_make_their_scale_irrelevant():
    def critic(scale):
        env = Probe(lambda time: time, lambda time, action: scale, 3)
        return values(*learn("ppo", env, normalize_reward=True), 0, 1, 2)

    expected = np.array([2.71, 1.9, 1]) / np.std([1, 1.9, 2.71])
    np.testing.assert_allclose(flat([critic(1.0), critic(1000.0)]), np.tile(expected, 2), atol=0.1)
