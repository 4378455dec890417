"""MJX's Warp implementation, on a CPU and at a tiny size."""

import shutil

import numpy as np
import pytest

import jaxrl
from tests.envs.physics.test_model_fields import PUCK, push
from tests.probes import small
from tests.runs.tools import assert_same_run, resume, train

pytestmark = [pytest.mark.slow, pytest.mark.warp]


def test_resets_and_drawn_masses_give_the_episodes_of_the_jax_implementation():
    settings = {"randomize": {"body_mass": (0.5, 1.5)}, "kernel": False}
    _, on_warp = push(jaxrl.make_env(PUCK, impl="warp", **settings), 60, 11)
    _, on_jax = push(jaxrl.make_env(PUCK, **settings), 60, 11)
    # More balls touch the floor than the buffer for one world would hold.
    assert on_warp.valid.all()
    np.testing.assert_allclose(on_warp.next_obs, on_jax.next_obs, rtol=1e-3, atol=1e-4)


def test_seeds_train_and_resume_exactly(tmp_path):
    settings = {"env.impl": "warp", "num_seeds": 2, "num_envs": 2, "eval_every": 0}
    settings |= {"steps": 16, "log_every": 8, "checkpoint_every": 8}
    agent = small("ppo", update_every=4, batch_size=8)
    whole = train(agent, PUCK, out=tmp_path / "whole", **settings)
    assert whole.summary["physics"] == "Warp"
    assert len(set(whole.summary["eval_return"])) == 2
    cut = shutil.copytree(whole.path, tmp_path / "cut")
    shutil.rmtree(cut / "checkpoints" / "16")
    (cut / "summary.json").unlink()
    rows = []
    resume(cut, callback=rows.append)
    assert {row["steps"] for row in rows} == {16}
    assert_same_run(cut, whole.path)


def test_an_overflow_is_an_error_and_no_line_of_output(capfd):
    agent = small("ppo", update_every=4, batch_size=8)
    settings = {"env.impl": "warp", "env.naconmax": 3, "num_seeds": 2, "num_envs": 2}
    with pytest.raises(jaxrl.EnvError, match=r"contact buffer .* env\.naconmax well above 4"):
        train(agent, PUCK, steps=16, eval_every=0, **settings)
    assert "overflow" not in "".join(capfd.readouterr())
