"""Factors on the fields of Brax's and MJX's models, against plain MuJoCo and F = ma."""

import copy

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from brax.envs import Wrapper
from mujoco import mjx

import jaxrl
from jaxrl.envs.adapters.brax_family import physics_of
from jaxrl.envs.physics.model_fields import ModelFields
from jaxrl.envs.randomization import nominal
from jaxrl.envs.registry import remake_env
from jaxrl.ops.trees import named_floats
from tests import robots
from tests.probes import KEY

PUCK, CART = "py:tests.robots:Puck", "py:tests.robots:Cart"
pytestmark = pytest.mark.filterwarnings("ignore:Brax System")


def push(env, num_envs, steps):
    """The `[time, env]` episodes before each step, and the transitions, under full throttle."""
    envs = jaxrl.VectorEnv(env, num_envs)

    def step(episodes, key):
        after, transition, _ = envs.step(episodes, jnp.ones((num_envs, 1)), key)
        return after, (episodes, transition)

    keys = jax.random.split(KEY, steps)
    return jax.jit(lambda: jax.lax.scan(step, envs.reset(KEY), keys)[1])()


@pytest.mark.slow
def test_64_episodes_of_one_environment_move_as_in_mujoco_with_their_64_masses():
    env = jaxrl.make_env(PUCK, randomize={"body_mass": (0.5, 1.5)})
    before, played = push(env, 1, 64 * 5)
    assert physics_of(env).runs_on() == "kernel"
    masses = before.state.inner.info["model_fields"]["body_mass"][:, 0, 1].reshape(64, 5)
    assert (masses == masses[:, :1]).all()
    assert len(set(masses[:, 0].tolist())) == 64
    assert 1 <= masses.min() < 1.2 < 2.8 < masses.max() <= 3

    starts, ends = played.obs[::5, 0], played.next_obs[4::5, 0]
    for mass, start, end in zip(masses[:, 0].tolist(), starts, ends, strict=True):
        model = mujoco.MjModel.from_xml_string(robots.PUCK.replace('mass="2"', f'mass="{mass}"'))
        data = mujoco.MjData(model)
        data.qpos, data.ctrl = start[:2], 1
        mujoco.mj_step(model, data, nstep=20)
        assert data.ncon == 1
        np.testing.assert_allclose(end, [*data.qpos, *data.qvel], rtol=1e-4, atol=2e-6)


def fields_of(xml, names):
    model = mujoco.MjModel.from_xml_string(xml)
    return model, ModelFields(mjx.put_model(model, impl="jax"), model, "mjx", list(names), None)


MASSES = {
    "actuator_gear.motor": 1.7,
    "body_inertia.crank": 3.0,
    "body_ipos.rod": 1.6,
    "body_mass.rod": 4.0,
    "body_mass.slider": 0.3,
    "body_mass.load": 2.0,
    "dof_armature": 2.5,
    "tendon_armature.rope": 0.4,
}
GEOMETRY = {
    "body_pos.rod": 1.4,
    "body_pos.slider": 0.8,
    "cam_pos": 1.2,
    "jnt_pos.crank": 3.0,
    "qpos0": 1.1,
    "site_pos": 1.3,
}


@pytest.mark.parametrize("factors", [MASSES, MASSES | GEOMETRY], ids=["masses", "geometry"])
def test_every_field_of_the_model_is_what_mj_set_const_gives(factors):
    model, fields = fields_of(robots.LINKAGE, factors)
    found = named_floats(fields.model_with(jax.jit(fields.draw)(KEY, factors)))
    changed = copy.copy(model)
    for name, factor in factors.items():
        field, _, element = name.partition(".")
        kind = field.partition("_")[0].replace("jnt", "joint")
        getattr(changed, field)[getattr(model, kind)(element).id if element else ...] *= factor
    mujoco.mj_setConst(changed, mujoco.MjData(changed))
    fields_in_mujoco = named_floats(mjx.put_model(changed, impl="jax"))
    # Later versions of MuJoCo leave the statistics as compiled. They scale tolerances and pictures.
    if changed.stat.meaninertia == model.stat.meaninertia:
        fields_in_mujoco = {x: y for x, y in fields_in_mujoco.items() if not x.startswith("stat.")}
    for name, wanted in fields_in_mujoco.items():
        np.testing.assert_allclose(found[name], wanted, rtol=2e-4, atol=1e-6, err_msg=name)
    assert not np.allclose(changed.actuator_acc0, model.actuator_acc0, rtol=0.1)


