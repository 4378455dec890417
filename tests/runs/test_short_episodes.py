"""`train_episode_steps`, on an environment that pays 1 for each of ten steps."""

import numpy as np
import pytest

import jaxrl
from tests.probes import UNIT, small
from tests.runs.tools import resume, train

AGENT = small("ddpg", warmup_steps=8)
RUN = {"num_envs": 2, "steps": 60, "log_every": 60, "eval_every": 0}


class Wage(jaxrl.Environment):
    spec = jaxrl.EnvSpec(jaxrl.Box(0, 10, (1,)), UNIT, 10)

    def reset(self, key, params):
        return 0.0, 0.0

    def step(self, time, action, key, params):
        return time + 1, jaxrl.TimeStep(time + 1, 1.0)


def test_training_episodes_are_truncated_and_evaluations_stay_whole(tmp_path):
    run = train(AGENT, Wage(), train_episode_steps=3, out=tmp_path / "run", **RUN)
    assert run.metrics["episode_return"][0, -1] == 3
    assert run.summary["eval_return"] == [10]
    assert run.evaluate(2, env=Wage()).tolist() == [[10, 10]]
    run.save_replay(tmp_path / "replay.npz")
    replay = np.load(tmp_path / "replay.npz")
    np.testing.assert_array_equal(replay["truncated"], replay["next_obs"][:, 0] == 3)
    assert not replay["terminated"].any()

    longer = resume(run.path, env=Wage(), agent=AGENT, steps=120, train_episode_steps=99)
    assert longer.metrics["episode_return"][0, -1] == 10


def test_an_environment_in_python_refuses_it(tmp_path):
    with pytest.raises(jaxrl.InputError, match="train_episode_steps needs a pure-JAX"):
        train(AGENT, "gym:Pendulum-v1", train_episode_steps=3, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
