"""Evaluation and the training of a Python environment must not disturb each other."""

import functools
import random

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl
from tests.probes import KEY, small
from tests.runs.tools import resume, train

AGENT = small("ppo")


class Walk(gymnasium.Env):
    """Pays 1 on each of 3 steps."""

    observation_space = spaces.Box(0, 10, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), 1.0, self.time == 3, False, self.info()

    def info(self):
        return {}


def training_starts(eval_every):
    starts = {}

    class Draw(Walk):
        def reset(self, *, seed=None, options=None):
            if seed is not None:
                np.random.seed(seed)
                random.seed(seed)
            starts.setdefault(self, []).append((np.random.random(), random.random()))
            return super().reset(seed=seed)

    train(AGENT, Draw, steps=96, eval_every=eval_every)
    return max(starts.values(), key=len)


@pytest.mark.slow
def test_evaluation_leaves_the_global_generators_to_training():
    alone = training_starts(eval_every=0)
    assert len(set(alone)) == 33
    assert training_starts(eval_every=16) == alone


def test_eval_seed_chooses_the_episodes_of_an_environment_that_draws_from_them():
    class Lottery(Walk):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, np.random.random() + random.random(), *rest

    run = train(AGENT, Lottery, steps=16)
    first, again, other = (run.evaluate(eval_seed=seed).tolist() for seed in (0, 0, 1))
    assert first == again != other
    with pytest.raises(AssertionError, match="the same seed and actions give other episodes"):
        jaxrl.testing.check_env(jaxrl.make_env(Lottery, max_episode_steps=4))


def test_building_an_environment_leaves_the_global_generators_alone():
    class Seeding(Walk):
        def __init__(self):
            np.random.seed(0)

    np.random.seed(1)
    jaxrl.make_env(Seeding)
    assert np.random.random() == np.random.RandomState(1).random()


def counted(limit=np.inf):
    """A class that notes how many of it were open at once, and allows no more than `limit`."""

    class Counted(Walk):
        open = most = steps = 0

        def __init__(self):
            if Counted.open >= limit:
                raise RuntimeError("the device is busy")
            Counted.open += 1
            Counted.most = max(Counted.most, Counted.open)

        def step(self, action):
            Counted.steps += 1
            return super().step(action)

        def close(self):
            Counted.open -= 1

    return Counted


@pytest.mark.slow
@pytest.mark.parametrize("way", ["class", "function", "wrapped", "id"])
def test_one_copy_at_a_time_is_open(way, monkeypatch):
    kind = counted()
    registration = gymnasium.envs.registration.EnvSpec("Once-v0", kind)
    monkeypatch.setitem(gymnasium.registry, "Once-v0", registration)
    env = {
        "class": kind,
        "function": lambda: kind(),
        "wrapped": lambda: gymnasium.make("Once-v0", max_episode_steps=9),
        "id": "gym:Once-v0",
    }[way]
    run = train(AGENT, env, steps=32, eval_every=0, eval_episodes=5)
    assert run.summary["eval_return"] == [3]
    assert run.evaluate(episodes=9).tolist() == [[3] * 9]
    assert jaxrl.evaluate(AGENT, run.policy().state, env, KEY, 2).tolist() == [3, 3]
    jaxrl.testing.check_env(jaxrl.make_env(env, max_episode_steps=4))
    assert (kind.most, kind.open) == (1, 0)


@pytest.mark.slow
def test_evaluation_opens_no_more_copies_than_num_envs():
    kind = counted()
    train(AGENT, kind, steps=64, num_envs=2, eval_every=32, eval_episodes=8)
    assert (kind.most, kind.open) == (2 + 2, 0)


@pytest.mark.slow
def test_a_simulator_that_exists_once_is_found_out_before_training():
    kind = counted(limit=1)
    with pytest.raises(jaxrl.InputError, match=r"the device is busy.*eval_every=0"):
        train(AGENT, kind, steps=64, eval_every=32)
    assert (kind.steps, kind.open) == (0, 0)
    # So short an episode makes the default evaluate early.
    with pytest.warns(UserWarning, match="evaluated at its end only"):
        run = train(AGENT, kind, steps=320, eval_episodes=1, **{"env.max_episode_steps": 3})
    assert run.summary["eval_return"] == [3]


def test_the_users_object_is_not_closed_when_a_function_hands_it_out():
    kind = counted()
    env = kind()
    assert jaxrl.make_env(lambda: env).is_borrowed
    assert kind.open == 1
    assert jaxrl.make_env(functools.cache(lambda: kind())).is_borrowed
    assert kind.open == 2


def test_a_simulator_that_connects_as_it_is_reset_is_found_out_too():
    connected = set()

    class Connects(Walk):
        def reset(self, **options):
            if connected - {self}:
                raise RuntimeError("the device is busy")
            connected.add(self)
            return super().reset(**options)

        def close(self):
            connected.discard(self)

    with pytest.raises(jaxrl.InputError, match=r"the device is busy.*eval_every=0"):
        train(AGENT, Connects, steps=64, eval_every=32)


@pytest.mark.slow(in_ci="2-bool|3-array|2-several")
@pytest.mark.parametrize(
    "flag", [True, np.array([True]), np.array([1.0, 1.0])], ids=["bool", "array", "several"]
)
@pytest.mark.parametrize("step", [2, 3])
def test_an_episode_that_reports_no_success_has_failed(flag, step):
    class Sometimes(Walk):
        episodes = 0

        def info(self):
            self.episodes += self.time == 1
            return {"is_success": flag} if self.episodes % 4 == 0 and self.time == step else {}

    run = train(AGENT, Sometimes, steps=48, log_every=48, eval_every=0, eval_episodes=8)
    assert run.metrics["success_rate"].tolist() == [[0.25]]
    assert run.summary["eval_success_rate"] == [0.25]
    assert run.score(episodes=3)["success_rate"] == 0


@pytest.mark.slow
def test_rows_without_a_success_have_the_rate_0_once_one_was_reported(tmp_path):
    class Lucky(Walk):
        is_first = True

        def info(self):
            is_lucky = self.time == 3 and Lucky.is_first
            Lucky.is_first &= not is_lucky
            return {"is_success": True} if is_lucky else {}

    train(AGENT, Lucky, steps=32, log_every=16, eval_every=0, out=tmp_path)
    run = resume(tmp_path, env=Lucky, steps=48)
    np.testing.assert_allclose(run.metrics["success_rate"], [[1 / 5, 0, 0]])
    assert run.summary["eval_success_rate"] == [0]


@pytest.mark.parametrize(("pay", "counted"), [(1.0, 1), (-1.0, -3)])
def test_an_episode_that_gives_nan_is_no_better_than_the_worst(pay, counted):
    class Glitch(Walk):
        """Every other episode breaks at its second step."""

        episodes = 0

        def step(self, action):
            obs, _, terminated, *_ = super().step(action)
            self.episodes += self.time == 1
            reward = np.nan if self.episodes % 2 and self.time == 2 else pay
            return obs, reward, terminated, False, {"is_success": True, "reward_pay": pay}

    summary = train(AGENT, Glitch, steps=16, eval_every=0, eval_episodes=4).summary
    assert summary["eval_return"] == summary["eval_sum/reward_pay"] == [(counted + 3 * pay) / 2]
    assert (summary["eval_success_rate"], summary["eval_dropped_episodes"]) == ([0.5], [2])
