import json
import shutil
import subprocess
import sys

import chex
import flax.linen as nn
import gymnasium
import numpy as np
import optax
import pytest

import jaxrl
from tests.probes import DISTINCT, Probe, flat, small
from tests.runs.tools import train

pytestmark = pytest.mark.curves
OBS = np.random.default_rng(0).normal(size=(5, 3))


@pytest.fixture(scope="module", params=DISTINCT)
def run(request, tmp_path_factory):
    settings = {"seed": 7, "num_seeds": 2, "env.max_episode_steps": 20}
    agent = small(request.param, normalize_obs=True)
    return train(agent, out=tmp_path_factory.mktemp("run"), **settings)


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.mark.slow
def test_the_folder_tells_what_happened(run):
    summary = strict_json((run.path / "summary.json").read_text())
    assert (summary["steps"], summary["seeds"]) == (400, [7, 8])
    assert summary["steps_per_second"] == pytest.approx(800 / summary["train_seconds"])
    assert summary["compile_seconds"] > 0
    assert summary["versions"]["jax"]
    assert len(set(summary["eval_return"])) == 2
    rows = [strict_json(line) for line in (run.path / "metrics.jsonl").read_text().splitlines()]
    assert [row["eval_return"] for row in rows[-2:]] == summary["eval_return"]
    assert sum(row["episodes"] for row in rows) == 2 * 400 / 20
    assert (run.path / "curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_curve_shows_the_metrics(run):
    training, evaluation = run.plot().axes[0].lines
    assert evaluation.get_xydata()[-1] == pytest.approx([400, np.mean(run.summary["eval_return"])])
    assert training.get_ydata()[-1] == pytest.approx(run.metrics["episode_return"][:, -1].mean())


@pytest.mark.slow
def test_a_loaded_run_equals_the_trained_one(run):
    loaded = jaxrl.load(run.path)
    assert (loaded.agent, loaded.config, loaded.summary) == (run.agent, run.config, run.summary)
    chex.assert_trees_all_equal(loaded.agent_state, run.agent_state, strict=True)
    np.testing.assert_equal(loaded.metrics, run.metrics)
    np.testing.assert_allclose(
        loaded.evaluate().mean(axis=1), run.summary["eval_return"], rtol=1e-5
    )


@pytest.mark.slow
def test_a_policy_takes_one_observation_or_a_batch(run):
    policy = run.policy()
    assert policy(OBS).shape == (5, 1)
    np.testing.assert_allclose(policy(OBS[2].tolist()), policy(OBS)[2], atol=1e-6)
    assert gymnasium.make("Pendulum-v1").action_space.contains(policy(OBS[0]))
    np.testing.assert_array_equal(run.policy(seed=7)(OBS), policy(OBS))
    assert (run.policy(seed=8)(OBS) != policy(OBS)).all()
    with pytest.raises(jaxrl.InputError, match=r"shape \(3,\)"):
        policy(np.zeros(4))
    with pytest.raises(jaxrl.InputError, match="seeds 7 to 8"):
        run.policy(seed=0)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_discrete_policy_gives_what_gymnasium_takes(tmp_path):
    train(small("ppo"), "CartPole-v1", out=tmp_path)
    env = gymnasium.make("CartPole-v1")
    assert env.action_space.contains(jaxrl.load(tmp_path).policy()(env.reset(seed=0)[0]))


@pytest.mark.slow(in_ci="td3")
@pytest.mark.parametrize("algorithm", ["td3", "ppo"])
def test_evaluating_and_logging_do_not_change_training(algorithm):
    agent = small(algorithm, normalize_obs=True)
    runs = [
        train(agent, steps=640, eval_every=every, log_every=every or 7) for every in (0, 320, 32)
    ]
    assert [np.isfinite(run.metrics["eval_return"]).sum() for run in runs] == [1, 3, 21]
    for run in runs:
        np.testing.assert_array_equal(flat(run.agent_state), flat(runs[0].agent_state))
        assert run.summary["steps"] == int(run.policy().state.normalizer.obs.count) == 640


@pytest.mark.slow
def test_normalisers_survive_into_a_new_process_without_the_environment(tmp_path):
    env = Probe(lambda time: 1000.0 + time, lambda time, action: action[0] * (time - 1), 3)
    actions = train(small("ppo", learning_rate=0.01), env, out=tmp_path).policy()([[1000], [1002]])
    assert actions[1] > actions[0] + 0.1
    code = "import sys, jaxrl; print(jaxrl.load(sys.argv[1]).policy()([[1000], [1002]]).tolist())"
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert (json.loads(done.stdout), done.stderr) == (actions.tolist(), "")
    with pytest.raises(jaxrl.InputError, match="env="):
        jaxrl.load(tmp_path).evaluate()
    assert jaxrl.load(tmp_path, env=env).evaluate(4).shape == (1, 4)


@pytest.mark.slow
def test_a_run_with_own_parts_opens_when_they_are_handed_in(tmp_path):
    parts = {"actor": nn.Dense(1), "optimizer": optax.rmsprop}
    run = train(small("td3", **parts), out=tmp_path)
    with pytest.raises(jaxrl.InputError, match="your own actor and optimizer"):
        jaxrl.load(tmp_path)
    with (
        pytest.raises(jaxrl.InputError, match="checkpoint"),
        pytest.warns(match="Dense.*Sequential"),
    ):
        jaxrl.load(tmp_path, agent=jaxrl.TD3(**parts | {"actor": nn.Sequential([nn.Dense(1)])}))
    with pytest.raises(jaxrl.InputError, match="used td3"):
        jaxrl.load(tmp_path, agent=jaxrl.PPO(**parts))
    loaded = jaxrl.load(tmp_path, agent=jaxrl.TD3(**parts))
    np.testing.assert_array_equal(loaded.policy()(OBS), run.policy()(OBS))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("manifest.json", None, "holds no run"),
        ("manifest.json", '{"format_version": 99}', "format version 99"),
        ("config.json", '{"algorithm": ', "config.json is damaged"),
        ("config.json", "{}", "'algorithm' is missing"),
        ("checkpoints", None, "lost its checkpoints"),
    ],
)
def test_a_damaged_folder_names_the_damage(run, tmp_path, name, content, message):
    copy = shutil.copytree(run.path, tmp_path / "copy")
    (copy / name).rename(tmp_path / "away")
    if content is not None:
        (copy / name).write_text(content)
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.load(copy)
