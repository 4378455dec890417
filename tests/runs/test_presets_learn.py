"""Each quick preset, judged on Gymnasium's own environment."""

import gymnasium
import numpy as np
import pytest

import jaxrl

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("full_compiler")]


def play(policy, env_id, seed):
    env = gymnasium.make(env_id)
    (obs, _), total, is_over = env.reset(seed=seed), 0.0, False
    while not is_over:
        obs, reward, terminated, truncated, _ = env.step(policy(obs))
        total, is_over = total + reward, terminated or truncated
    return total


# The bars leave room for one seed's luck on another CPU; benchmarks/scores.py holds the real ones.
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
def test_the_preset_solves_its_task(algorithm, env_id, bar):
    def score(seed):
        policy = jaxrl.train(algorithm, env_id, seed=seed, progress=False).policy()
        return np.mean([play(policy, env_id, start) for start in range(40)])

    # A rare training stalls, and a CPU's rounding decides which. Two others may outvote it.
    assert score(0) >= bar or min(score(1), score(2)) >= bar


def test_ppo_balances_braxs_pendulum():
    task = "brax:inverted_pendulum"
    run = jaxrl.train("ppo", task, preset=f"{task},quick", num_seeds=3, progress=False)
    # A rare seed falls short; a motionless cart scores near 150.
    assert max(run.summary["eval_return"]) >= 950
    assert np.median(run.summary["eval_return"]) >= 700
