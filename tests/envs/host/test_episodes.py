"""The host's side alone, without an agent."""

import contextlib
import functools
import multiprocessing
import os
import pickle
import threading
import time

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from gymnasium.wrappers.vector import RecordEpisodeStatistics

import jaxrl
from jaxrl.envs.host.episodes import HostEpisodes
from tests.host_probes import TAGGED, Doors, DoorsByMethod, Fragile, Tagged, tagged, vector

ACTIONS = np.array([[3, -5], [3, -5]], np.float32)
FORMS = {"single": lambda make: make} | {
    mode.value: functools.partial(vector, mode) for mode in AutoresetMode
}


def play(env, steps, act=lambda obs: ACTIONS):
    with env.open(2) as copies:
        episodes = HostEpisodes(copies, [1, 2])
        return [(episodes.obs, *episodes.step(act(episodes.obs))) for _ in range(steps)]


@pytest.mark.parametrize("by_id", [True, False])
def test_action_repeat_stops_at_the_limit_which_counts_own_steps(by_id):
    env = jaxrl.make_env(TAGGED if by_id else Tagged, action_repeat=4, max_episode_steps=2)
    ((_, step, figures),) = play(env, 1)
    assert (env.spec.max_episode_steps, step.score.tolist()) == (1, [2, 2])
    assert figures.truncated.all()


@pytest.mark.parametrize("form", FORMS)
def test_a_copy_that_gives_nan_starts_afresh(form):
    rows = play(jaxrl.make_env(FORMS[form](lambda: TimeLimit(Fragile("nan"), 3))), 80)
    assert np.isfinite([obs for obs, *_ in rows]).all()
    assert np.isnan([step.obs for _, step, _ in rows]).sum() == 2
    ended = [figures.length[figures.is_over] for *_, figures in rows]
    assert set(np.concatenate(ended)) == {3}


@pytest.mark.parametrize(
    ("form", "kind"), [*((form, Doors) for form in FORMS), ("single", DoorsByMethod)]
)
def test_a_mask_belongs_to_its_observation_even_a_final_one(form, kind):
    env = jaxrl.make_env(FORMS[form](lambda: TimeLimit(kind(), 2)))
    rows = play(env, 20, act=lambda obs: obs["observation"] - 5)
    for obs in [each for before, step, _ in rows for each in (before, step.obs)]:
        expected = [np.isin(range(4), [0, best - 5]) for best in obs["observation"]]
        np.testing.assert_array_equal(obs["action_mask"], expected)
    unmasked = jaxrl.make_env(FORMS[form](kind), action_mask=False)
    assert unmasked.spec.observation_space == jaxrl.Discrete(3, start=5)


def test_a_vector_class_of_its_own_gives_no_reset_as_a_step():
    env = jaxrl.make_env(gymnasium.make_vec("CartPole-v1", 2))
    rows = play(env, 60, act=lambda obs: np.ones(2, np.int32))
    for _, step, figures in rows:
        np.testing.assert_array_equal(step.score, step.is_step)
        np.testing.assert_array_equal(figures.total_reward, figures.length)
    assert not np.all([step.is_step for _, step, _ in rows])


def test_a_worker_may_print(capfd):
    class Chatty(Tagged):
        def step(self, action):
            print("a word", flush=True)
            return super().step(action)

    ((_, step, _),) = play(jaxrl.make_env(Chatty, workers=1), 1)
    assert step.score.tolist() == [1, 1]
    assert capfd.readouterr().err == "a word\n" * 2


def test_a_function_that_builds_nothing_counts_as_the_object():
    for env in (tagged(), vector(AutoresetMode.NEXT_STEP)):
        assert jaxrl.make_env(lambda env=env: env).is_borrowed
    assert not jaxrl.make_env(tagged).is_borrowed


def test_a_worker_knows_the_ids_of_this_process(monkeypatch):
    local = gymnasium.envs.registration.EnvSpec("Local-v0", altered(), disable_env_checker=True)
    monkeypatch.setitem(gymnasium.registry, "Local-v0", local)
    ((_, step, _),) = play(jaxrl.make_env(lambda: gymnasium.make("Local-v0", pay=2), workers=1), 1)
    assert step.score.tolist() == [2, 2]


