"""`stop_at_return`, `max_seconds` and a callback that returns `False`."""

import json

import numpy as np
import pytest

import jaxrl
from jaxrl.cli.main import main
from jaxrl.runs.config.settings import RunSettings
from jaxrl.runs.progress import Progress
from tests.probes import counter, small
from tests.runs.tools import logged_rows, resume, saved_arrays, train

pytestmark = pytest.mark.curves
CADENCE = {"steps": 400, "log_every": 50, "eval_every": 100}


def assert_whole(run, stopped_by, steps):
    summary = json.loads((run.path / "summary.json").read_text())
    assert (summary["stopped_by"], summary["steps"], summary["finished"]) == (
        stopped_by,
        steps,
        True,
    )
    assert (run.path / "curve.png").read_bytes().startswith(b"\x89PNG")
    last = logged_rows(run.path)[-1]
    assert (last["steps"], [last["eval_return"]]) == (steps, summary["eval_return"])
    np.testing.assert_allclose(
        run.evaluate(eval_seed=0).mean(axis=1), summary["eval_return"], rtol=1e-4
    )
    assert resume(run.path).summary["steps"] == jaxrl.load(run.path).summary["steps"] == steps


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(small("td3", learning_rate=0.01), out=tmp_path_factory.mktemp("whole"), **CADENCE)


def assert_same_training(path, whole):
    found, expected = saved_arrays(path), saved_arrays(whole.path)
    for name in (name for name in expected if name.startswith("state.")):
        np.testing.assert_array_equal(found[name], expected[name])


@pytest.mark.slow
def test_a_run_ends_at_the_first_evaluation_that_reaches_the_return(whole, tmp_path):
    returns = whole.metrics["eval_return"][0, 1:]
    target = np.nanmax(returns[:-1])
    run = train(whole.agent, out=tmp_path, stop_at_return=target, **CADENCE)
    assert_whole(run, "stop_at_return", whole.metrics["steps"][0, 1:][returns >= target][0])
    with pytest.raises(jaxrl.InputError, match=r"has reached stop_at_return=.* raise that"):
        resume(tmp_path, steps=800)
    assert resume(tmp_path, stop_at_return=None).summary["stopped_by"] is None
    assert_same_training(tmp_path, whole)


@pytest.mark.slow
def test_a_run_ends_when_its_time_is_up_with_a_last_row(whole, tmp_path):
    run = train(whole.agent, out=tmp_path, max_seconds=1e-6, **CADENCE)
    assert 0 < run.summary["steps"] < 50
    assert_whole(run, "max_seconds", run.summary["steps"])
    assert run.metrics["eval_return"][:, -1].tolist() == run.summary["eval_return"]
    resume(tmp_path, max_seconds=1e6)
    assert_same_training(tmp_path, whole)


@pytest.mark.slow
def test_a_callback_ends_a_run_by_returning_false_and_by_nothing_else(whole, tmp_path):
    answers = iter([True, None, 0, False])
    run = train(whole.agent, out=tmp_path, callback=lambda row: next(answers), **CADENCE)
    assert_whole(run, "callback", 150)
    resume(tmp_path, steps=400)
    assert_same_training(tmp_path, whole)


@pytest.mark.slow
def test_a_run_that_a_callback_ends_at_step_0_goes_on_like_any_other(whole, tmp_path):
    run = train(whole.agent, out=tmp_path, callback=lambda row: False, **CADENCE)
    assert_whole(run, "callback", 0)
    resume(tmp_path, steps=400)
    assert_same_training(tmp_path, whole)
    assert logged_rows(tmp_path) == logged_rows(whole.path)


@pytest.mark.slow
def test_the_command_says_why_a_python_environments_run_has_ended(tmp_path, capsys):
    command = (
        "train dqn --env gym:CartPole-v1 --steps 1M --set stop_at_return=5 --set eval_every=64"
    )
    sizes = "--num-envs 1 --set hidden=8 --set update_every=1 --set eval_episodes=2 --out"
    assert main([*command.split(), *sizes.split(), str(tmp_path)]) == 0
    assert "Ended early by stop_at_return" in capsys.readouterr().out
    assert jaxrl.load(tmp_path).summary["steps"] == 64


@pytest.mark.slow
def test_a_run_of_endless_steps_is_evaluated_in_time():
    run = train(small("ppo"), counter(), steps=10**12, num_envs=125, stop_at_return=3)
    assert run.metrics["steps"].tolist() == [[0, 6000, 10_000]]


def test_every_seed_must_have_reached_the_return_or_diverged():
    settings = RunSettings(num_seeds=3, stop_at_return=5)
    progress = Progress.at_start(3)
    assert not progress.has_reached_return(settings)
    progress.add_scores({"eval_return": [5, 1, np.nan]}, settings.seeds, 1)
    progress.add_divergence(2, 0, "critic_loss")
    assert not progress.has_reached_return(settings)
    progress.add_scores({"eval_return": [4, 6, np.nan]}, settings.seeds, 1)
    assert progress.has_reached_return(settings)


@pytest.mark.slow
def test_a_callback_stops_a_sweep_which_then_resumes(tmp_path):
    search = {"grid": {"gamma": [0.5, 0.9]}, "steps": 100, "eval_episodes": 2, "devices": 1}
    agent = small("td3")
    stopped = jaxrl.sweep(
        agent,
        "Pendulum-v1",
        out=tmp_path,
        progress=False,
        callback=lambda row: row["steps"] < 50,
        **search,
    )
    assert (stopped.finished, stopped.ranking) == (False, [])
    assert jaxrl.resume_sweep(tmp_path, progress=False).run(1).summary["steps"] == 100


def test_stops_that_cannot_work_are_refused(tmp_path):
    with pytest.raises(jaxrl.InputError, match="stop_at_return needs evaluations"):
        train(small("td3"), stop_at_return=0, eval_every=0, out=tmp_path / "run")
    with pytest.raises(jaxrl.InputError, match="takes no max_seconds"):
        jaxrl.sweep(
            "td3", "Pendulum-v1", grid={"gamma": [0.5]}, max_seconds=9, out=tmp_path / "run"
        )
    assert not list(tmp_path.iterdir())
