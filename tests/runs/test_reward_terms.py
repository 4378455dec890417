"""Reward terms are summed over whole episodes, however those lie across rollouts and rows."""

import gymnasium
import numpy as np
import pytest

import jaxrl
from tests.probes import UNIT, small
from tests.runs.tools import resume, train


def info_of(time):
    return {"reward": {"time": time}, "reward_alive": 0.5, "height": time}


class Compiled(jaxrl.Environment):
    spec = jaxrl.EnvSpec(UNIT, UNIT, 100)

    def reset(self, key, params):
        return 0, 0.0

    def step(self, time, action, key, params):
        return time + 1, jaxrl.TimeStep(0.0, 1.0, time == 4, info=info_of(time + 1))


class InPython(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([0]), 1.0, self.time == 5, False, info_of(self.time)


@pytest.mark.parametrize("repeat", [1, 2])
@pytest.mark.parametrize("env", [Compiled, InPython])
def test_in_training_and_in_evaluation(env, repeat, tmp_path):
    agent = small("ppo", update_every=4, batch_size=8)
    settings = {"env.action_repeat": repeat, "num_envs": 2, "log_every": 8, "eval_every": 0}
    train(agent, env, steps=24, out=tmp_path, **settings)
    run = resume(tmp_path, env=env, steps=48)
    for name, wanted in {"reward/time": 15, "reward_alive": 2.5}.items():
        has_ended = run.metrics["episodes"] > 0
        assert run.metrics[f"episode_sum/{name}"][has_ended].tolist() == [wanted] * has_ended.sum()
        assert run.summary[f"eval_sum/{name}"] == run.score()[f"eval_sum/{name}"] == [wanted]
    assert has_ended.sum() >= 3
    assert "episode_sum/height" not in run.metrics


def test_an_episode_that_a_checkpoint_has_no_sums_for_does_not_count(tmp_path):
    class Silent(Compiled):
        def step(self, *arguments):
            state, outcome = super().step(*arguments)
            return state, outcome._replace(info={})

    agent = small("ppo", update_every=4, batch_size=8)
    train(agent, Silent, steps=8, num_envs=2, log_every=8, eval_every=0, out=tmp_path)
    metrics = resume(tmp_path, env=Compiled, steps=24).metrics
    assert metrics["episodes"].tolist() == [[0, 2, 2]]
    np.testing.assert_array_equal(metrics["episode_sum/reward/time"], [[np.nan, np.nan, 15]])
