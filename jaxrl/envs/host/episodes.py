"""The episodes under way in host environments."""

from typing import NamedTuple

import jax
import numpy as np

from jaxrl.core.types import SUCCESS, PyTree
from jaxrl.envs.host.base import HostStep, HostVector, blaming_the_environment


class Figures(NamedTuple):
    """The numbers of a step, in `[..., env]` arrays. They reach the device as rows of one array.

    Attributes:
        reward: The one to learn from.
        terminated: As learning sees it.
        truncated: As learning sees it.
        is_step: False where the copy took no action.
        is_over: Whether the episode ended, in the environment's own terms.
        total_reward: The reported rewards of the episode so far.
        length: Its steps so far.
    """

    reward: PyTree
    terminated: PyTree
    truncated: PyTree
    is_step: PyTree
    is_over: PyTree
    total_reward: PyTree
    length: PyTree


class HostEpisodes:
    """Keeps count of episodes, and ends those that give NaN.

    Attributes:
        obs: The observations to act on.
        is_fresh: Where those begin an episode, as learning sees it.
        ended: Where the last step ended an episode, or broke it.
    """

    def __init__(self, vector: HostVector, seeds: list[int]) -> None:
        self._vector = vector
        with blaming_the_environment():
            self.obs = vector.reset(seeds)
        self.is_fresh, self.ended = np.ones(len(seeds), bool), np.zeros(len(seeds), bool)
        self._total_reward, self._length = np.zeros((2, len(seeds)))

    def step(
        self, actions: np.ndarray, wanted: np.ndarray | None = None, *, restarts: bool = True
    ) -> tuple[HostStep, Figures]:
        """Takes `[env, ...]` actions in the environment's own space."""
        with blaming_the_environment():
            step = self._vector.step(actions, wanted)
            is_over = step.terminated | step.truncated
            self.ended = (is_over | ~_is_finite(step)) & step.is_step
            any_ended = restarts and self.ended.any()
            self.obs = self._vector.restart(self.ended, step) if any_ended else step.obs
        # As gymnasium-robotics' mazes call it.
        if "success" in step.info:
            step.info.setdefault(SUCCESS, step.info["success"])
        total_reward, length = self._total_reward + step.score, self._length + step.is_step
        terminated = step.terminated if step.lost_life is None else step.terminated | step.lost_life
        self.is_fresh = self.ended | terminated | ~step.is_step
        self._total_reward, self._length = total_reward, length
        if any_ended:
            self._total_reward, self._length = np.where(self.ended, 0.0, (total_reward, length))
        reward = step.score if step.reward is None else step.reward
        return step, Figures(
            reward, terminated, step.truncated, step.is_step, is_over, total_reward, length
        )


def draw_seeds(entropy: list[int], count: int) -> list[int]:
    """Seeds for resets, of 31 bits, which every environment takes."""
    return [int(word >> 1) for word in np.random.SeedSequence(entropy).generate_state(count)]


def _is_finite(step: HostStep) -> np.ndarray:
    finite: np.ndarray = np.isfinite(step.score)
    for part in jax.tree.leaves(step.obs):
        if part.dtype.kind == "f":
            finite &= np.isfinite(part).reshape(len(part), -1).all(axis=1)
    return finite
