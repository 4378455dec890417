import copy

import numpy as np
import pytest

import jaxrl
from notebooks.arm import CONFIG, Arm
from notebooks.drive_arm import drive


def test_a_step_of_the_arm_lasts_ctrl_dt_at_any_sim_dt():
    arm = Arm(copy.deepcopy(CONFIG), {"sim_dt": 0.001})
    assert arm.n_substeps * arm.mjx_model.opt.timestep == pytest.approx(0.02)


@pytest.mark.slow
@pytest.mark.usefixtures("full_compiler")
def test_the_randomised_arm_holds_any_payload_through_onnx_in_plain_mujoco(tmp_path):
    settings = {"env.history": 4, "env.randomize.body_mass.payload": (0.1, 4), "eval_every": 0}
    run = jaxrl.train("ppo", "py:notebooks.arm:Arm", steps="1M", progress=False, **settings)
    jaxrl.export.write_controller(run, tmp_path / "arm.onnx")
    goals = np.random.default_rng(0).uniform(-1.5, 1.5, (10, 2))
    distance = np.degrees(np.mean([drive(tmp_path / "arm.onnx", goal, 4) for goal in goals]))
    # The nominal policy is off by 2 to 3 degrees.
    assert distance < 0.7
