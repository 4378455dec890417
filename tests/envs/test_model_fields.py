"""Factors on the fields of Brax's and MJX's models, against plain MuJoCo and F = ma."""

import copy
from importlib import resources

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from brax.envs import Wrapper

import jaxrl
from jaxrl.envs.brax_family import physics_of
from jaxrl.envs.inertia import INERTIAL_FIELDS, ConstantFactors
from jaxrl.envs.randomization import nominal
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


@pytest.mark.parametrize("robot", ["ant", "humanoid"])
def test_the_derived_constants_are_mujocos(robot):
    path = resources.files("brax") / "envs" / "assets" / f"{robot}.xml"
    model = mujoco.MjModel.from_xml_path(str(path))
    changed, generator = copy.copy(model), np.random.default_rng(0)
    factors = {x: generator.uniform(0.5, 2, len(getattr(model, x))) for x in INERTIAL_FIELDS}
    for name, factor in factors.items():
        getattr(changed, name).T[:] *= factor
    mujoco.mj_setConst(changed, mujoco.MjData(changed))
    found = jax.jit(ConstantFactors(model))(factors)
    ratio = changed.stat.meaninertia / model.stat.meaninertia
    assert found.pop("stat.meaninertia") == pytest.approx(ratio, rel=1e-5)
    assert len(found) == 3 + (model.ntendon > 0)
    for name, factor in found.items():
        np.testing.assert_allclose(factor * getattr(model, name), getattr(changed, name), 1e-4)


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
