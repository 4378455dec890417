"""Trials, groups and waves, without any training."""

import json

import numpy as np
import optax
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import jaxrl
from jaxrl.cli.main import main
from jaxrl.runs.config.choices import read_choices
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.studies.sweeps.record import Record
from jaxrl.studies.sweeps.result import Sweep
from jaxrl.studies.sweeps.search import trial_settings
from jaxrl.studies.sweeps.start import plan_sweep, read_search
from jaxrl.studies.sweeps.trials import (
    Part,
    building_once,
    group_trials,
    plan_waves,
    swept_settings,
)
from jaxrl.studies.sweeps.waves import SweepPlan


def plan(settings, config=None):
    return plan_sweep(read_search("td3", "Pendulum-v1", config, settings))


def draws(given, kind=float, seed=0):
    return [each["x"] for each in trial_settings({}, {"x": given}, 2000, seed, {"x": kind})]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-4,1e-3", ["1e-4", "1e-3"]),
        (" relu , tanh, ", ["relu", "tanh"]),
        ("[64,64],(256, 256),[],32", ["[64,64]", "(256, 256)", "[]", "32"]),
        ("[1e-4, 1e-3]", ["1e-4", "1e-3"]),
        ("[[64,64],[32]]", ["[64,64]", "[32]"]),
        ("[[1,0],[0,1]], [[2,0], [0,1]]", ["[[1,0],[0,1]]", "[[2,0], [0,1]]"]),
    ],
)
def test_values_are_read_as_people_type_them(text, values):
    assert read_choices("x", text) == values


def test_brackets_hold_the_one_value_of_a_tuple():
    assert read_choices("hidden", "[64,64]", tuple[int, ...] | None) == ["[64,64]"]
    assert read_choices("hidden", "[[64],[32]]", tuple[int, ...]) == ["[64]", "[32]"]


@given(st.text("1e-.,[]() x", max_size=14))
def test_any_text_is_refused_or_read_without_losing_a_sign(text):
    try:
        values = read_choices("x", text)
    except jaxrl.InputError:
        return
    assert all(values)
    assert [x for x in "".join(values) if x in "1e-.x"] == [x for x in text if x in "1e-.x"]


def test_draws_follow_their_distributions_and_the_seed():
    logs, plain = np.log10(draws("1e-5:1e-1:log")), np.array(draws("0.9999:0.99999"))
    assert scipy.stats.kstest(logs, scipy.stats.uniform(-5, 4).cdf).pvalue > 0.01
    assert scipy.stats.kstest(plain, scipy.stats.uniform(0.9999, 9e-5).cdf).pvalue > 0.01
    np.testing.assert_allclose(np.bincount(draws("1:4", int | None))[1:], 500, rtol=0.15)
    assert set(draws("a,b")) == set(draws(["a", "b"])) == {"a", "b"}
    assert np.mean(draws(scipy.stats.norm(3, 0.1))) == pytest.approx(3, abs=0.01)
    assert draws("0:1") == draws("0:1") != draws("0:1", seed=1)


def test_each_point_of_the_grid_gets_the_same_draws_and_none_comes_twice():
    search = {"grid.tau": "0.1,1e-1,0.2", "random.batch_size": "32:512:log", "samples": 3}
    found = [(x.config.agent.tau, x.config.agent.batch_size) for x in plan(search)[0]]
    assert [tau for tau, _ in found] == [0.1] * 3 + [0.2] * 3
    assert [size for _, size in found[:3]] == [size for _, size in found[3:]]


def test_only_what_changes_the_program_parts_the_groups():
    search = {
        "grid.hidden": "[8],[8,8]",
        "grid.max_grad_norm": "none,1,2",
        "grid.env.gravity": "5,9",
    }
    groups = group_trials(plan(search)[0])
    assert [[trial.number for trial in group] for group in groups] == [
        [0, 1], [2, 3, 4, 5], [6, 7], [8, 9, 10, 11],
    ]  # fmt: skip
    assert [swept_settings(group) for group in groups[:2]] == [
        {"env.gravity"},
        {"env.gravity", "max_grad_norm"},
    ]
    for name in ("steps", "num_envs", "env.max_episode_steps"):
        assert len(group_trials(plan({f"grid.{name}": "100,200"})[0])) == 2


