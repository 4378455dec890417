import json
import re
import shutil
import signal
import subprocess
import sys
import time
import warnings

import filelock
import gymnasium
import jax
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.cli.main import main
from jaxrl.envs.families import env_ids
from jaxrl.envs.suites import SUITES
from jaxrl.runs.config.resolve import resolve
from jaxrl.studies.benchmarks import start
from jaxrl.studies.benchmarks.cell import Cell, folder_name
from jaxrl.studies.benchmarks.plan import read_request
from tests.probes import counter, small
from tests.runs.store import STORED
from tests.runs.tools import StopHereError, assert_same_run, contents, stop_at, train

TINY = {"hidden": 16, "batch_size": 16, "update_every": 16, "epochs": 2, "preset": False}
BRIEF = {"steps": 64, "eval_episodes": 3, "devices": 1, "progress": False}


@pytest.fixture(autouse=True)
def _keep_programs_and_draw_nothing(monkeypatch):
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    monkeypatch.setattr(jaxrl.Comparison, "save", lambda *_: None)


def test_the_suites_are_their_libraries_tasks():
    from mujoco_playground import dm_control_suite

    others = {"brax:fast", "brax:goal_ant", "brax:goal_reacher"}
    assert set(SUITES["brax"]) == set(env_ids("brax")) - others
    assert set(SUITES["minatar"]) == {x for x in env_ids("gymnax") if "MinAtar" in x}
    control = dm_control_suite.ALL_ENVS
    assert set(SUITES["dm_control"]) == {f"playground:{name}" for name in control}
    request = read_request(" ppo, td3,", ["minatar,Hopper-v5", "gym:Hopper-v5"], None, {})
    assert [*request.algorithms, *request.envs] == [
        "ppo",
        "td3",
        *SUITES["minatar"],
        "gym:Hopper-v5",
    ]


def test_any_name_gets_a_folder_of_its_own():
    names = ["a b", "a-b", "a/b", "..", "../..", "", "x" * 300, "x" * 301, "\udcff"]
    folders = list(map(folder_name, names))
    assert len(set(folders)) == len(names)
    assert all(0 < len(x) < 60 and "/" not in x and x[0] not in ".-" for x in folders)
    assert folder_name("brax:ant") == "brax-ant"


