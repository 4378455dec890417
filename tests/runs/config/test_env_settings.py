"""A run keeps its physics and the settings of its environment, however it is opened."""

import json
import os

import gymnasium
import numpy as np
import pytest

import jaxrl
from jaxrl.cli.main import main
from jaxrl.runs.config.presets import all_presets
from jaxrl.runs.config.resolve import resolve
from tests.host_probes import Tagged
from tests.probes import counter, small
from tests.runs.tools import contents, resume, train

AGENT = small("ppo")
SHORT = {"steps": 16, "env.max_episode_steps": 12, "env.action_repeat": 2}


def backend(algorithm, env_id, **settings):
    config, _ = resolve(algorithm, env_id, settings)
    return config.env_settings.get("backend")


def test_no_preset_names_a_back_end():
    assert not [x for tasks in all_presets().values() for x in tasks.values() if "env.backend" in x]


@pytest.mark.slow
def test_the_back_end_is_stored_whoever_chose_it():
    task = "brax:inverted_pendulum"
    assert backend("sac", task, preset=False) == backend(AGENT, task) == "spring"
    assert backend("sac", task, **{"env.backend": "positional"}) == "positional"
    assert backend("ppo", "brax:swimmer") == "generalized"
    assert backend("ppo", "brax:fast") is None


@pytest.fixture(scope="module")
def on_the_moon(tmp_path_factory):
    return train(AGENT, out=tmp_path_factory.mktemp("moon"), **SHORT, **{"env.gravity": 2.0})


def test_naming_the_runs_own_id_changes_nothing(on_the_moon):
    named = jaxrl.load(on_the_moon.path, env="Pendulum-v1")
    np.testing.assert_array_equal(named.evaluate(), on_the_moon.evaluate())


@pytest.mark.parametrize(
    ("env", "length"),
    [
        (lambda: "gym:Pendulum-v1", 6),
        (lambda: gymnasium.make("Pendulum-v1"), 6),
        (lambda: jaxrl.make_env("gym:Pendulum-v1", g=12.0), 6),
        (lambda: jaxrl.make_env("gym:Pendulum-v1", action_repeat=3), 4),
        (lambda: jaxrl.make_env("Pendulum-v1", gravity=12), 6),
        (lambda: jaxrl.make_env("Pendulum-v1", action_repeat=4), 3),
        (lambda: jaxrl.make_env("Pendulum-v1", max_episode_steps=20), 10),
    ],
)
def test_another_environment_gets_the_time_limit_and_repeat_that_it_lacks(on_the_moon, env, length):
    assert on_the_moon.score(env=env())["mean_length"] == length


def test_an_object_that_lacks_a_setting_of_the_runs_id_is_named(on_the_moon):
    with pytest.raises(jaxrl.InputError, match=r"env\.gravity=2\.0"):
        resume(on_the_moon.path, env=jaxrl.make_env("Pendulum-v1"), steps=32)
    with pytest.warns(UserWarning, match=r"env\.gravity=2\.0"):
        jaxrl.load(on_the_moon.path, env=jaxrl.make_env("Pendulum-v1"))


@pytest.mark.slow
def test_the_runs_own_environment_is_not_wrapped_twice(tmp_path):
    run = train(AGENT, counter(ends_on=None), out=tmp_path, **SHORT)
    for env in (counter(ends_on=None), run.make_env()):
        assert jaxrl.load(tmp_path, env=env).evaluate().tolist() == [[12] * 3]
        assert run.score(env=env)["mean_length"] == 6


@pytest.mark.slow
def test_a_resume_with_other_params_is_refused(tmp_path):
    train(AGENT, jaxrl.make_env("Pendulum-v1", gravity=2), steps=16, out=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(jaxrl.InputError, match=r"params\.gravity .* was 2\.0, not 10\.0"):
        resume(tmp_path, env=jaxrl.make_env("Pendulum-v1"), steps=32)
    assert contents(tmp_path) == before


class Switch(Tagged):
    def __init__(self, generous=False, table=None):
        super().__init__(pay=5.0 if generous else 1.0)


gymnasium.register("Switch-v0", f"{__name__}:Switch", max_episode_steps=3, disable_env_checker=True)


@pytest.mark.slow
def test_the_commands_read_false_as_false(tmp_path, capsys):
    train(AGENT, "gym:Switch-v0", steps=16, out=tmp_path, **{"env.generous": True})
    for text, total in {"false": 3, "true": 15}.items():
        assert main(["eval", str(tmp_path), "--json", "--set", f"env.generous={text}"]) == 0
        assert json.loads(capsys.readouterr().out)["mean_return"] == total


@pytest.mark.slow
def test_a_function_that_shows_the_settings_of_the_runs_id_resumes_it(tmp_path):
    settings = {"env.generous": True, "env.max_episode_steps": 5}
    train(AGENT, "gym:Switch-v0", steps=16, out=tmp_path, **settings)

    def make(limit):
        return lambda: gymnasium.make("Switch-v0", generous=True, max_episode_steps=limit)

    assert resume(tmp_path, env=make(5), steps=32).summary["steps"] == 32
    with pytest.warns(UserWarning, match="a time limit of 5"):
        jaxrl.load(tmp_path, env=make(4))


@pytest.mark.slow
def test_a_setting_that_was_an_object_costs_no_other(tmp_path):
    settings = {"env.table": {"a": 1}, "env.max_episode_steps": 2}
    train(AGENT, "gym:Switch-v0", steps=16, out=tmp_path, **settings)
    assert jaxrl.load(tmp_path, env=Switch).score()["mean_length"] == 2
    with pytest.raises(jaxrl.InputError, match=r"env\.table was an object"):
        jaxrl.load(tmp_path, env="gym:Switch-v0")


def test_an_ended_run_that_is_read_only_is_reported(on_the_moon, monkeypatch):
    # No permission stops root, so the system's answer is replaced, and the files are watched.
    monkeypatch.setattr(os, "access", lambda path, mode, **_: mode != os.W_OK)
    (on_the_moon.path / ".lock").unlink(missing_ok=True)

    def written():
        return {path: path.stat().st_mtime_ns for path in on_the_moon.path.rglob("*")}

    before = written()
    assert resume(on_the_moon.path).summary == on_the_moon.summary
    with pytest.raises(jaxrl.InputError, match="read-only"):
        resume(on_the_moon.path, steps=32)
    assert written() == before
