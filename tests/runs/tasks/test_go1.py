import shutil

import numpy as np
import onnxruntime
import pytest

import jaxrl
from benchmarks.robots import GO1, menagerie
from jaxrl.cli.main import main
from tests.runs.tools import assert_same_run, resume, saved_arrays, train


@pytest.mark.slow
def test_the_randomised_go1_trains_resumes_and_exports(tmp_path):
    settings = {"env.randomize": True, "env.max_episode_steps": 3, "num_envs": 4, "eval_every": 0}
    settings |= {"update_every": 2, "batch_size": 8, "steps": 16, "checkpoint_every": 8}
    with menagerie():
        whole = train("ppo", f"playground:{GO1}", out=tmp_path / "whole", **settings)
        cut = shutil.copytree(whole.path, tmp_path / "cut")
        shutil.rmtree(cut / "checkpoints" / "16")
        (cut / "summary.json").unlink()
        rows = []
        resume(cut, callback=rows.append)
        task = whole.make_env().env.env
        randomizer = task.registered_randomizer()
        task.task = None
        assert task.registered_randomizer() is randomizer is not None
    assert [row["steps"] for row in rows] == [16]
    assert_same_run(cut, whole.path)
    assert (whole.summary["physics"], whole.summary["eval_model"]) == ("kernel", "nominal")

    arrays = saved_arrays(cut)
    (friction,) = (x for name, x in arrays.items() if name.endswith("model_fields.geom_friction"))
    assert len(np.unique(friction[0, :, 0, 0])) == 4
    first_layers = {
        name.split(".")[2]: array.shape[1]
        for name, array in arrays.items()
        if name.startswith("state.agent") and ".params." in name and name.endswith("Dense_0.kernel")
    }
    assert first_layers == {"actor": 48, "critic": 48 + 123}

    assert main(["export", str(cut)]) == 0
    obs = np.random.default_rng(0).normal(size=(3, 48)).astype(np.float32)
    (action,) = onnxruntime.InferenceSession(cut / "policy.onnx").run(None, {"state": obs})
    np.testing.assert_allclose(action, jaxrl.load(cut).policy()({"state": obs}), atol=1e-5)
