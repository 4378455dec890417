"""Domain randomisation in runs, on an environment whose return is its parameter."""

import json
import shutil

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.agents.registry import make_agent
from jaxrl.cli.main import main
from tests.probes import UNIT, gather, small
from tests.runs.tools import assert_same_run, resume, train

SCALES = "py:tests.runs.tasks.test_randomization:Scales"
AGENT = small("ppo", update_every=4, batch_size=16)
RUN = {"env.randomize.mass": "2,3", "num_envs": 4, "steps": 64, "eval_every": 32, "log_every": 16}


class Scales(jaxrl.Environment):
    """Observes its mass at the reset, and pays it on the last of three steps."""

    spec = jaxrl.EnvSpec(jaxrl.Box(0, 99, (1,)), UNIT, 3)

    def __init__(self, bonus=0.0):
        self.params = {"mass": 1.0, "wind": np.zeros(2, np.float32), "gears": 1}
        self.bonus = bonus

    def reset(self, key, params):
        return 0, params["mass"]

    def step(self, time, action, key, params):
        reward = (time == 2) * (params["mass"] + self.bonus)
        return time + 1, jaxrl.TimeStep(params["mass"], reward)


class Doubled(jaxrl.Environment):
    """A user's wrapper, which holds its randomised environment in jitted functions alone."""

    def __init__(self):
        env = jaxrl.make_env(Scales(), randomize={"mass": (2, 3)})
        self.spec, self.params = env.spec, env.params
        self._reset, self._step = jax.jit(env.reset), jax.jit(env.step)

    def reset(self, key, params):
        state, obs = self._reset(key, params)
        return {"wrapped": state}, obs

    def step(self, state, action, key, params):
        state, outcome = self._step(state["wrapped"], action, key, params)
        return {"wrapped": state}, outcome._replace(reward=2 * outcome.reward)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return train(AGENT, SCALES, out=out, num_seeds=2, checkpoint_every=32, **RUN)


@pytest.mark.parametrize("num_envs", [1, 200])
def test_every_episode_draws_anew_and_keeps_its_draw(num_envs):
    env = jaxrl.make_env(Scales(), randomize={"mass": (2, 3)})
    _, played, _ = gather(AGENT, env, num_envs, 3 * 64)
    masses = np.asarray(played.obs).reshape(64, 3, num_envs)
    np.testing.assert_array_equal(played.reward[2::3], masses[:, 0])
    assert len(np.unique(masses[:, 0, 0])) == 64
    assert len(np.unique(masses[:, 0])) > 0.99 * 64 * num_envs
    assert 2 <= masses.min() < 2.1 < 2.9 < masses.max() <= 3


def test_elements_are_drawn_one_by_one_and_integers_whole():
    env = jaxrl.make_env(Scales(), randomize={"wind": "-1,1", "gears": [2, 4]})
    values = jax.jit(jaxrl.VectorEnv(env, 64).reset)(jax.random.key(0)).state.values
    assert len(np.unique(values["wind"])) == 128
    assert np.unique(values["gears"]).tolist() == [2, 3, 4]


def test_evaluation_is_nominal_unless_asked_and_says_which(run):
    assert (run.summary["eval_return"], run.summary["eval_model"]) == ([1, 1], "nominal")
    assert (run.metrics["episode_return"][:, 1:] >= 2).all()
    assert len(set(run.metrics["episode_return"][:, -1])) == 2
    opened = jaxrl.load(run.path)
    score, drawn = opened.score(), opened.score(randomized=True)
    assert (score["mean_return"], score["eval_model"]) == (1, "nominal")
    assert 2 <= drawn["min_return"] < drawn["max_return"] <= 3
    assert drawn["eval_model"] == "randomized"


def test_a_run_may_be_evaluated_as_it_trains():
    run = train(AGENT, SCALES, eval_randomized=True, **RUN)
    assert run.summary["eval_return_min"][0] >= 2
    assert run.summary["eval_model"] == "randomized"
    assert [row["score"] for row in run.evaluate_grid({"env.mass": [1, 9]}).rows] == [1, 9]


def test_make_train_evaluates_on_the_nominal_model_inside_any_wrappers():
    env = jaxrl.make_env(Doubled(), randomize={"gears": (2, 3)}, history=2)
    whole = jaxrl.make_train(AGENT, env, steps=16, num_envs=4, eval_every=16)
    _, metrics = jax.jit(whole)(jax.random.key(0))
    assert metrics["eval_return"][-1] == 2 < 4 <= metrics["episode_return"][-1]


def test_a_run_in_a_users_wrapper_is_evaluated_as_one_without(tmp_path, capsys):
    settings = {"num_envs": 4, "steps": 16, "eval_every": 0, "out": tmp_path}
    run = train(AGENT, SCALES.replace("Scales", "Doubled"), **settings)
    assert (run.summary["eval_return"], run.summary["eval_model"]) == ([2], "nominal")
    assert run.metrics["episode_return"][0, -1] >= 4
    assert run.evaluate(randomized=True).min() >= 4
    assert main(["eval", str(tmp_path), "--json", "--randomized", "--set", "env.mass=5"]) == 0
    score = json.loads(capsys.readouterr().out)
    assert (score["mean_return"], score["eval_model"]) == (10, "nominal")


@pytest.mark.parametrize(
    ("settings", "mass"),
    [({"randomize": False}, 1), ({"mass": 7}, 7), ({"randomize.mass": (9, 9)}, 9)],
)
def test_a_later_setting_replaces_a_range_inside_a_users_wrapper(settings, mass):
    env = jaxrl.make_env(Doubled(), **settings)
    assert env.reset(jax.random.key(0), env.params)[1] == mass