def test_a_stiffness_and_a_density_scale_their_two_fields_and_a_size_its_bounds():
    factors = {"actuator_stiffness": 3.0, "body_density.rod": 2.0, "geom_size": 1.5}
    model, fields = fields_of(robots.PUCK, ["geom_size"])
    grown = jax.jit(fields.draw)(KEY, factors)
    np.testing.assert_allclose(grown["geom_rbound"], [0, 0.15], rtol=1e-6)

    model, fields = fields_of(robots.LINKAGE, ["actuator_stiffness", "body_density.rod"])
    found = jax.jit(fields.draw)(KEY, factors)
    xml = robots.LINKAGE.replace('kp="5"', 'kp="15"')
    wanted = mujoco.MjModel.from_xml_string(
        xml.replace('0.1 0.02 0"', '0.1 0.02 0" density="2000"')
    )
    for name in ("actuator_gainprm", "actuator_biasprm", "body_mass", "body_inertia"):
        assert (getattr(wanted, name) != getattr(model, name)).any()
        np.testing.assert_allclose(found[name], getattr(wanted, name), rtol=1e-6)


def test_brax_scales_its_copies_of_a_servo_and_equal_ranges_on_a_pair_share_a_draw():
    servo = '<position name="servo" joint="rail" kp="5" kv="2" forcerange="-90 90"/>'
    robot = robots.Cart(
        robots.CART.replace('<motor joint="rail" gear="4"/>', servo), backend="spring"
    )
    ranges = dict.fromkeys(["actuator_gainprm", "actuator_biasprm", "body_mass"], (0.5, 1.5))
    env = jaxrl.make_env(robot, randomize=ranges, actuator_forcerange=0.5, kernel=False)
    state = jax.jit(jaxrl.VectorEnv(env, 8).reset)(KEY).state
    fields, factor = state.inner.info["model_fields"], state.values["actuator_gainprm"][:, None]
    assert np.ptp(factor) > 0.3
    assert (state.values["body_mass"] != factor[:, 0]).all()
    for path, value in {"gain": 5, "bias_q": -5, "bias_qd": -2}.items():
        np.testing.assert_allclose(fields[f"actuator.{path}"], value * factor, rtol=1e-6)
    assert fields["actuator.force_range"][0].tolist() == [[-45, 45]]


@pytest.mark.parametrize(
    ("name", "partner"),
    [
        ("body_mass.rod", "body_inertia.rod"),
        ("body_inertia.rod", "body_mass.rod"),
        ("body_mass", None),
        ("actuator_gainprm", None),
    ],
)
def test_only_factors_on_the_same_rows_are_a_pair(pairs, name, partner):
    assert pairs.partner(name) == partner


@pytest.fixture(scope="module")
def pairs():
    names = ["body_mass.rod", "body_inertia.rod", "body_mass", "actuator_gainprm"]
    return fields_of(robots.LINKAGE, [*names, "actuator_biasprm.servo"])[1]