@given(st.integers(1, 20), st.integers(1, 12), st.integers(1, 40))
def test_waves_hold_every_member_once_in_order_and_within_their_limit(trials, seeds, limit):
    waves = plan_waves([Part(trial, 3, seeds) for trial in range(trials)], limit)
    members = [
        [(x.trial, x.seed + index) for x in wave for index in range(x.num_seeds)] for wave in waves
    ]
    every = [(trial, 3 + seed) for trial in range(trials) for seed in range(seeds)]
    assert [member for wave in members for member in wave] == every
    assert max(map(len, members)) <= limit
    assert len(set(map(len, members))) <= 2
    assert seeds > limit or len(waves) == -(-trials // (limit // seeds))


def test_a_file_holds_a_search_and_flags_go_over_it(tmp_path):
    path = tmp_path / "sweep.toml"
    path.write_text(
        "samples = 2\ngamma = 0.5\n[grid]\nhidden = [[8], [8, 8]]\ntau = [0.1, 0.2]\n"
        '"env.mass" = [1, 2]\n[random]\nlearning_rate = "1e-4:1e-2:log"\n'
    )
    assert len(plan({}, path)[0]) == 16
    trials, record = plan({"tau": 0.3, "grid.learning_rate": "0.1", "random.gamma": "0.9:1"}, path)
    assert record.swept == ["hidden", "env.mass", "learning_rate", "gamma"]
    assert {(x.config.agent.tau, x.config.agent.learning_rate) for x in trials} == {(0.3, 0.1)}
    assert min(x.config.agent.gamma for x in trials) >= 0.9


def test_the_ranking_is_by_interquartile_mean_with_diverged_trials_last():
    record = plan({"grid.tau": "0.1,0.2,0.3,0.4,0.5", "num_seeds": 4})[1]
    results = [[0, 1, 3, 1000], [-1000, 4, 6, 7], [9] * 4, [None, 9, 9, 9], [99, 99]]
    for trial, returns in enumerate(results):
        scores = {"seeds": list(range(len(returns))), "eval_return": returns}
        stopped = {"diverged_seeds": [1] if trial == 2 else []}
        record.ended.append({"trial": trial, "name": str(trial)} | scores | stopped)
    sweep = Sweep(record, None, {})
    found = [(entry["trial"], entry["score"]) for entry in sweep.ranking]
    np.testing.assert_equal(found, [(1, 5), (0, 2), (2, 9), (3, np.nan)])
    assert sweep.ranking[2]["interval"] == [9, 9]
    assert (sweep.finished, sweep.best_config["tau"]) == (False, 0.2)
    assert "4 of 5 trial(s)" in repr(sweep)
    assert "1 diverged" in sweep._repr_html_()
    with pytest.raises(jaxrl.InputError, match="has not ended"):
        sweep.run(4)
    assert Record(**json.loads(json.dumps(vars(record)))) == record


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "name a setting to sweep"),
        ("--grid gamma", "--grid takes KEY=VALUE"),
        ("--grid gama=0.9", "did you mean gamma"),
        ("--grid gamma=0.9,2", "gamma must be between 0 and 1, not 2"),
        ("--grid gamma=0.9,,1", "cannot read the values of gamma"),
        ("--grid gamma=0.9 --grid gamma=1", "names gamma twice"),
        ("--grid gamma=0.9 --set gamma=1", "both swept and set"),
        ("--grid gamma=0.9 --random gamma=0:1", "both in the grid and in the random search"),
        ("--grid gamma=0.9 --samples 3", "add --random"),
        ("--grid seed=1,2", "use num_seeds"),
        ("--grid gamma=0.9 --wave-size 0", "wave_size must be between 1"),
        ("--random gamma=1:0", "LOW < HIGH"),
        ("--random gamma=0:1:log", "0 < LOW"),
        ("--random gamma=0:1:exp", "LOW:HIGH or LOW:HIGH:log"),
        ("--random gamma=0:1 --samples 5001 --grid tau=0.1,0.2", "10,002 trials"),
        ("--grid replay_size=100,1e12", "will not fit in memory"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(flags, message, tmp_path, capsys):
    out = tmp_path / "sweep"
    assert main(["sweep", "td3", "--env", "Pendulum-v1", *flags.split(), "--out", str(out)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not out.exists()


def test_a_sweep_writes_over_no_file(tmp_path):
    (tmp_path / "best.json").write_text("{}")
    with pytest.raises(jaxrl.InputError, match=r"already has a best\.json"):
        plan({"grid.tau": "0.1"})[1].create(RunFolder(tmp_path))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_a_sweep_goes_on_with_the_same_objects_only(tmp_path, monkeypatch):
    def objects(history=2, steps=10):
        agent = jaxrl.TD3(learning_rate=optax.linear_schedule(1e-3, 0, steps))
        return {"agent": agent, "env": jaxrl.make_env("Pendulum-v1", history=history)}

    monkeypatch.setattr(SweepPlan, "_prepare", lambda *_: None)
    monkeypatch.setattr(SweepPlan, "_plan", lambda *_: [])
    jaxrl.sweep(*objects().values(), grid={"gamma": [0.5, 0.9]}, out=tmp_path)
    assert not jaxrl.resume_sweep(tmp_path, **objects()).finished
    for change, name in ({"history": 3}, "env"), ({"steps": 20}, "learning_rate"):
        with pytest.raises(jaxrl.InputError, match=f"an object as {name} whose"):
            jaxrl.resume_sweep(tmp_path, **objects(**change))


def test_a_setting_of_none_is_not_shared_with_trials_that_lack_it():
    configs = [{"env.a": None}, {}]
    record = Record.of([], configs, devices=None, wave_size=None)
    assert [record.config(trial) for trial in (0, 1)] == configs


def test_arrays_that_print_alike_give_other_environments():
    build = building_once(lambda settings: settings["heights"].sum())
    assert [build({"heights": np.pad([x], 1000)}) for x in (1, 2)] == [1, 2]
