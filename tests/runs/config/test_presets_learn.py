"""Each quick preset, on several seeds, judged on Gymnasium's own environment."""

import gymnasium
import numpy as np
import pytest

import jaxrl

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("full_compiler")]

# All must learn, so a preset that fails half its seeds passes once in 16.
SEEDS = 4
EPISODES = 40


def mean_return(policy, env_id):
    envs = gymnasium.make_vec(env_id, EPISODES, vectorization_mode="sync")
    obs, _ = envs.reset(seed=0)
    returns = np.zeros(EPISODES)
    playing = np.ones(EPISODES, bool)
    while playing.any():
        obs, reward, terminated, truncated, _ = envs.step(policy(obs))
        returns += np.where(playing, reward, 0)
        playing &= ~(terminated | truncated)
    return returns.mean()


@pytest.mark.parametrize(
    ("algorithm", "env_id", "bar"),
    [
        ("td3", "Pendulum-v1", -200),
        ("ddpg", "Pendulum-v1", -200),
        ("sac", "Pendulum-v1", -200),
        ("ppo", "Pendulum-v1", -200),
        ("dqn", "CartPole-v1", 475),
        ("ppo", "CartPole-v1", 475),
        ("ddpg", "MountainCarContinuous-v0", 85),
    ],
)
def test_the_preset_solves_its_task_with_every_seed(algorithm, env_id, bar):
    run = jaxrl.train(algorithm, env_id, num_seeds=SEEDS, devices=1, eval_every=0, progress=False)
    assert min(mean_return(run.policy(seed), env_id) for seed in run.seeds) >= bar