def test_a_workers_death_shows_although_its_child_lives_and_ends_that_too(tmp_path):
    def step(self, action):
        server = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        server.start()
        (tmp_path / "pid").write_text(str(server.pid))
        os._exit(7)

    with pytest.raises(jaxrl.EnvError, match="died with status 7"):
        play(jaxrl.make_env(altered(step=step), workers=1), 1)
    with contextlib.suppress(psutil.NoSuchProcess):
        server = psutil.Process(int((tmp_path / "pid").read_text()))
        psutil.wait_procs([server], timeout=1)
        assert server.status() == psutil.STATUS_ZOMBIE


def test_a_vectors_info_keeps_numpy_booleans_and_nested_masks():
    class Reports(Tagged):
        def step(self, action):
            return *super().step(action)[:4], {"is_success": np.True_}

    envs = SyncVectorEnv([lambda: TimeLimit(Reports(), 1), Reports])
    ((_, step, _),) = play(jaxrl.make_env(RecordEpisodeStatistics(envs)), 1)
    np.testing.assert_array_equal(step.info["is_success"], [1, 1])
    np.testing.assert_array_equal(step.info["episode/r"], [1, np.nan])


def test_a_reset_that_a_worker_still_owes_is_no_step():
    envs = AsyncVectorEnv([tagged] * 2, shared_memory=False, context="spawn")
    with contextlib.closing(envs), jaxrl.make_env(envs).open(2) as copies:
        for _ in range(2):
            episodes = HostEpisodes(copies, [1, 2])
            while not episodes.ended.all():
                _, figures = episodes.step(ACTIONS)
            assert figures.length.tolist() == [3, 3]


def test_what_may_differ_from_the_users_intent_warns():
    with pytest.warns(UserWarning, match="action_masks"):
        jaxrl.make_env(vector(AutoresetMode.NEXT_STEP, DoorsByMethod))


def test_the_copy_of_a_mujoco_task_has_the_users_changes_and_a_state_of_its_own():
    def height_after_a_step(env):
        with env.open(1) as copies:
            return HostEpisodes(copies, [0]).step(np.zeros((1, 3)))[0].obs[0, 0]

    hopper = gymnasium.make("Hopper-v5")
    env = jaxrl.make_env(hopper)
    usual = height_after_a_step(env)
    hopper.unwrapped.model.opt.gravity[2] = -100
    heavy = height_after_a_step(env)
    hopper.reset()
    assert height_after_a_step(env.spare()) == heavy < usual
    assert hopper.unwrapped.data.time == 0


def test_processes_that_would_lose_the_final_observation_are_refused():
    envs = AsyncVectorEnv([tagged], context="spawn", autoreset_mode=AutoresetMode.SAME_STEP)
    with contextlib.closing(envs), pytest.raises(jaxrl.InputError, match="reuses"):
        jaxrl.make_env(envs)


def altered(**attributes):
    return type("Altered", (Tagged,), attributes)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (altered(observation_space=gymnasium.spaces.Text(5)), {}, "observation_space: a Text"),
        (altered(observation_space=gymnasium.spaces.Box(0, 1, (3,))), {}, r"the shape \(4,\)"),
        (altered(reset=lambda self, seed: np.zeros(4)), {}, r"must return \(obs, info\)"),
        (lambda: gymnasium.wrappers.ClipAction(tagged()), {}, "leave out Gymnasium's ClipAction"),
        (tagged(), {"workers": 2}, "workers need a function"),
        (lambda lock=threading.Lock(): tagged(), {"workers": 2}, "cannot be sent"),  # noqa: B008
        (vector(AutoresetMode.SAME_STEP), {"action_repeat": 2}, "action_repeat cannot be applied"),
        (tagged, {"pay": 2}, "unknown setting"),
    ],
)
def test_bad_input(env, settings, message):
    with pytest.raises(jaxrl.InputError, match=message):
        play(jaxrl.make_env(env, **settings), 1)


def test_an_environment_around_a_users_object_is_pickled_with_it():
    env = pickle.loads(pickle.dumps(jaxrl.make_env(gymnasium.make("CartPole-v1"))))
    with env.open(1) as vector:
        assert vector.reset([0]).shape == (1, 4)