SCENE = """
<mujoco>
  <asset><mesh name="rock" vertex="0 0 0 1 0 0 0 1 0 0 0 1"/></asset>
  <worldbody>
    <geom name="floor" type="plane" size="9 9 1" conaffinity="15"/>
    <body name="stand"><geom name="post" size="1" contype="0" conaffinity="0"/></body>
    <body name="leg">
      <joint name="hip" range="0 9" margin="1"/>
      <geom name="foot" size="1" priority="1" conaffinity="0"/>
      <geom name="shin" size="1" priority="-1" contype="2" conaffinity="0"/>
      <geom name="heel" size="1" contype="4" conaffinity="0"/>
      <geom name="knee" size="1" contype="4" conaffinity="0"/>
      <geom name="skate" size="1" priority="1" condim="1" contype="8" conaffinity="0"/>
      <geom name="rock" type="mesh" mesh="rock" contype="8" conaffinity="0"/>
      <body><joint/><geom name="child" size="1" contype="0" conaffinity="2"/></body>
    </body>
    <body name="cart" pos="0 0 9">
      <joint name="rail" type="slide" limited="false" range="0 1"/>
      <geom name="excluded" size="1" conaffinity="0"/>
    </body>
    <body name="ball" pos="0 0 5"><freejoint/><geom size="1" contype="0" conaffinity="0"/></body>
  </worldbody>
  <contact><pair geom1="floor" geom2="heel"/><exclude body1="world" body2="cart"/></contact>
  <actuator><motor joint="hip" ctrllimited="false" ctrlrange="-1 1"/></actuator>
</mujoco>
"""
UNUSED = {
    "geom_friction.shin": "higher priority",
    "geom_solref.shin": "higher priority",
    "geom_friction.heel": "explicit pair",
    "geom_friction.post": "collides with nothing",
    "geom_friction.child": "collides with nothing",
    "geom_friction.excluded": "collides with nothing",
    "geom_friction.skate": "condim of 1",
    "geom_solmix": "only its ratio",
    "geom_size.rock": "a mesh",
    "geom_size.floor": "a plane",
    "geom_size.post": "collides with nothing",
    "body_mass.stand": "no joint moves",
    "body_inertia.cart": "no joint turns",
    "body_pos.ball": "free body",
    "body_quat": "a direction",
    "jnt_range.rail": "no limits",
    "actuator_ctrlrange": "no limits",
}
USED = [
    "geom_friction",
    "geom_friction.foot",
    "geom_friction.knee",
    "geom_size",
    "geom_size.heel",
    "pair_friction",
    "body_mass",
    "body_density.cart",
    "jnt_range",
]


@pytest.fixture(scope="module")
def scene():
    return fields_of(SCENE, [*UNUSED, *USED])[1]


@pytest.mark.parametrize("name", [*UNUSED, *USED])
def test_a_row_that_the_physics_leaves_unused_is_found_with_its_reason(scene, name):
    reason = scene.why_unused(name, dict.fromkeys(scene.paths, (1, 1)) | {name: (0.5, 2)})
    assert UNUSED[name] in reason if name in UNUSED else reason is None


def test_a_friction_below_that_of_the_other_geom_is_unused(scene):
    nominal = dict.fromkeys(scene.paths, (1, 1))
    lowered = nominal | {"geom_friction.knee": (0.2, 1)}
    assert "larger friction" in scene.why_unused("geom_friction.knee", lowered)
    assert scene.why_unused("geom_friction.knee", nominal) is None
    assert scene.why_unused("geom_friction", nominal | {"geom_friction": (0.2, 1)}) is None


def test_an_unused_row_is_refused_unless_the_task_reads_it_or_a_stored_run_has_it():
    class Sized(robots.Cart):
        def step(self, state, action):
            state = super().step(state, action)
            return state.replace(reward=jax.jit(lambda sys: sys.geom_size[1, 0])(self.sys))

    post = '<worldbody><geom type="plane" size="1 1 1"/><geom name="post" size="1" contype="0"'
    xml = robots.CART.replace(' contype="0" conaffinity="0"', "")
    xml = xml.replace("<worldbody>", f'{post} conaffinity="0"/>')
    settings = {"geom_size.post": 3, "kernel": False}
    robot = robots.Cart(xml, backend="spring")
    with pytest.raises(jaxrl.InputError, match=r"geom_size.post would have no effect.* nothing"):
        jaxrl.make_env(robot, **settings)
    assert remake_env(robot, settings, inherited=settings).params == {"geom_size.post": 3}
    assert push(jaxrl.make_env(Sized(xml, backend="spring"), **settings), 1, 1)[1].reward == 3


def test_a_simulator_is_built_under_jit_with_a_traced_factor():
    def speed(factor):
        env = jaxrl.make_env(CART, backend="spring", actuator_gear=factor, kernel=False)
        return env.step(env.reset(KEY, env.params)[0], jnp.ones(1), KEY, env.params)[1].reward

    np.testing.assert_allclose(jax.jit(jax.vmap(speed))(jnp.array([1.0, 3.0])), [0.04, 0.12], 1e-5)


def test_sim_dt_is_the_timestep_though_the_class_does_not_tell_its_model():
    physics = jaxrl.make_env(PUCK, sim_dt=0.001, kernel=False)
    timestep = physics.model()[0].opt.timestep
    assert physics.playground_env.n_substeps * timestep == pytest.approx(0.02)