def test_only_the_missing_seeds_are_planned(tmp_path):
    cell = Cell(tmp_path, "task", "name", "ppo", "Pendulum-v1", {})
    for seed, count, files in (
        (2, 2, ["config", "summary"]),
        (5, 1, ["config"]),
        (20, 1, ["config"]),
    ):
        (tmp_path / f"seed-{seed}").mkdir()
        for file in files:
            content = json.dumps({"seed": seed, "num_seeds": count})
            (tmp_path / f"seed-{seed}" / f"{file}.json").write_text(content)
    assert list(map(list, cell.unfinished(range(10), 3))) == [[5], [0, 1], [4], [6, 7, 8], [9]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("ppo,td4 --env Pendulum-v1", "did you mean td3"),
        ("ppo --env Pendulum-v1,dm-control", "the suites are brax, dm_control"),
        ("ppo --env py:no_such_module:Env", "no_such_module"),
        ("ppo,td3 --env Pendulum-v1 --set tau=0.1", "PPO.*'tau'"),
        ("ppo --env Pendulum-v1,CartPole-v1 --set env.max_torque=1", "max_torque"),
        ("ppo --env Pendulum-v1 --set preset=nothing", "ppo preset"),
        ("ppo --env Pendulum-v1 --seconds 0", "seconds must be above 0"),
        ("ppo --env Pendulum-v1 --num-seeds many", "num_seeds"),
        ("ppo --env Pendulum-v1 --num-seeds 1e9", "at most 100,000; lower num_seeds"),
        ("ppo,none.toml --env Pendulum-v1", "cannot read the config"),
        ("ppo,PPO --env Pendulum-v1", "two algorithms are called"),
        ("ppo", "name an environment"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(arguments, cause, tmp_path, capsys):
    assert main(["benchmark", *arguments.split(), "--out", str(tmp_path / "out")]) == 2
    assert re.search(cause, capsys.readouterr().err)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_it_survives_a_failure_goes_on_and_skips_what_is_done(tmp_path, monkeypatch):
    out, mine = tmp_path / "out", small("ppo", optimizer=optax.sgd)
    algorithms = {"dqn": "dqn", "my $PPO$": mine}
    envs = {"mine": jaxrl.make_env("Pendulum-v1", max_episode_steps=9)}

    def run(**changes):
        with pytest.warns(UserWarning, match="dqn on mine, seed.* failed: DQN needs Discrete"):
            return jaxrl.benchmark(algorithms, envs, out=out, **BRIEF | changes)

    with monkeypatch.context() as patch:
        patch.setattr(start, "train", lambda *x, **y: jaxrl.train(*x, callback=stop_at(32), **y))
        with pytest.warns(UserWarning, match="failed: StopHereError"):
            assert run().rows == []
    folder = out / "mine" / folder_name("my $PPO$") / "seed-0"
    assert StopHereError.__name__ in (folder / "failure.txt").read_text()

    found = run()
    assert_same_run(folder, train(mine, envs["mine"], out=tmp_path / "whole", **BRIEF).path)
    assert [each["reason"][:11] for each in found.missing] == ["failed: DQN"]

    before = contents(folder)
    found = run(num_seeds=2, steps="64")
    assert contents(folder) == before
    assert [(x["task"], x["algorithm"], x["seeds"]) for x in found.rows] == [
        ("mine", "my $PPO$", 2)
    ]

    with pytest.raises(jaxrl.InputError, match=r"begun with steps=64, .* with steps=128"):
        jaxrl.benchmark(algorithms, envs, out=out, **BRIEF | {"steps": 128})
    heavier = {"mine": jaxrl.make_env("Pendulum-v1", max_episode_steps=9, mass=2)}
    with pytest.raises(jaxrl.InputError, match=r"begun with env\.mass=1"):
        jaxrl.benchmark(algorithms, heavier, out=out, **BRIEF)
    algorithms["my $PPO$"] = mine.replace(gamma=0.5)
    with pytest.raises(jaxrl.InputError, match=r"begun with gamma=0\.99"):
        jaxrl.benchmark(algorithms, envs, out=out, **BRIEF)


def test_a_run_is_tried_once_by_all_processes_and_last_after_a_crash(tmp_path, monkeypatch):
    tried = []

    def run(fault):
        def fail(*_, seed, **__):
            tried.append(seed)
            fault(seed)

        monkeypatch.setattr(start, "train", fail)
        with warnings.catch_warnings(action="ignore"):
            jaxrl.benchmark("ppo", "Pendulum-v1", out=tmp_path, num_seeds=3, seeds_per_run=1)

    with pytest.raises(SystemExit):
        run(sys.exit)
    with filelock.FileLock(tmp_path / "Pendulum-v1/ppo/seed-0/.claim"):
        # Another process starts while this one is at its first run.
        run(lambda _: run(lambda _: 1 / 0))
    assert tried == [0, 1, 2]
    for seed in (1, 2):
        (tmp_path / f"Pendulum-v1/ppo/seed-{seed}/.attempt").unlink()
    run(lambda _: 1 / 0)
    assert tried[3:] == [1, 2, 0]


def test_seeds_are_not_lost_to_a_process_that_asks_for_fewer(tmp_path, monkeypatch):
    trained = []

    def pretend(algorithm, _, *, out, seed, num_seeds, **__):
        trained.append((algorithm, seed, num_seeds))
        pretend_to_train(out=out, seed=seed, num_seeds=num_seeds)
        if len(trained) == 1:
            jaxrl.benchmark("ddpg", "Pendulum-v1", out=tmp_path, num_seeds=1)

    monkeypatch.setattr(start, "train", pretend)
    jaxrl.benchmark("td3,ddpg", "Pendulum-v1", out=tmp_path, num_seeds=3)
    assert trained == [("td3", 0, 3), ("ddpg", 0, 1), ("ddpg", 1, 2)]


def test_programs_are_freed_though_another_process_has_a_cells_last_run(tmp_path, monkeypatch):
    events = []
    monkeypatch.setattr(start, "train", lambda algorithm, *_, **__: events.append(algorithm))
    monkeypatch.setattr(jax, "clear_caches", lambda: events.append("freed"))
    taken = tmp_path / "Pendulum-v1/td3/seed-1"
    taken.mkdir(parents=True)
    with filelock.FileLock(taken / ".claim"):
        jaxrl.benchmark("td3,ddpg", "Pendulum-v1", out=tmp_path, num_seeds=2, seeds_per_run=1)
    assert events == ["td3", "freed", "ddpg", "ddpg"]


def pretend_to_train(*_, out, seed, num_seeds, **__):
    (out / "config.json").write_text(json.dumps({"seed": seed, "num_seeds": num_seeds}))
    (out / "summary.json").touch()


def pendulum(**settings):
    return {"envs": {"task": jaxrl.make_env("Pendulum-v1", **settings)}}


def decaying(steps):
    return {"learning_rate": optax.linear_schedule(1e-3, 0, steps)}


@pytest.mark.parametrize(
    ("ask", "first", "second", "cause"),
    [
        (dict, {}, {"learning_rate_decay": None}, "no learning_rate_decay, .*decay=none"),
        (dict, {"learning_rate_decay": "none"}, {}, "learning_rate_decay=none, .* no learning"),
        (dict, {}, {"algorithms": jaxrl.PPO()}, "agent_object=false"),
        (decaying, {"steps": 10}, {"steps": 20}, "an object as learning_rate"),
        (pendulum, {"history": 2}, {"history": 3}, "an object as env"),
        (
            dict,
            {"env.randomize": {"mass": (1, 2)}},
            {"env.randomize": {"mass": (1, 3)}},
            "an object as env.randomize",
        ),
    ],
)
def test_a_cell_goes_on_with_the_same_plan_only(ask, first, second, cause, tmp_path, monkeypatch):
    def run(arguments, num_seeds):
        usual = {"algorithms": "ppo", "envs": "Pendulum-v1", "progress": False}
        jaxrl.benchmark(**usual | ask(**arguments), num_seeds=num_seeds, out=tmp_path)

    monkeypatch.setattr(start, "train", pretend_to_train)
    run(first, 1)
    run(first, 2)
    with pytest.raises(jaxrl.InputError, match=cause):
        run(second, 3)
    assert sorted(path.name for path in tmp_path.glob("*/*/seed-*")) == ["seed-0", "seed-1"]


def test_an_object_stays_the_same_through_its_training(tmp_path, monkeypatch):
    def use(algorithm, env, **settings):
        env.reset()
        env.step(0)
        pretend_to_train(**settings)

    monkeypatch.setattr(start, "train", use)
    env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1"))
    for num_seeds in (1, 2):
        jaxrl.benchmark("ppo,dqn", env, num_seeds=num_seeds, out=tmp_path)
    assert len(list(tmp_path.glob("*/*/seed-*"))) == 4
    env.unwrapped.gravity = 1
    with pytest.raises(jaxrl.InputError, match="an object as env"):
        jaxrl.benchmark("ppo,dqn", env, num_seeds=3, out=tmp_path)


def test_a_folder_without_fingerprints_goes_on_and_gets_them(tmp_path, monkeypatch):
    monkeypatch.setattr(start, "train", pretend_to_train)
    jaxrl.benchmark("ppo", **pendulum(history=2), out=tmp_path)
    file = tmp_path / "task/ppo/cell.json"
    record = json.loads(file.read_text())
    del record["fingerprints"]
    file.write_text(json.dumps(record))
    jaxrl.benchmark("ppo", **pendulum(history=2), num_seeds=2, out=tmp_path)
    with pytest.raises(jaxrl.InputError, match="an object as env"):
        jaxrl.benchmark("ppo", **pendulum(history=3), num_seeds=3, out=tmp_path)


def test_a_claimed_run_keeps_out_other_plans_and_holds_its_seeds(tmp_path, monkeypatch):
    trained = []

    def run(**settings):
        jaxrl.benchmark("ppo", "Pendulum-v1", out=tmp_path, **settings)

    def with_rivals(*_, seed, num_seeds, **settings):
        trained.append((seed, num_seeds))
        if len(trained) == 1:
            # Other processes start before this one has stored its config.
            with pytest.raises(jaxrl.InputError, match=r"begun with gamma=0\.9"):
                run(gamma=0.5, num_seeds=3, seeds_per_run=1)
            run(gamma=0.9, num_seeds=3, seeds_per_run=1)
        pretend_to_train(seed=seed, num_seeds=num_seeds, **settings)

    monkeypatch.setattr(start, "train", with_rivals)
    run(gamma=0.9, num_seeds=2)
    assert trained == [(0, 2), (2, 1)]


def test_a_plan_is_checked_again_as_each_run_is_claimed(tmp_path, monkeypatch):
    def with_a_rival(algorithm, env, **settings):
        if algorithm == "td3":
            jaxrl.benchmark("ddpg", env, out=tmp_path, gamma=0.5, seed=1)
        pretend_to_train(**settings)

    monkeypatch.setattr(start, "train", with_a_rival)
    with pytest.raises(jaxrl.InputError, match=r"ddpg was begun with gamma=0\.5"):
        jaxrl.benchmark("td3,ddpg", "Pendulum-v1", out=tmp_path, gamma=0.9)


def test_further_seeds_keep_the_physics_and_the_preset_of_a_cells_first_run(tmp_path):
    first = STORED / "a702c97" / "ppo-hopper" / "config.json"
    (tmp_path / "seed-0").mkdir()
    shutil.copy(first, tmp_path / "seed-0")
    settings = Cell(tmp_path, "task", "name", "ppo", "brax:hopper", {}).settings_of_new_runs()
    config, _ = resolve("ppo", "brax:hopper", settings, lambda *_, **__: counter())
    assert config.env_settings["backend"] == "generalized"
    assert (config.agent.hidden, config.run.steps) == ((4,), 64)


def test_an_algorithm_has_no_seeds_of_its_own(tmp_path):
    with pytest.raises(jaxrl.InputError, match="the same seeds"):
        jaxrl.benchmark({"late": {"algorithm": "td3", "seed": 7}}, "Pendulum-v1", out=tmp_path)


def test_steps_are_extrapolated_at_the_pace_after_the_warm_up():
    steps, seconds = np.array([10_000, 10_400, 10_900]), np.array([1.0, 5, 10])
    assert start.extrapolate(steps, seconds, 100) == 19_900


@pytest.mark.slow
def test_a_budget_in_seconds_sets_the_steps_and_schedules_of_all_seeds(tmp_path):
    settings = TINY | {"seconds": 1, "num_seeds": 2, "eval_episodes": 3, "progress": False}
    found = jaxrl.benchmark("ppo", "Pendulum-v1", out=tmp_path, **settings)
    first, second = (jaxrl.load(path).config for path in sorted(tmp_path.glob("*/ppo/seed-*")))
    fitted = json.loads((tmp_path / "Pendulum-v1/ppo/cell.json").read_text())["steps"]
    assert (first["steps"], first["schedule_steps"], first["max_seconds"]) == (fitted, fitted, 1)
    assert second == first | {"seed": 1}
    assert [row["seeds"] for row in found.rows] == [2]


@pytest.mark.slow
def test_a_budget_in_seconds_keeps_the_general_presets_sizes_that_the_pilot_had(tmp_path):
    settings = {"seconds": 1, "num_seeds": 1, "eval_episodes": 3, "progress": False}
    jaxrl.benchmark("ppo", "MountainCarContinuous-v0", out=tmp_path, **settings)
    config = jaxrl.load(next(tmp_path.glob("*/ppo/seed-*"))).config
    # By the preset's rule, so few steps would have fewer environments.
    assert config["steps"] < 2_400_000
    assert (config["num_envs"], config["batch_size"]) == (256, 512)


@pytest.mark.slow
def test_two_processes_share_a_folder_and_one_is_killed(tmp_path):
    (tmp_path / "tiny.json").write_text(json.dumps(TINY | {"algorithm": "ppo", "eval_episodes": 3}))
    arguments = ["benchmark", str(tmp_path / "tiny.json"), "--env", "Pendulum-v1", "--steps", "64"]
    arguments += ["--num-seeds", "3", "--seeds-per-run", "1", "--out", str(tmp_path)]
    command, cell = [sys.executable, "-m", "jaxrl", *arguments], tmp_path / "Pendulum-v1" / "tiny"

    def start_until_training(seed):
        child = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        while not (cell / f"seed-{seed}/config.json").exists():
            assert child.poll() is None
            time.sleep(0.01)
        return child

    # The survivor plans first: one that starts after the victim would rightly resume its run.
    survivor = start_until_training(0)
    survivor.send_signal(signal.SIGSTOP)
    try:
        victim = start_until_training(1)
        victim.kill()
    finally:
        survivor.send_signal(signal.SIGCONT)
    claims = "".join(child.communicate()[1] for child in (victim, survivor))
    assert [claims.count(f"Pendulum-v1, seed {seed}") for seed in range(3)] == [1, 1, 1]
    assert survivor.returncode == 0
    assert "unfinished" in (tmp_path / "results/results.md").read_text()

    assert main(arguments) == 0
    found = jaxrl.compare(tmp_path)
    assert (found.algorithms, found.rows[0]["seeds"], found.missing) == (["tiny"], 3, [])
