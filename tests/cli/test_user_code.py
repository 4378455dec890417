"""`py:module:Name` in every command."""

import contextlib
import json
import shlex
import sys

import jax
import pytest

import jaxrl
from jaxrl.cli.main import main
from jaxrl.runs.config.presets import all_presets
from jaxrl.runs.train import configure
from tests import robots

MODULE = '''
import flax.linen as nn
import gymnasium
import numpy as np
import jaxrl

class Meter(jaxrl.Environment):
    """Pays its rate times the sum of its weights, for two steps."""

    spec = jaxrl.EnvSpec(jaxrl.Box(0, 1, (1,)), jaxrl.Box(-1, 1, (1,)), 2)
    params = {"rate": 1.0}

    def __init__(self, weights=(1.0,), is_open=True):
        self.weight = sum(weights) * is_open

    def reset(self, key, params):
        return 0, 0.0

    def step(self, state, action, key, params):
        return state, jaxrl.TimeStep(0.0, params["rate"] * self.weight)

    def render(self, state, params):
        return np.zeros((5, 5, 3), np.uint8)

class Doubling(Meter):
    def __init__(self, rate=1.0):
        self.params, self.weight = {"rate": rate}, rate

def doubling(**kwargs):
    return Doubling(**kwargs)

def pendulum(g):
    return gymnasium.make("Pendulum-v1", g=g)

class Mine(jaxrl.PPO):
    batch_size: int = 4
    update_every: int = 4
    hidden: tuple[int, ...] = (4,)
    mood: float = jaxrl.traced(0.5, "Does nothing.")

def with_an_actor():
    return Mine(actor=nn.Dense(1))
'''
TRAIN = "py:my_robot:with_an_actor --env py:my_robot:Meter --steps 8 --set eval_episodes=1"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "my_robot.py").write_text(MODULE)
    (tmp_path / "code" / "broken.py").write_text("import not_installed")
    monkeypatch.setattr(sys, "path", list(sys.path))
    with contextlib.chdir(tmp_path / "code"):
        yield tmp_path
    sys.modules.pop("my_robot", None)


def command(line):
    return main(shlex.split(line))


def as_in_a_new_process(project):
    sys.modules.pop("my_robot", None)
    sys.path[:] = [path for path in sys.path if str(project) not in path]


@pytest.mark.slow
def test_every_command_works_from_the_folder_alone(project, capsys):
    settings = "--set env.weights=1,2 --set env.rate=5 --set env.history=2 --set mood=1"
    assert command(f"train {TRAIN} {settings} --out ../run") == 0
    with contextlib.chdir(project):
        as_in_a_new_process(project)
        run = jaxrl.load("run")
        assert (run.summary["eval_return"], run.config["mood"]) == ([30], 1)
        assert "py:my_robot:with_an_actor on py:my_robot:Meter" in repr(run) + run._repr_html_()
        assert command("plot run") == 0
        assert "my_robot" not in sys.modules
        assert run.best().evaluate().tolist() == [[30]]

        for line in (
            "resume run --steps 16 --set schedule_steps=16",
            "render run --out a.mp4",
            "export run",
            "train --config run --out again",
            "eval again --json --set env.is_open=no",
        ):
            as_in_a_new_process(project)
            capsys.readouterr()
            assert command(line) == 0, line
        assert json.loads(capsys.readouterr().out)["mean_return"] == 0
        assert jaxrl.load("again").summary["steps"] == 16


@pytest.mark.slow
def test_arguments_and_params_are_swept(project):
    grid = "--grid env.rate=1,3 --grid 'env.weights=[1],[2,3]'"
    assert command(f"sweep {TRAIN} {grid} --out ../sweep") == 0
    as_in_a_new_process(project)
    with contextlib.chdir(project):
        sweep = jaxrl.load_sweep("sweep")
        assert [entry["score"] for entry in sweep.ranking] == [30, 10, 6, 2]
        assert "my_robot" not in sys.modules
        assert command("resume sweep") == 0


def test_an_argument_that_is_a_parameter_too_reaches_the_constructor_as_a_float():
    assert type(jaxrl.make_env("py:my_robot:Doubling", rate=2).params["rate"]) is float
    run = jaxrl.train("py:my_robot:Mine", "py:my_robot:doubling", steps=4, progress=False)
    assert [row["score"] for row in run.evaluate_grid({"env.rate": [2.0, 3.0]}).rows] == [8, 18]