@pytest.mark.slow(in_ci="spring|generalized")
@pytest.mark.parametrize("backend", ["spring", "positional", "generalized", "mjx"])
def test_a_mass_acts_under_every_backend_of_brax(backend):
    env = jaxrl.make_env(CART, backend=backend, randomize={"body_mass.cart": (0.5, 4)})
    before, played = push(env, 8, 1)
    mass = before.state.values["body_mass.cart"][0] * (
        2 if backend in ("generalized", "mjx") else 1
    )
    assert np.ptp(mass) > 1
    np.testing.assert_allclose(played.reward[0], 4 / mass * 0.01, rtol=1e-3)


@pytest.mark.slow
def test_a_function_for_braxs_trainers_draws_for_each_episode_and_not_for_the_nominal_model():
    robot = robots.Cart(backend="spring")
    system = robot.sys
    env = jaxrl.make_env(robot, randomization_fn=robots.weaken, max_episode_steps=1)
    speeds = push(env, 4, 4)[1].reward.ravel()
    assert len(set(speeds.tolist())) == 16
    assert 0 < speeds.min() < speeds.max() < 0.02
    np.testing.assert_allclose(push(nominal(env), 4, 1)[1].reward, 0.04, rtol=1e-5)
    assert robot.sys is system


def test_a_factor_reaches_the_rows_of_its_element_only():
    env = jaxrl.make_env(PUCK, kernel=False, **{"dof_damping.along": 3, "body_mass.the_ball": 2})
    fields = jax.jit(env.reset)(KEY, env.params)[0].info["model_fields"]
    np.testing.assert_allclose(fields["dof_damping"], [1.5, 0])
    np.testing.assert_allclose(fields["body_mass"], [0, 4])
    np.testing.assert_allclose(fields["dof_invweight0"], [0.25, 0.25])
    # No step of a robot without muscles reads it.
    assert "actuator_acc0" not in fields


@pytest.mark.slow
def test_a_goal_task_passes_factors_to_its_body():
    env = jaxrl.make_env("brax:goal_reacher", backend="spring", randomize={"actuator_gear": (0, 0)})

    def speeds(env):
        state, _ = env.reset(KEY, env.params)
        return env.step(state, jnp.ones(2), KEY, env.params)[1].obs["observation"][-2:]

    assert np.abs(jax.jit(lambda: speeds(env))()).max() < 0.1
    assert np.abs(jax.jit(lambda: speeds(nominal(env)))()).max() > 0.3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"randomize.body_mas": "1,2"}, "'body_mas'; did you mean body_mass"),
        ({"randomize.body_mass.wheel": "1,2"}, "unknown body in body_mass 'wheel'; choose from"),
        ({"randomize.body_mass": "-1,2"}, "randomize.body_mass must be above 0"),
        ({"actuator_gear": -1}, "actuator_gear must be 0 or more"),
        ({"randomize.dof_damping": "1,2"}, "dof_damping is 0, so a factor would not change it"),
        ({"geom_friction": 2}, "geom_friction would have no effect, since .* spring physics"),
        ({"actuator_stiffness": 2}, "actuator_stiffness needs a position servo"),
        ({"randomize.body_density": "0,1"}, "randomize.body_density must be above 0"),
        ({"randomize": True}, "this one has none"),
        ({"randomization_fn": "weaken"}, "must be a function, or py:module:function"),
        ({"randomization_fn": lambda model: model}, r"must map \(model, keys\) to"),
        ({"randomization_fn": lambda model, keys: (model, None)}, "never reads"),
    ],
)
def test_what_would_not_randomise_is_refused_by_name(settings, message):
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.make_env(CART, backend="spring", **settings)


def test_a_step_whose_own_jit_has_frozen_the_model_is_refused():
    robot = robots.Cart(backend="mjx")
    robot.step = jax.jit(robot.step)
    with pytest.raises(jaxrl.InputError, match=r"body_mass would have no effect.* jitted step"):
        jaxrl.make_env(robot, randomize={"body_mass": (1, 2)})


@pytest.mark.slow
def test_a_wrapped_class_whose_methods_are_jitted_is_randomised():
    class Jitted(robots.Cart):
        step = jax.jit(robots.Cart.step, static_argnums=0)

    env = jaxrl.make_env(Wrapper(Jitted(backend="spring")), randomize={"actuator_gear": (1, 2)})
    before, played = push(env, 4, 1)
    np.testing.assert_allclose(played.reward, 0.04 * before.state.values["actuator_gear"], 1e-4)
