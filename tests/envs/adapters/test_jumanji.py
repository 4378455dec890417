"""Jumanji's real environments. Sokoban downloads its levels, so nothing here builds it."""

import jax
import jumanji
import numpy as np
import pytest
from jumanji.wrappers import AutoResetWrapper

import jaxrl
from jaxrl.envs.checked import checked_reset, checked_step, example_action
from jaxrl.envs.families import env_ids
from jaxrl.envs.registry import env_settings
from jaxrl.testing import check_env
from tests.probes import KEY
from tests.runs.tools import train

TASKS = [each for each in env_ids("jumanji") if "Sokoban" not in each]
UP = 0


@pytest.mark.slow(in_ci="Game2048|Minesweeper|MultiCVRP|LevelBased")
@pytest.mark.parametrize("env_id", TASKS)
def test_every_task_steps_within_its_spec(env_id):
    env = jaxrl.make_env(env_id)

    def step():
        state, _ = checked_reset(env, KEY, None)
        return checked_step(env, state, example_action(env.spec), KEY, None)[1]

    assert jax.eval_shape(step).obs.keys() == env.spec.observation_space.spaces.keys()


def test_the_time_limit_is_a_truncation_unless_the_snake_dies_too():
    env = jaxrl.make_env("jumanji:Snake-v1", num_rows="2", num_cols=3, time_limit=1)
    assert env.spec.max_episode_steps == 1

    @jax.jit
    @jax.vmap
    def first_step(key):
        state, obs = env.reset(key, None)
        return obs["action_mask"][UP], env.step(state, np.int32(UP), key, None)[1]

    survives, outcome = first_step(jax.random.split(KEY, 16))
    assert 0 < survives.sum() < 16
    np.testing.assert_array_equal(outcome.truncated, survives)
    np.testing.assert_array_equal(outcome.terminated, ~survives)
    assert outcome.obs["step_count"].tolist() == [1] * 16


def test_masks_are_joint_or_by_agent_as_the_task_has_them():
    assert jaxrl.make_env("jumanji:Tetris-v0").spec.flat_action_space == jaxrl.Discrete(40)
    assert jaxrl.make_env("jumanji:Cleaner-v0").spec.flat_action_space.counts == (4, 4, 4)


def test_an_object_is_adapted_and_a_wrapped_one_refused():
    theirs = jumanji.make("Snake-v1", num_rows=4)
    assert jaxrl.make_env(theirs).spec.observation_space.spaces["grid"].shape == (4, 12, 5)
    with pytest.raises(jaxrl.InputError, match="must be unwrapped"):
        jaxrl.make_env(AutoResetWrapper(theirs))


def test_settings_are_listed_without_building_the_task(monkeypatch):
    monkeypatch.delattr(jumanji, "make")
    assert "time_limit" in env_settings("jumanji:Maze-v0")


@pytest.mark.slow
def test_a_picture_shows_the_state_and_leaves_no_figure_open():
    from matplotlib import pyplot

    env, figures = jaxrl.make_env("jumanji:Snake-v1"), pyplot.get_fignums()
    # Outside `jit`, where the key that a state holds is no tracer.
    states = (checked_reset(env, key, None)[0] for key in jax.random.split(KEY))
    first, second = (env.render(jax.device_get(state), None) for state in states)
    assert (first.shape, first.dtype) == ((500, 500, 3), np.uint8)
    assert (first != second).any()
    assert pyplot.get_fignums() == figures


@pytest.mark.slow(in_ci="ppo")
@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_an_agent_makes_no_move_that_a_joint_mask_forbids(algorithm):
    check_env("jumanji:Minesweeper-v0")
    run = train(algorithm, "jumanji:Minesweeper-v0", steps=8192, eval_episodes=2)
    episode = run.rollout(explore=True)
    rows, columns = episode.action.T
    assert episode.obs["action_mask"][np.arange(len(rows)), rows, columns].all()
