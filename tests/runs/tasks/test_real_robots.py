"""Playground's legged robots and arms, with their real models, from training to a video."""

import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import jaxrl
from benchmarks import robots
from jaxrl.cli.main import main
from jaxrl.envs.adapters.brax_family import physics_of
from jaxrl.runs.config.presets import all_presets, chosen_preset, preset
from tests.export.policies import draw_observations, run_model
from tests.runs.tools import assert_same_run, resume, saved_arrays, train

SMALL = {"num_envs": 4, "update_every": 2, "batch_size": 8, "steps": 16, "checkpoint_every": 8}
SMALL |= {"env.max_episode_steps": 4, "eval_every": 0, "eval_episodes": 4}


@pytest.fixture(autouse=True)
def _with_the_models():
    with robots.menagerie():
        yield


def through_every_command(task, tmp_path, **settings):
    whole = train("ppo", f"playground:{task}", out=tmp_path / "whole", **SMALL | settings)
    assert (whole.summary["physics"], whole.summary["steps"]) == ("kernel", 16)
    cut = shutil.copytree(whole.path, tmp_path / "cut")
    shutil.rmtree(cut / "checkpoints" / "16")
    (cut / "summary.json").unlink()
    rows = []
    resume(cut, callback=rows.append)
    assert [row["steps"] for row in rows] == [16]
    assert_same_run(cut, whole.path)

    assert main(["export", str(cut)]) == 0
    policy = whole.policy()
    obs = draw_observations(policy, 3)
    np.testing.assert_allclose(run_model(cut / "policy.onnx", obs), policy(obs), atol=1e-5)

    whole.render(tmp_path / "episode.gif")
    assert np.ptp(Image.open(tmp_path / "episode.gif"))
    return whole


@pytest.mark.slow
def test_go1_goes_through_every_command_with_drawn_models_and_a_privileged_critic(tmp_path):
    run = through_every_command(robots.GO1, tmp_path, **{"env.randomize": True})
    assert run.summary["eval_model"] == "nominal"
    task = physics_of(run.make_env())
    randomizer = task.registered_randomizer()
    task.task = None
    assert task.registered_randomizer() is randomizer is not None

    arrays = saved_arrays(run.path)
    (friction,) = (x for name, x in arrays.items() if name.endswith("model_fields.geom_friction"))
    assert len(np.unique(friction[0, :, 0, 0])) == 4
    first_layers = {
        name.split(".")[2]: array.shape[1]
        for name, array in arrays.items()
        if name.startswith("state.agent") and ".params." in name and name.endswith("Dense_0.kernel")
    }
    assert first_layers == {"actor": 48, "critic": 48 + 123}


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("task", [x for x in robots.real_robots() if x != robots.GO1])
def test_every_other_robot_does(task, tmp_path):
    through_every_command(task, tmp_path)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_humanoids_mirror_is_a_symmetry_of_its_steps():
    assert jaxrl.testing.check_env(robots.make("G1JoystickFlatTerrain", mirror=True)) is None


@pytest.mark.parametrize(("platform", "variant"), [("cpu", ""), ("gpu", ",accelerator")])
@pytest.mark.parametrize(("kind", "task"), [("legged", "Go1Getup"), ("arms", "AlohaHandOver")])
def test_a_robot_gets_its_kinds_preset_for_the_device(kind, task, platform, variant, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    expected = all_presets()["ppo"][kind + variant]
    assert preset("ppo", f"playground:{task}") == expected
    assert preset("ppo+lagrange", f"playground:{task}") == expected
    assert chosen_preset(kind, "ppo", "brax:ant", {}) == expected
    assert preset("ppo", "playground:WalkerRun") == {}
