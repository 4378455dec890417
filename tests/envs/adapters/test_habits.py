"""Environments of Brax, Playground, gymnax and Atari as people write and use them."""

import collections
import types

import brax.envs
import gymnax
import jax
import jax.numpy as jnp
import mujoco_playground
import numpy as np
import pytest
from gymnax.environments.classic_control import pendulum

import jaxrl
from jaxrl.envs.checked import checked_reset, checked_step
from jaxrl.envs.host.episodes import HostEpisodes
from jaxrl.runs.config.resolve import resolve
from tests.probes import KEY, Probe, gather, small

AGENT = small("ppo")


class Plain(brax.envs.Env):
    observation_size = 1
    action_size = 1
    backend = "none"

    def reset(self, rng):
        return brax.envs.State(None, jnp.zeros(1), jnp.zeros(()), jnp.zeros(()), {"gap": 0}, {})

    def step(self, state, action):
        state.metrics.update(gap=jnp.float32(0.5))
        return state.replace(obs=jnp.full(1, state.info["steps"], jnp.float32))


class Placeholder(Plain):
    def reset(self, rng):
        return super().reset(rng).replace(info={"steps": 0})


class CountsByTen(Placeholder):
    def step(self, state, action):
        state = super().step(state, action)
        return state.replace(info={"steps": state.info["steps"] + 10})


@pytest.mark.parametrize(("kind", "stride"), [(Plain, 1), (Placeholder, 1), (CountsByTen, 10)])
def test_brax_environments_read_their_steps_and_may_start_a_metric_as_0(kind, stride):
    _, transitions, metrics = gather(AGENT, jaxrl.make_env(kind(), max_episode_steps=3), 1, 5)
    assert transitions.next_obs.ravel().tolist() == [stride * x for x in (0, 1, 2, 0, 1)]
    assert metrics["info/gap"] == 0.5


def test_a_brax_environments_own_truncation_is_no_termination():
    class Limited(Plain):
        def reset(self, rng):
            return super().reset(rng).replace(info={"truncation": 0.0})

        def step(self, state, action):
            done = (state.info["steps"] == 1).astype(jnp.float32)
            return state.replace(done=done, info=state.info | {"truncation": done})

    _, transitions, _ = gather(AGENT, jaxrl.make_env(Limited()), 1, 2)
    assert transitions.truncated.ravel().tolist() == [False, True]
    assert not transitions.terminated.any()


def is_precise(function, *arguments):
    """Says whether it has matmuls, all at the highest precision."""
    program = jax.jit(function).lower(*arguments).as_text().splitlines()
    return {"HIGHEST, HIGHEST" in line for line in program if "stablehlo.dot_general" in line} == {
        True
    }


@pytest.mark.slow
def test_physics_is_traced_at_the_highest_precision():
    robot = jaxrl.make_env("brax:inverted_pendulum", backend="spring", kernel=False)
    state, _ = jax.eval_shape(robot.reset, KEY, None)
    assert is_precise(robot.reset, KEY, None)
    assert is_precise(robot.step, state, jnp.zeros(1), KEY, None)

    own = Probe(lambda time: jnp.ones(2) @ jnp.ones(2), lambda time, action: action @ action)
    assert is_precise(lambda: checked_reset(own, KEY, None))
    assert is_precise(lambda: checked_step(own, jnp.int32(0), jnp.ones(1), KEY, None))

    plant = jaxrl.control.Plant(lambda x, u: jnp.eye(1) @ x + u, ([-1], [1]), (-1, 1))
    assert is_precise(plant.advance, jnp.zeros(1), jnp.zeros(1), None)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "radius"), [("ReacherEasy", 0.05), ("ReacherHard", 0.015)])
def test_playgrounds_reachers_are_built(name, radius):
    model = jaxrl.make_env(f"playground:{name}").playground_env.mj_model
    assert model.geom("target").size[0] == radius


def test_playgrounds_manipulation_tasks_measure_an_angle():
    """They download their models, so only the method that crashed is called."""
    jaxrl.envs.families.env_ids("playground")
    tasks = mujoco_playground.manipulation._envs  # noqa: SLF001
    upright = jnp.array([1.0, 0, 0, 0])
    turned = jnp.array([np.cos(0.25), np.sin(0.25), 0, 0])
    leap = types.SimpleNamespace(
        get_cube_orientation=lambda data: turned, get_cube_goal_orientation=lambda data: upright
    )
    error = tasks["LeapCubeReorient"]._cube_orientation_error(leap, None)  # noqa: SLF001
    assert error == pytest.approx(0.5)
    error = tasks["PandaRobotiqPushCube"]._orientation_error(None, turned, upright)  # noqa: SLF001
    assert error == pytest.approx(0.5)


