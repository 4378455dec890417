import json

import jax
import numpy as np
import onnxruntime
import pytest

from jaxrl.cli.main import main
from jaxrl.control import Plant, linear, make_plant, run_pipeline
from jaxrl.control.pipeline import student_pair
from jaxrl.control.pipeline.experts import train_experts
from jaxrl.control.pipeline.recipe import read_recipe
from jaxrl.control.pipeline.stage import Candidate, safest
from jaxrl.envs.tasks.plants.built_in import PLANTS
from jaxrl.export import read_controller, write_controller
from tests.export.plain_reader import evaluate_file

QUICK = {
    "switching.steps": 12_000,
    "switching.epsilon_steps": 3000,
    "switching.target_every": 20,
    "mixing.steps": 30_000,
    "mixing.update_every": 16,
    "mixing.batch_size": 128,
    "mixing.learning_rate": 0.01,
    "student.samples": 4000,
    "robust.tries": 1,
    "student.epochs": 10,
    "student.learning_rate": 0.01,
} | {
    f"{part}.{name}": value
    for part in ("switching", "mixing")
    for name, value in {"hidden": [16], "candidates": 3, "validation_episodes": 100}.items()
}


@pytest.mark.slow
def test_two_half_safe_experts_become_one_safe_student_in_files(tmp_path):
    plant = Plant(lambda s, u: 1.2 * s + 0.4 * u, (-1, 1), (-1, 1), horizon=20)
    # Each pushes one way only.
    experts = [lambda s: -2 * s.clip(min=0), lambda s: -2 * s.clip(max=0)]
    result = run_pipeline(plant, experts, out=tmp_path, progress=False, **QUICK)
    rows = json.loads((tmp_path / "table.json").read_text())["controllers"]
    safe = {name: row["safe_rate"]["clean"] for name, row in rows.items()}
    assert safe.pop("expert 1") + safe.pop("expert 2") == pytest.approx(1, abs=0.05)
    del safe["soft switching"]
    names = ["switching", "mixing", "direct student", "robust student", "LQR"]
    assert safe == pytest.approx(dict.fromkeys(names, 1), abs=0.03)
    assert (tmp_path / "table.txt").read_text() == f"{result}\n"
    assert (tmp_path / "portraits.png").read_bytes().startswith(b"\x89PNG")
    state, stem = np.float32([[0.3]]), str(tmp_path / "robust_student")
    actions = [
        evaluate_file(tmp_path / "robust_student.polar.txt", state[0]),
        read_controller(f"{stem}.reachnn.txt", "ReLU_tanh")(state)[0],
        onnxruntime.InferenceSession(f"{stem}.onnx").run(None, {"obs": state})[0][0],
    ]
    expected = result.controllers["robust student"](state)
    np.testing.assert_allclose(actions, expected.repeat(3, axis=0), atol=1e-5)


class Scripted:
    """A stage whose trainings pass through given safe rates. A policy is its rate."""

    plant = None

    def __init__(self, *trainings):
        self.trainings = iter(trainings)

    def trainer(self, *_):
        return lambda key: (Candidate(x, x, 0) for x in next(self.trainings, [0.1]))


@pytest.mark.slow
def test_an_expert_is_stopped_in_the_band_or_else_the_nearest_serves_with_a_warning():
    stage = Scripted([0.2, 0.99], [0.5, 0.8, 0.85], [0.3, 0.95, 1])
    with pytest.warns(UserWarning, match="95% safe is used"):
        assert train_experts(stage, 2, (0.79, 0.88), jax.random.key(0)) == [0.8, 0.95]


def test_the_safest_snapshot_wins_and_then_the_thriftiest():
    assert safest([Candidate("a", 0.9, 1), Candidate("b", 1, 5), Candidate("c", 1, 4)], "it") == "c"


@pytest.mark.slow
@pytest.mark.parametrize("name", PLANTS)
def test_every_recipe_resolves_for_both_mixers(name):
    for algorithm, max_weight in {"ppo": 2, "ddpg": 1}.items():
        settings = {"mixing.algorithm": algorithm, "mixing.reward.leaving": "-7"}
        recipe = read_recipe(make_plant(name), name, settings)
        assert type(recipe.mixing.agent).__name__.lower() == algorithm
        assert (recipe.max_weight, recipe.mixing.plant.params.leaving) == (max_weight, -7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["vanderpool"], "vanderpol"),
        (["cartpole", "--set", "seed=5"], "PART.NAME"),
        (["cartpole", "--set", "mixing.gama=0.5"], "gamma"),
        (["cartpole", "--set", "switching.gamma=5"], "switching: gamma"),
        (["cartpole", "--set", "robust.perturbation=1,2"], "perturbation"),
        (["cartpole", "--expert", "gain.txt"], "takes 2 number"),
        (["vanderpol", "--expert", "gain.txt", "--out", "."], "no empty folder"),
    ],
)
def test_the_command_refuses_bad_input_before_it_trains(
    arguments, cause, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    write_controller(linear([1, 2]), "gain.txt", format="polar")
    assert main(["control", *arguments]) == 2
    assert cause in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["gain.txt"]


@pytest.mark.parametrize(
    ("rates", "share"), [([0.9, 0.8, 0.9, 1.0], 0.5), ([0.9, 0.5, 0.6, 0.8, 0.7], 0.25)]
)
def test_the_robust_student_is_the_first_as_safe_or_else_the_nearest(rates, share, monkeypatch):
    judged = iter(rates)
    monkeypatch.setattr(student_pair, "watch", lambda *_: None)
    monkeypatch.setattr(student_pair, "fit", lambda student, *_: student)
    monkeypatch.setattr(
        student_pair.Students, "_safe_rates", lambda *_: np.array([1, next(judged)])
    )
    direct, robust = read_recipe(make_plant("vanderpol"), "vanderpol", {}).students.train(None, 0)
    assert (direct.weight_decay, direct.perturbation) == (0, ())
    assert (robust.weight_decay, *robust.perturbation) == pytest.approx((5e-5 * share, share / 4))
