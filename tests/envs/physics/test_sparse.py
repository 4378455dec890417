"""The physics that a kernel steps in place of MJX's, against MuJoCo's and MJX's."""

import jax
import mujoco
import numpy as np
import pytest
from mujoco import mjx

import jaxrl
from jaxrl.envs.physics.sparse import step as sparse
from jaxrl.ops.branching import map_where

pytestmark = pytest.mark.filterwarnings("error:XLA runs")

# Each kind of constraint, and each number of rows that a contact may have.
CONSTRAINED = """
<mujoco>
  <option timestep="0.004" integrator="{integrator}" iterations="30" ls_iterations="30"/>
  <worldbody>
    <geom type="plane" size="0 0 1" condim="1"/>
    <body pos="0 0 0.11">
      <freejoint/><geom type="capsule" size="0.1 0.2" euler="0 85 0" condim="4"/>
      <body pos="0 0 0.35">
        <joint name="hip" axis="0 1 0" range="-20 20" frictionloss="0.2" damping="0.5"/>
        <geom size="0.08" pos="0.1 0 0" condim="1"/>
        <body pos="0.3 0 0">
          <joint name="knee" axis="0 1 0" damping="0.1"/>
          <joint name="twist" axis="1 0 0" damping="0.1"/>
          <geom size="0.06" pos="0.1 0.05 0"/>
        </body>
      </body>
    </body>
    <body pos="0.05 0.19 0.1"><freejoint/><geom size="0.1" condim="6"/></body>
  </worldbody>
  <tendon><fixed range="-0.1 0.1"><joint joint="knee" coef="1"/></fixed></tendon>
  <equality><joint joint1="twist" joint2="hip" polycoef="0 0.5 0 0 0"/></equality>
  <actuator><position joint="hip" kp="20" kv="1"/></actuator>
</mujoco>
"""
# Boxes on rough ground, with fewer pairs and contacts allowed than there could be.
HEAP = """
<mujoco>
  <custom>
    <numeric name="max_geom_pairs" data="2"/><numeric name="max_contact_points" data="12"/>
  </custom>
  <asset>
    <hfield name="rough" nrow="3" ncol="3" size="1 1 0.1 0.1" elevation="0 2 1 3 1 0 1 2 3"/>
  </asset>
  <default><geom type="box" size="0.1 0.08 0.06" contype="1" conaffinity="1"/></default>
  <worldbody>
    <geom type="hfield" hfield="rough" contype="0" conaffinity="2"/>
    <body><freejoint/><geom contype="3"/></body>
    <body><freejoint/><geom/></body>
    <body><freejoint/><geom/></body>
  </worldbody>
</mujoco>
"""


def in_kernel(function):
    return jax.jit(jax.vmap(jaxrl.fuse(function)))


@pytest.mark.slow(in_ci="implicitfast")
@pytest.mark.newest
@pytest.mark.parametrize("integrator", ["Euler", "implicitfast"])
def test_a_step_is_mujocos_under_every_kind_of_constraint(integrator):
    model = mujoco.MjModel.from_xml_string(CONSTRAINED.format(integrator=integrator))
    data = mujoco.MjData(model)
    rng = np.random.default_rng(0)
    names = "qpos", "qvel", "ctrl", "xfrc_applied", "qacc_warmstart"
    starts = []
    ends = []
    kinds = set()
    for time in range(200):
        if time % 20 == 0:
            data.ctrl = rng.uniform(-2, 2, model.nu)
            data.xfrc_applied[1:] = rng.normal(0, 2, (model.nbody - 1, 6))
        starts.append({name: np.float32(getattr(data, name)) for name in names})
        mujoco.mj_step(model, data)
        ends.append(data.qvel.copy())
        kinds |= {*data.efc_type}
    # All but the tendons' friction and the elliptic cones.
    assert len(kinds) == 6

    on_device = mjx.put_model(model, impl="jax")
    blank = mjx.make_data(model, impl="jax")
    step = in_kernel(lambda start: sparse.step(on_device, blank.replace(**start)).qvel)
    velocities = step({name: np.stack([x[name] for x in starts]) for name in names})
    np.testing.assert_allclose(velocities, ends, atol=1e-3)


@pytest.mark.slow
def test_the_contacts_that_touch_are_mjxs():
    model = mujoco.MjModel.from_xml_string(HEAP)
    on_device = mjx.put_model(model, impl="jax")
    blank = mjx.make_data(model, impl="jax")
    rng = np.random.default_rng(0)
    places = rng.uniform([-0.2, -0.2, 0.05], 0.2, (64, 3, 3))
    poses = np.float32(np.concatenate([places, rng.normal(size=(64, 3, 4))], 2)).reshape(64, -1)

    def depths(collide, qpos):
        contact = collide(on_device, mjx.kinematics(on_device, blank.replace(qpos=qpos)))
        return contact.dist.clip(max=0).sort()

    def ours(model, data):
        with sparse._in_place_of_mjx():  # noqa: SLF001
            (found,) = sparse.collide(model, data)
        return found.contact

    def theirs(model, data):
        return mjx.collision(model, data)._impl.contact  # noqa: SLF001

    expected = jax.jit(jax.vmap(lambda qpos: depths(theirs, qpos)))(poses)
    counts = (expected < 0).sum(axis=1)
    assert counts.min() == 0
    assert counts.max() > 6
    # MJX repeats some of a pair's points, and rounding decides which.
    gaps = abs(in_kernel(lambda qpos: depths(ours, qpos))(poses)[:, None] - expected[..., None])
    assert gaps.min(axis=1).max() < 1e-5
    assert gaps.min(axis=2).max() < 1e-5


@pytest.mark.parametrize(
    "option", ['solver="CG"', 'cone="elliptic"', 'integrator="RK4"', 'jacobian="sparse"']
)
def test_other_solvers_stay_with_mjx(option):
    def is_covered(option):
        text = f"<mujoco><option {option}/></mujoco>"
        return sparse.is_covered(mjx.put_model(mujoco.MjModel.from_xml_string(text), impl="jax"))

    assert is_covered("")
    assert not is_covered(option)


def test_each_lane_works_through_its_own_items():
    rng = np.random.default_rng(0)
    is_needed = rng.random((21, 6)) < np.linspace(0, 1, 21)[:, None]
    values = rng.integers(-99, 99, (21, 6), np.int32)

    def squares(is_needed, values):
        return map_where(is_needed, lambda index: values[index] ** 2, values)

    expected = np.where(is_needed, values**2, values)
    np.testing.assert_array_equal(in_kernel(squares)(is_needed, values), expected)