class Cart(mujoco_playground.MjxEnv):
    xml_path = mj_model = mjx_model = None
    action_size = 1

    def reset(self, rng):
        return mujoco_playground.State(None, jnp.zeros(1), jnp.zeros(()), jnp.zeros(()), {}, {})

    def step(self, state, action):
        return state.replace(reward=jnp.ones(()))


def cart_config():
    from ml_collections import config_dict

    return config_dict.create(ctrl_dt=0.1, sim_dt=0.1, episode_length=4)


def test_an_environment_that_a_user_registers_with_playground_is_found(monkeypatch):
    suite = mujoco_playground.dm_control_suite
    for registry in ("_envs", "_cfgs"):
        monkeypatch.setattr(suite, registry, dict(getattr(suite, registry)))
    suite.register_environment("Cart", Cart, cart_config)
    assert gather(AGENT, jaxrl.make_env("playground:Cart"), 1, 4)[2]["episode_return"] == 4


def test_a_playground_wrapper_is_judged_by_what_it_is_and_not_by_its_file():
    wrapper = mujoco_playground.wrapper
    own = type("Own", (wrapper.Wrapper,), {"__module__": "my_wrappers"})
    assert jaxrl.make_env(own(Cart(cart_config()))).spec.max_episode_steps == 4
    disguised = type("Own", (wrapper.Wrapper,), {"__module__": "mine"})
    with pytest.raises(jaxrl.InputError, match="training wrappers"):
        jaxrl.make_env(disguised(wrapper.wrap_for_brax_training(Cart(cart_config()))))


def gymnax_ends(kind, steps, **settings):
    """The steps that terminate, and those that are truncated, under a limit of 3."""
    params = gymnax.make("Pendulum-v1")[1].replace(max_steps_in_episode=3)
    _, transitions, _ = gather(AGENT, jaxrl.make_env((kind(), params), **settings), 1, steps)
    return [np.flatnonzero(x).tolist() for x in (transitions.terminated, transitions.truncated)]


def test_a_gymnax_environments_own_truncation_counts():
    class Early(pendulum.Pendulum):
        def is_truncated(self, state, params):
            return state.time >= 2

    class Unchanged(pendulum.Pendulum):
        pass

    assert gymnax_ends(Early, 4) == [[], [1, 3]]
    assert gymnax_ends(Unchanged, 5, max_episode_steps=5) == [[], [4]]


@pytest.mark.parametrize("falls", [False, True])
def test_a_time_limit_within_gymnaxs_done_is_no_termination(falls):
    class OldStyle(pendulum.Pendulum):
        def reset_env(self, key, params):
            obs, state = super().reset_env(key, params)
            return obs, state.replace(theta=0.0)

        def step_env(self, key, state, action, params):
            state = state.replace(time=state.time + 1, theta=state.theta + 1)
            done = (state.time >= params.max_steps_in_episode) | (falls & (state.theta == 3))
            return jnp.zeros(3), state, 1.0, done, {}

    assert gymnax_ends(OldStyle, 3) == [[2] if falls else [], [2]]


def test_a_gymnax_state_may_be_a_named_tuple():
    state_class = collections.namedtuple("State", ["time"])

    class Counts(pendulum.Pendulum):
        def reset_env(self, key, params):
            return jnp.zeros(3), state_class(0)

        def step_env(self, key, state, action, params):
            return jnp.zeros(3), state_class(state.time + 1), 1.0, state.time == 2, {}

    assert gymnax_ends(Counts, 3) == [[], [2]]


def test_fire_is_pressed_after_a_lost_life_so_that_an_idle_game_of_breakout_ends():
    with jaxrl.make_env("atari:breakout").open(1) as games:
        episodes = HostEpisodes(games, [0])
        lost = []
        while not episodes.ended[0] and len(lost) < 1000:
            lost.append(episodes.step(np.zeros(1, np.int32))[0].lost_life[0])
    assert episodes.ended[0]
    assert sum(lost) == 4


@pytest.mark.parametrize(("backend", "side"), [("cpu", 42), ("gpu", 84)])
def test_pong_has_small_frames_on_a_cpu_only(backend, side, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    _, env = resolve("ppo", "atari:pong", {})
    assert env.spec.observation_space.shape == (4, side, side)


@pytest.mark.parametrize("task", ["gym:HalfCheetah-v5", "gym:Hopper-v5", "atari:breakout"])
def test_the_presets_after_cleanrl_have_its_value_loss(task):
    agent = resolve("ppo", task, {})[0].agent
    # It weighs half the squared error by 0.5, and clips values as it clips the ratio.
    assert agent.value_coef == 0.5 * 0.5
    assert agent.value_clip_range == agent.clip_range
