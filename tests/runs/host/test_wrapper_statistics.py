"""Runs under Gymnasium's `NormalizeObservation` and `NormalizeReward`."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium.wrappers import vector as vector_wrappers

import jaxrl
from jaxrl.envs.host.normalizers import pooled, read_standardization
from jaxrl.runs.storage.checkpoint import read_newest
from jaxrl.runs.storage.folder import RunFolder
from tests.host_probes import Name, in_processes, normalized, vector
from tests.probes import small
from tests.runs.tools import resume, train

# Without its own normaliser, it can tell the two apart only by the wrapper's statistics.
AGENT = small("ppo", learning_rate=0.02, normalize_obs=False)
RUN = {"steps": 640, "num_envs": 2, "eval_episodes": 8, "eval_every": 320, "log_every": 160}
RAW = [[100.0], [110.0]]


def around_the_vector():
    envs = vector("NextStep", Name)
    return vector_wrappers.NormalizeReward(vector_wrappers.NormalizeObservation(envs))


WAYS = {
    "singles": (normalized, {}),
    "workers": (normalized, {"env.workers": 1, "eval_every": 0}),
    "inside a vector": (lambda: vector("SameStep", normalized), {}),
    "around a vector": (around_the_vector, {"steps": 1280}),
    "inside processes": (lambda: in_processes(normalized), {"eval_every": 0}),
}


def stored_statistics(path):
    return read_newest(RunFolder(path), lambda newest: newest.progress.env_statistics)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_the_statistics_hold_in_evaluation_and_in_a_policy_and_returns_are_raw(way, tmp_path):
    make, settings = WAYS[way]
    run = train(AGENT, make, out=tmp_path, **RUN | settings)
    assert run.summary["eval_return"] == [20]
    trained = run.metrics["steps"] > 0
    assert run.metrics["episode_return_max"][trained] == pytest.approx(20)
    assert run.metrics["episode_return_min"][trained][0] == pytest.approx(0, abs=1e-6)
    with pytest.warns(UserWarning, match="without that wrapper"):
        policy = jaxrl.load(tmp_path).policy()
    assert policy(RAW).tolist() == [0, 1]
    assert jaxrl.load(tmp_path, env=make).best().evaluate(eval_seed=1).tolist() == [[20] * 8]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    path = tmp_path_factory.mktemp("normalized")
    return train(AGENT, normalized, out=path, num_seeds=2, **RUN)


@pytest.mark.slow
def test_a_resume_and_init_from_go_on_from_each_seeds_statistics(trained, tmp_path):
    before = stored_statistics(trained.path)
    assert before[0] != before[1]
    train(
        AGENT, normalized, init_from=trained.path, out=tmp_path, num_seeds=2, **RUN | {"steps": 32}
    )
    resume(trained.path, env=normalized, steps=672)
    for after in map(stored_statistics, (trained.path, tmp_path)):
        for old, new in zip(before, after, strict=True):
            # Each copy resets once, and then takes 16 steps that each end in a reset.
            assert new["obs_rms"]["count"] == pytest.approx(old["obs_rms"]["count"] + 33)
            assert new["return_rms"]["count"] == pytest.approx(old["return_rms"]["count"] + 16)
            assert new["obs_rms"]["mean"] == pytest.approx([105], abs=0.7)


@pytest.mark.slow
def test_evaluating_on_the_users_object_leaves_it_as_it_was(trained):
    env = normalized()
    built = jaxrl.make_env(env)
    count = env.get_wrapper_attr("obs_rms").count
    assert trained.evaluate(env=built).tolist() == [[20] * 8] * 2
    assert env.get_wrapper_attr("obs_rms").count == count
    env.reset()
    assert env.get_wrapper_attr("obs_rms").count == count + 1
    assert "step" not in vars(env.env.env)


@pytest.mark.slow
def test_an_exported_policy_takes_raw_observations(trained, tmp_path):
    jaxrl.export.write_controller(trained, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert session.run(None, {"obs": np.float32(RAW)})[0].tolist() == [0, 1]


@pytest.mark.slow
def test_an_environment_without_the_wrapper_is_refused(trained):
    with pytest.raises(jaxrl.InputError, match="trained under NormalizeObservation"):
        trained.evaluate(env=Name)


def test_pooled_statistics_are_those_of_all_the_data():
    parts = [np.arange(4.0), np.array([10.0, 30.0])]
    copies = [{"x": {"mean": x.mean(), "var": x.var(), "count": len(x)}} for x in parts]
    whole = np.concatenate(parts)
    expected = {"mean": whole.mean(), "var": whole.var(), "count": 3}
    assert pooled(copies)["x"] == pytest.approx(expected)


def test_a_policy_takes_over_a_clip_around_the_wrapper_and_nothing_else():
    plain = gymnasium.wrappers.NormalizeObservation(Name())
    doubled = gymnasium.wrappers.TransformObservation(plain, lambda x: 2 * x, None)
    stacked = gymnasium.wrappers.FrameStackObservation(plain, 2)
    assert read_standardization(plain) == {"epsilon": 1e-8, "clip": None}
    assert read_standardization(normalized()) == {"epsilon": 1e-8, "clip": 10}
    assert read_standardization(doubled) is read_standardization(stacked) is None

    class Own(gymnasium.Wrapper):
        def step(self, action):
            obs, *rest = self.env.step(action)
            return -obs, *rest

    assert read_standardization(Own(plain)) is None
