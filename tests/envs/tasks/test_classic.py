import gymnasium
import jax
import numpy as np
import pytest
from scipy import stats

import jaxrl
from tests.probes import KEY

CLASSICS = ["CartPole-v1", "MountainCarContinuous-v0", "Pendulum-v1"]


def choose_action(env_id, twin, episode):
    """Random, but every other mountain car pumps, so that it meets the wall and the goal."""
    if env_id.startswith("Mountain") and episode % 2:
        return np.float32([1.5 if twin.unwrapped.state[1] >= 0 else -1.5])
    return twin.action_space.sample()


@pytest.mark.parametrize("env_id", CLASSICS)
def test_steps_match_gymnasium(env_id):
    env, twin = jaxrl.make_env(env_id), gymnasium.make(env_id)
    twin.action_space.seed(0)
    step, terminations = jax.jit(env.step), 0
    for episode in range(6):
        twin.reset(seed=episode)
        terminated = truncated = False
        while not (terminated or truncated):
            # From the twin's state each time: these systems amplify float32's rounding.
            before, action = np.float32(twin.unwrapped.state), choose_action(env_id, twin, episode)
            state, ours = step(before, action, KEY, env.params)
            obs, reward, terminated, truncated, _ = twin.step(action)
            np.testing.assert_allclose(state, twin.unwrapped.state, atol=1e-5)
            np.testing.assert_allclose(ours.obs, obs, atol=1e-5)
            assert ours.reward == pytest.approx(reward, abs=1e-4)
            assert ours.terminated == terminated
        terminations += terminated
    assert (terminations > 0) == (env_id != "Pendulum-v1")


@pytest.mark.parametrize("env_id", CLASSICS)
def test_spec_and_starts_match_gymnasium(env_id):
    env, twin = jaxrl.make_env(env_id), gymnasium.make(env_id)
    assert env.spec.max_episode_steps == twin.spec.max_episode_steps
    for name in ("observation_space", "action_space"):
        space = getattr(twin, name)
        expected = (
            jaxrl.Discrete(space.n) if hasattr(space, "n") else jaxrl.Box(space.low, space.high)
        )
        assert getattr(env.spec, name) == expected
    _, ours = jax.vmap(env.reset, (0, None))(jax.random.split(KEY, 2000), env.params)
    theirs = np.array([twin.reset(seed=seed)[0] for seed in range(2000)])
    assert stats.ks_2samp(np.asarray(ours), theirs).statistic.max() < 0.06


def test_settings_reach_the_physics_of_that_instance_only():
    weightless = jaxrl.make_env("Pendulum-v1", gravity="0")
    sideways, no_torque = np.float32([np.pi / 2, 0]), np.zeros(1)
    assert weightless.step(sideways, no_torque, KEY, weightless.params)[0][1] == 0
    usual = jaxrl.make_env("Pendulum-v1")
    assert usual.step(sideways, no_torque, KEY, usual.params)[0][1] == pytest.approx(0.75)