def test_a_resume_is_exact(run, tmp_path):
    cut = shutil.copytree(run.path, tmp_path / "cut")
    shutil.rmtree(cut / "checkpoints" / "64")
    (cut / "summary.json").unlink()
    rows = []
    resume(cut, callback=rows.append)
    assert rows[0]["steps"] == 48
    assert_same_run(cut, run.path)


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [1, 2])
def test_the_devices_change_no_draw(run, seeds):
    spread = train(AGENT, SCALES, num_seeds=seeds, devices=2, **RUN)
    wanted = run.metrics["episode_return"][:seeds]
    np.testing.assert_allclose(spread.metrics["episode_return"], wanted, rtol=1e-6)


def test_a_resume_refuses_an_object_with_other_ranges(tmp_path):
    settings = {"num_envs": 4, "steps": 16, "eval_every": 0, "out": tmp_path}
    run = train(AGENT, jaxrl.make_env(Scales(), randomize={"mass": (2, 3)}), **settings)
    assert run.evaluate_grid({"env.mass": [9]}, randomized=True).rows[0]["score"] == 9
    with pytest.raises(jaxrl.InputError, match=r"drew within {'mass': \[2.0, 3.0\]}, not"):
        resume(tmp_path, env=jaxrl.make_env(Scales(), randomize={"mass": (2, 4)}), steps=32)


def test_nested_parameters_and_changes_of_a_mass_take_ranges():
    env = Scales()
    env.params = env.params | {"load": {"mass_offset": 0.1}}
    drawn = jaxrl.make_env(env, randomize={"load": {"mass_offset": (-0.1, 0.1)}})
    assert drawn.ranges == {"load.mass_offset": (-0.1, 0.1)}


def test_an_object_gets_its_runs_ranges_again(tmp_path):
    train(AGENT, Scales(), out=tmp_path, **RUN | {"env.mass": 7})
    longer = resume(tmp_path, env=Scales(), steps=96)
    assert 2 <= longer.metrics["episode_return"][0, -1] <= 3
    assert longer.summary["eval_return"] == [7]
    assert longer.evaluate_grid({"env.mass": [4, 5]}).rows[1]["eval_return"] == [5]


@pytest.mark.parametrize(
    ("flags", "low", "high", "model"),
    [
        ("--set env.mass=5", 5, 5, "nominal"),
        ("--set env.mass=5 --randomized", 5, 5, "nominal"),
        ("--randomized", 2, 3, "randomized"),
        ("--set env.randomize.mass=8,9", 8, 9, "randomized"),
    ],
)
def test_the_command_says_which_model(run, capsys, flags, low, high, model):
    assert main(["eval", str(run.path), "--json", *flags.split()]) == 0
    score = json.loads(capsys.readouterr().out)
    assert low <= score["min_return"] <= score["max_return"] <= high
    assert score["eval_model"] == model


def test_a_grid_gives_a_table_and_a_picture(run, capsys, tmp_path):
    flags = ["--grid", "env.mass=0.5,4", "--grid", "env.bonus=0,10", "--out", f"{tmp_path}/a.png"]
    assert main(["eval", str(run.path), *flags]) == 0
    title, _, *rows, _ = capsys.readouterr().out.splitlines()
    assert title.endswith("nominal model")
    assert [row.split()[2] for row in rows] == ["0.5", "10.5", "4.0", "14.0"]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")

    scores = run.evaluate_grid({"env.mass": np.array([3.0, 0.5, 2.0])})
    assert [row["eval_return"] for row in scores.rows] == [[3, 3], [0.5, 0.5], [2, 2]]
    assert scores.plot().axes[0].lines[0].get_xydata().tolist() == [[0.5, 0.5], [2, 2], [3, 3]]


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("Pendulum-v1", {"env.randomize.mas": "1,2"}, "'mas'; did you mean mass"),
        ("Pendulum-v1", {"env.randomize.mass": "2,1"}, "randomize.mass has its ends reversed"),
        ("Pendulum-v1", {"env.randomize": {"mass": (-1, 1)}}, "mass must be above 0"),
        ("Pendulum-v1", {"env.randomize.length": "-1,1"}, "length must be above 0"),
        ("Pendulum-v1", {"env.randomize.mass": 2}, "randomize.mass takes a range"),
        ("Pendulum-v1", {"env.randomization_fn": print}, "needs a Brax or Playground"),
        ("Pendulum-v1", {"eval_randomized": True}, "needs env.randomize"),
        (
            "py:tests.robots:Puck",
            {"env.randomize.body_mass": "0,1"},
            "randomize.body_mass must be above 0",
        ),
        (SCALES, {"env.randomize.gears": "1,2.5"}, "randomize.gears must be a whole number"),
        ("gym:Pendulum-v1", {"env.randomize.g": "1,2"}, "randomize.g needs a pure-JAX"),
    ],
)
def test_a_bad_range_is_refused_by_name(env, settings, message):
    with pytest.raises(jaxrl.InputError, match=message):
        train(AGENT, env, **settings)


def test_her_refuses_a_drawn_parameter_only_if_its_rewards_depend_on_it():
    agent = make_agent("ddpg+her")
    env = jaxrl.make_env("PointReach-v0")

    class WithWind(type(env.params)):
        wind: float = jaxrl.traced(0.0, "Does nothing.")

    env.params = WithWind()
    agent.make_memory(jaxrl.make_env(env, randomize={"wind": (0, 1)}))
    with pytest.raises(jaxrl.InputError, match="tolerance, on which they depend"):
        agent.make_memory(jaxrl.make_env(env, randomize={"tolerance": (0.1, 0.2)}))