def test_a_runs_own_module_comes_before_one_of_its_name_in_the_working_directory(project):
    assert command(f"train {TRAIN} --out ../run") == 0
    as_in_a_new_process(project)
    (project / "my_robot.py").write_text(MODULE.replace('"rate": 1.0', '"rate": 7.0'))
    with contextlib.chdir(project), pytest.warns(UserWarning, match="my_robot is from .*code, not"):
        assert jaxrl.load("run").evaluate().tolist() == [[2]]


def test_a_function_may_build_a_gymnasium_environment():
    with jaxrl.make_env("py:my_robot:pendulum", g=3, workers=1).open(1) as vector:
        assert vector.reset([0]).shape == (1, 3)
    assert jaxrl.make_env("py:my_robot:pendulum", g=3).arguments["g"] == 3


def test_list_shows_the_settings(capsys):
    assert command("list py:my_robot:Meter") == command("list py:my_robot:Mine") == 0
    shown = capsys.readouterr().out
    assert all(name in shown for name in ("env.rate", "env.weights", "env.history", "mood=0.5"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ppo --env py:no_robot:Meter", "cannot import no_robot"),
        ("ppo --env py:broken:Meter", "No module named 'not_installed'"),
        ("ppo --env py:my_robot:Metre", "'Metre'; did you mean Meter"),
        ("ppo --env py:my_robot.Meter", "as in py:my_module:MyClass"),
        ("ppo --env py:my_robot.py:Meter", "as in py:my_module:MyClass"),
        ("ppo --env py:my_robot:Mine", "py:my_robot:Mine is no environment"),
        ("ppo --env py:os:getcwd", "py:os:getcwd is no environment"),
        ("ppo --env py:my_robot:pendulum", "needs its argument g; set env.g"),
        ("ppo --env py:my_robot:Meter --set env.weigths=1", "did you mean weights"),
        ("ppo --env py:my_robot:Meter --set env.rat=1", "did you mean rate"),
        ("ppo --env py:my_robot:Meter --set env.rate=fast", "rate must be a finite number"),
        ("py:my_robot:Meter --env Pendulum-v1", "py:my_robot:Meter is no jaxrl.Agent"),
        ("py:my_robot:pendulum --env Pendulum-v1", "py:my_robot:pendulum is no jaxrl.Agent"),
        ("py:my_robot:Main --env Pendulum-v1", "did you mean Mine"),
    ],
)
def test_what_is_not_there_is_refused_by_name(arguments, message, project, capsys):
    assert command(f"train {arguments} --out ../run") == 2
    assert message in capsys.readouterr().err
    assert not (project / "run").exists()


@pytest.mark.filterwarnings("ignore:Brax System")
@pytest.mark.parametrize("device", ["", ",accelerator"])
def test_own_code_gets_its_familys_or_the_general_preset_for_the_device(device, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu" if device else "cpu")
    wanted = all_presets()["flashsac"][f"brax:*{device}"]["num_envs"]
    cart = jaxrl.make_env(robots.Cart(backend="spring"), kernel=False)

    def num_envs(algorithm, env, **settings):
        return configure(algorithm, env, None, settings)[0].run.num_envs

    assert num_envs("flashsac", "py:tests.robots:Cart", **{"env.backend": "spring"}) == wanted
    assert num_envs("flashsac", cart, preset=True) == wanted
    assert num_envs("flashsac", cart, preset="brax:*") == wanted
    assert num_envs("flashsac", cart) == 1
    assert num_envs("ppo", cart) == (2048 if device else 256)
    agent = configure("py:my_robot:Mine", cart, None, {})[0].agent
    assert (agent.learning_rate, agent.batch_size) == (1.5e-3, 4)


@pytest.mark.parametrize("name", ["Puck", "PassingOn", "WithoutDefault"])
def test_a_playground_class_takes_its_config_and_keeps_its_default(name):
    env = jaxrl.make_env(f"py:tests.robots:{name}", **{"reward_config.scales.speed": "3"})
    assert env.playground_env._config.reward_config.scales.speed == 3  # noqa: SLF001
    assert (env.runs_on(), robots.CONFIG.reward_config.scales.speed) == ("kernel", 1)
