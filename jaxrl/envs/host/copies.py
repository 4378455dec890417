"""Single Gymnasium environments in one process. Workers import this, so it does not import JAX."""

import contextlib
from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium

from jaxrl.envs.quiet import log_mujoco_warnings

GymEnv = gymnasium.Env[Any, Any]


class Copies:
    """Resets and steps those copies that the keys of a dict name, and never resets by itself.

    A mask from the method `action_masks` is put into the info, where other environments have it.
    """

    def __init__(self, make: Callable[[], GymEnv], indices: list[int], asks_mask: bool) -> None:
        self.envs: dict[int, GymEnv] = {}
        self._asks_mask = asks_mask
        with contextlib.ExitStack() as unfinished:
            unfinished.callback(self.close)
            for index in indices:
                self.envs[index] = make()
            unfinished.pop_all()
        log_mujoco_warnings()

    def reset(self, seeds: dict[int, int | None]) -> dict[int, tuple[Any, ...]]:
        """`(obs, info)` by index."""
        return {i: self._finish(i, self.envs[i].reset(seed=seed)) for i, seed in seeds.items()}

    def step(self, actions: dict[int, Any]) -> dict[int, tuple[Any, ...]]:
        """`(obs, reward, terminated, truncated, info)` by index."""
        return {i: self._finish(i, self.envs[i].step(action)) for i, action in actions.items()}

    def close(self) -> None:
        """Closes all, even if one raises."""
        with contextlib.ExitStack() as stack:
            for env in self.envs.values():
                stack.callback(env.close)

    def _finish(self, index: int, result: tuple[Any, ...]) -> tuple[Any, ...]:
        if not self._asks_mask:
            return result
        mask = self.envs[index].get_wrapper_attr("action_masks")()
        return (*result[:-1], {**result[-1], "action_mask": mask})


class ActionRepeat(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Holds each action for `repeat` steps, or to the episode's end, and sums the rewards."""

    def __init__(self, env: GymEnv, repeat: int) -> None:
        super().__init__(env)
        self._repeat = repeat

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        total: Any = 0.0
        for _ in range(self._repeat):
            obs, reward, terminated, truncated, info = self.env.step(action)
            total = total + reward
            if terminated or truncated:
                break
        return obs, total, terminated, truncated, info


def build(make: Callable[[], GymEnv], limit: int | None, repeat: int) -> GymEnv:
    """Applies the settings that every environment takes."""
    return wrap(make(), limit, repeat)


def wrap(env: GymEnv, limit: int | None, repeat: int) -> GymEnv:
    """The limit counts the environment's own steps."""
    env = env if limit is None else gymnasium.wrappers.TimeLimit(env, limit)
    return env if repeat == 1 else ActionRepeat(env, repeat)
