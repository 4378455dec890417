"""The compiled MuJoCo tasks, against Gymnasium's own."""

import dataclasses
import inspect
import math
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from benchmarks.checks.gymnasium_agreement import errors, record
from jaxrl.envs.adapters.mjx import Robot
from jaxrl.envs.suites import SUITES
from jaxrl.envs.tasks.mujoco import constraints
from jaxrl.envs.tasks.mujoco.tasks import TASKS
from tests.probes import KEY, small
from tests.runs.tools import train


def random_steps(name, count, **arguments):
    actions = gymnasium.make(name, **arguments).action_space
    actions.seed(0)
    return record(name, lambda obs: actions.sample(), count, **arguments)


def assert_agrees(name, **arguments):
    env = jaxrl.make_env(f"mjx:{name}", **arguments)
    of_obs, of_reward, flags = errors(env, random_steps(name, 200, **arguments))
    assert env.runs_on() == "kernel"
    assert max(np.median(of_obs), np.median(of_reward)) < 1e-4
    assert max(np.quantile(of_obs, 0.9), np.quantile(of_reward, 0.9)) < 2e-3
    assert not flags.any()
    return env


@pytest.mark.parametrize("name", TASKS)
def test_the_arguments_and_their_defaults_are_gymnasiums(name):
    parameters = inspect.signature(type(gymnasium.make(name).unwrapped)).parameters
    theirs = {x: parameters[x].default for x in parameters.keys() - {"kwargs"}}
    theirs.pop("default_camera_config")
    assert dataclasses.asdict(TASKS[name]()) == theirs
    assert TASKS[name].max_episode_steps == gymnasium.spec(name).max_episode_steps
    assert f"mjx:{name}" in SUITES["mujoco"]


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_spaces_initial_states_and_steps_are_gymnasiums(name):
    env, theirs = assert_agrees(name), gymnasium.make(name)
    assert env.spec == jaxrl.make_env(f"gym:{name}").spec
    assert env.dt == pytest.approx(theirs.unwrapped.dt)

    keys = jax.random.split(KEY, 2000)
    starts = jax.jit(jax.vmap(lambda key: env.reset(key, env.params)[1]))(keys)
    expected = np.array([theirs.reset(seed=seed)[0] for seed in range(2000)])
    margin = 0.2 * expected.std(axis=0) + 1e-5
    for statistic in (np.mean, np.std):
        assert (abs(statistic(starts, axis=0) - statistic(expected, axis=0)) < margin).all()


@pytest.mark.slow
@pytest.mark.newest
def test_arguments_act_as_in_gymnasium():
    arguments = {
        "frame_skip": 2,
        "ctrl_cost_weight": 0.3,
        "healthy_z_range": (1.2, math.inf),
        "terminate_when_unhealthy": False,
        "exclude_current_positions_from_observation": False,
    }
    assert assert_agrees("Hopper-v5", **arguments).spec.observation_space.shape == (12,)


@pytest.mark.slow
def test_a_users_model_with_dry_friction_is_left_to_mjx():
    text = Path(gymnasium.make("InvertedPendulum-v5").unwrapped.fullpath).read_text()
    Path("dry.xml").write_text(text.replace('damping="1"', 'damping="1" frictionloss="5"'))
    assert_agrees("InvertedPendulum-v5", xml_file="./dry.xml")


@pytest.mark.slow
def test_a_robot_far_from_its_start_keeps_its_precision():
    robot = Robot(TASKS["Swimmer-v5"](frame_skip=1))
    state = jax.jit(robot.reset)(KEY)
    far = state.replace(qpos=state.qpos.at[:2].add(1024), position=state.position + 1024)
    near, far = jax.device_get([jax.jit(robot.step)(x, jnp.ones(2)) for x in (state, far)])
    assert far.reward == pytest.approx(float(near.reward), abs=1e-6)
    assert far.metrics["x_position"] == pytest.approx(1024 + float(near.metrics["x_position"]))


def test_the_solver_finds_the_minimum_from_any_start():
    """Stiff rows at random, among which full Newton steps cycle."""

    def gradient_at_solution(key):
        rows, references, forces, flags = jax.random.split(key, 4)
        matrix = jax.random.normal(rows, (12, 4))
        reference = jax.random.normal(references, (12, 1)) - 1
        kind = constraints.Rows(
            jacobian=lambda qacc: (matrix @ qacc)[:, None],
            hessian=lambda weights: (weights * matrix).T @ matrix,
            stiffness=jnp.full((12, 1), 300.0),
            reference=reference,
        )
        force = 10 * jax.random.normal(forces, (4,))
        start = jax.random.bernoulli(flags, shape=(12,))
        qacc, _, _ = constraints.solve(jnp.eye(4), force, [kind], start)
        return qacc - force + 300 * matrix.T @ jnp.minimum(matrix @ qacc - reference[:, 0], 0)

    gradients = jax.jit(jax.vmap(gradient_at_solution))(jax.random.split(KEY, 2000))
    assert abs(gradients).max() < 0.02


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"healthy_z_range": "1,0"}, "healthy_z_range takes a low and a high"),
        ({"healthy_z_range": 1}, "healthy_z_range takes a low and a high"),
        ({"frame_skip": 0}, "frame_skip must be between"),
        ({"xml_file": "none.xml"}, "xml_file none.xml cannot be simulated"),
        ({"main_body": "tail"}, "lacks what the task reads.*tail"),
        ({"ctrl_cost": 1}, "ctrl_cost_weight"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, message):
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.make_env("mjx:Ant-v5", **settings)


@pytest.mark.slow
def test_a_run_on_a_changed_model_is_filmed_and_plays_gymnasiums_task(tmp_path):
    settings = {"env.randomize.body_mass": (0.5, 2), "env.max_episode_steps": 30}
    env_id = "InvertedPendulum-v5"
    train(small("ppo"), f"mjx:{env_id}", steps=64, out=tmp_path, **settings)
    run = jaxrl.load(tmp_path)
    assert run.summary["physics"] == "kernel"
    assert run.render("run.gif").content.startswith(b"GIF")
    here = run.score(64)["eval_return"]
    there = run.score(64, env=jaxrl.make_env(env_id, max_episode_steps=30))["eval_return"]
    assert here == pytest.approx(there, rel=0.15)
