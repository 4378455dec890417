"""Tiny Gymnasium environments. Workers import this, so it does not import JAX."""

import os
import signal

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv


class Tagged(gymnasium.Env):
    """Pays 1 a step, and observes the time, a tag drawn at the start, and the last action.

    A tag above a half terminates on step 3; otherwise the time limit is needed.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float64)
    action_space = spaces.Box(np.array([2, -10]), np.array([4, 0]), dtype=np.float64)

    def __init__(self, pay=1.0):
        self.pay, self.steps, self.obs = pay, 0, np.zeros(4)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        # The same array every time, as simulators often give.
        self.obs[:] = 0, self.np_random.random(), 0, 0
        return self.obs, {"time": -100}

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps += 1
        self.obs[0] += 1
        self.obs[2:] = action
        time, ends = self.obs[0], bool(self.obs[0] == 3 and self.obs[1] > 0.5)
        info = {"time": time, "name": "text"} | ({"is_success": True} if time == 3 else {})
        return self.obs, self.pay, ends, False, info


gymnasium.register("Tagged-v0", Tagged, max_episode_steps=3, disable_env_checker=True)
TAGGED = "gym:tests.host_probes:Tagged-v0"


def tagged():
    return gymnasium.wrappers.TimeLimit(Tagged(), 3)


def vector(mode, make=tagged, count=2):
    return SyncVectorEnv([make] * count, autoreset_mode=mode, copy=False)


def in_processes(make=tagged, count=2):
    return AsyncVectorEnv([make] * count, context="spawn")


class StubbornError(Exception):
    """Cannot be unpickled."""

    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


class Fragile(Tagged):
    """Fails on its 50th step, in the given way."""

    def __init__(self, how):
        super().__init__()
        self.how = how

    def step(self, action):
        result = super().step(action)
        if self.steps != 50:
            return result
        if self.how == "raises":
            raise StubbornError("the gears", "jammed")
        if self.how == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.how == "signals":
            signal.raise_signal(signal.SIGINT)
        self.obs[1] = np.nan
        return result


gymnasium.register("Fragile-v0", Fragile, max_episode_steps=3, disable_env_checker=True)
FRAGILE = "gym:tests.host_probes:Fragile-v0"


class Doors(gymnasium.Env):
    """Door i pays i, but only one or two are open, and a closed one raises."""

    observation_space, action_space = spaces.Discrete(3, start=5), spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self._draw()

    def step(self, action):
        assert self.open[action]
        obs, info = self._draw()
        return obs, float(action), False, False, info

    def _draw(self):
        best = int(self.np_random.integers(3))
        self.open = np.isin(range(4), [0, best])
        return 5 + best, self._info()

    def _info(self):
        return {"action_mask": self.open.astype(np.int8)}


class DoorsByMethod(Doors):
    def action_masks(self):
        return self.open.tolist()

    def _info(self):
        return {}


class Line(gymnasium.Env):
    """Walks from 0 towards the goal 3 whatever the action, or with `falls` only as far as 2."""

    observation_space = spaces.Dict(
        dict.fromkeys(["observation", "achieved_goal", "desired_goal"], spaces.Box(0, 9, (1,)))
    )
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, falls=False):
        self.falls, self.calls = falls, []

    def reset(self, seed=None, options=None):
        self.place = 0
        return self._observe(), {}

    def step(self, action):
        self.place += 1
        ends = self.place == (2 if self.falls else 3)
        return self._observe(), (self.place == 3) - 1.0, ends, False, {"success": self.place == 3}

    def compute_reward(self, achieved, desired, info):
        self.calls.append(len(achieved))
        return (achieved == desired).all(axis=-1) - 1.0

    def _observe(self):
        place = np.float32([self.place])
        return {"observation": place, "achieved_goal": place, "desired_goal": np.float32([3])}


class LineThatSaysItEnds(Line):
    def compute_terminated(self, achieved, desired, info):
        """One bool for a whole batch, as in gymnasium-robotics' mazes."""
        return bool(np.linalg.norm(achieved - desired) < 0.5)


class Name(gymnasium.Env):
    """Each episode of one step shows 100 or 110, and pays 20 for naming which."""

    observation_space = spaces.Box(100, 110, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        return np.float32([100 + 10 * self.side]), {}

    def step(self, action):
        return np.float32([100 + 10 * self.side]), 20.0 * (action == self.side), True, False, {}


def normalized():
    """In the wrappers of CleanRL's scripts."""
    wrappers = gymnasium.wrappers
    env = wrappers.NormalizeObservation(Name())
    env = wrappers.TransformObservation(env, lambda obs: obs.clip(-10, 10), env.observation_space)
    return wrappers.ClipReward(wrappers.NormalizeReward(env), -10, 10)


class Bytes(Name):
    """Observes 100 or 110 in a space of integers that need 64 bits."""

    observation_space = spaces.Box(0, 10**10, (1,), np.int64)


gymnasium.register("Bytes-v0", Bytes, disable_env_checker=True)
BYTES = "gym:tests.host_probes:Bytes-v0"
