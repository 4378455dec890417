"""No task of Brax or Playground may lose its kernel to a primitive that a new JAX brings.

CI runs these on the newest JAX. `benchmarks.checks.kernel_agreement` also builds each kernel.
"""

import jax
import numpy as np
import pytest

from benchmarks import robots
from jaxrl.envs.adapters.brax_family import physics_of
from tests.probes import KEY

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]
# These have the colliders and constraints of the other real robots, which take long to trace.
SAMPLE = robots.GO1, "BerkeleyHumanoidJoystickRoughTerrain", "PandaPickCube", "LeapCubeReorient"
LEFT_OUT = set(robots.real_robots()) - set(SAMPLE)


@pytest.mark.parametrize(
    "task",
    [
        pytest.param(x, marks=() if x in LEFT_OUT else pytest.mark.newest)
        for x in robots.all_tasks()
    ],
)
def test_a_tasks_step_and_reset_have_a_rule_for_every_primitive(task, caplog):
    env = physics_of(robots.make(task))
    state, _ = jax.eval_shape(env.reset, KEY, None)
    jax.eval_shape(env.step, state, np.zeros(env.spec.action_shape, np.float32), KEY, None)
    assert env.runs_on() == "kernel"
    assert "deprecated" not in caplog.text
