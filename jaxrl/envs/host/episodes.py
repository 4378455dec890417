"""The episodes under way in host environments."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxrl.core.errors import blaming_the_environment
from jaxrl.core.observations import check_choices, unknown_choices
from jaxrl.core.signals import SUCCESS, signals_in
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import PyTree
from jaxrl.envs.host.base import HostStep, HostVector

# The per-agent fields come first.
_REWARDS = 2
_OLD_TIME_LIMIT = "TimeLimit.truncated"


class StepScalars(NamedTuple):
    """The numbers of a step, in `[..., env]` arrays. They reach the device as rows of one array.

    Attributes:
        reward: The reward to learn from; `[..., env, agent]` for several agents.
        total_reward: The reported rewards of the episode so far, of the same shape.
        terminated: Whether learning sees a termination, which a lost life is too.
        truncated: Whether learning sees a truncation.
        is_step: False where the copy took no action.
        is_over: Whether the episode ended, in the environment's own terms.
        length: The episode's steps so far.
    """

    reward: PyTree
    total_reward: PyTree
    terminated: PyTree
    truncated: PyTree
    is_step: PyTree
    is_over: PyTree
    length: PyTree

    @classmethod
    def rows(cls, spec: EnvSpec) -> int:
        """The number of rows when packed."""
        return len(cls._fields) + _REWARDS * (math.prod(spec.reward_shape) - 1)

    @staticmethod
    def pack(steps: Sequence["StepScalars"]) -> np.ndarray:
        """Packs the fields into one `[row, time, env]` array."""
        rows: Sequence[Any] = steps
        if steps[0].reward.ndim > 1:
            rows = [(*step.reward.T, *step.total_reward.T, *step[_REWARDS:]) for step in steps]
        return np.array(rows, np.float32).swapaxes(0, 1)

    @classmethod
    def unpack(cls, packed: jax.Array, spec: EnvSpec) -> Self:
        """The inverse of `pack`."""
        if not (agents := len(spec.agents)):
            return cls(*packed)
        rewards = packed[: _REWARDS * agents].reshape(_REWARDS, agents, *packed.shape[1:])
        return cls(*rewards.transpose(0, 2, 3, 1), *packed[_REWARDS * agents :])


class HostEpisodes:
    """Keeps count of episodes, and ends those that give NaN.

    Attributes:
        obs: The observations to act on.
        is_fresh: Where they begin an episode, as learning sees it.
        ended: Where the last step ended an episode, or broke it.
        is_broken: Where the last step gave infinity or NaN.
    """

    def __init__(
        self, vector: HostVector, seeds: list[int], signal_names: Sequence[str] = ()
    ) -> None:
        self._vector = vector
        self.spec = vector.spec
        self._signal_names = signal_names
        with blaming_the_environment():
            self.obs = vector.reset(seeds)
        self.is_fresh, self.ended = np.ones(len(seeds), bool), np.zeros(len(seeds), bool)
        self.is_broken = self.ended
        self._total_reward, self._length = np.zeros(()), np.zeros(len(seeds))
        self._success: np.ndarray | None = None
        self._reward_sums: dict[str, np.ndarray] = {}
        self._has_choices = bool(unknown_choices(vector.spec, self.obs))

    def step(
        self, actions: PyTree, wanted: np.ndarray | None = None, *, restarts: bool = True
    ) -> tuple[HostStep, StepScalars]:
        """Takes `[env, ...]` actions in the environment's own space."""
        with blaming_the_environment():
            step = _with_old_time_limit(self._vector.step(actions, wanted))
            is_over = step.terminated | step.truncated
            if self._has_choices:
                # Nothing looks at the observation of a termination.
                check_choices(self._vector.spec, self.obs, step.is_step)
                check_choices(self._vector.spec, step.obs, step.truncated & ~step.terminated)
            self.is_broken = ~_is_finite(step) & step.is_step
            self.ended = (is_over & step.is_step) | self.is_broken
            any_ended = restarts and self.ended.any()
            self.obs = self._vector.restart(self.ended, step) if any_ended else step.obs
        self._carry_success(step)
        step = step._replace(reward_sums=self._sum_signals(step))
        total_reward, length = self._total_reward + step.score, self._length + step.is_step
        terminated = step.terminated if step.lost_life is None else step.terminated | step.lost_life
        self.is_fresh = self.ended | terminated | ~step.is_step
        self._total_reward, self._length = total_reward, length
        if any_ended:
            self._total_reward = np.where(self.ended, 0.0, total_reward.T).T
            self._length = np.where(self.ended, 0.0, length)
        reward = step.score if step.reward is None else step.reward
        return step, StepScalars(
            reward, total_reward, terminated, step.truncated, step.is_step, is_over, length
        )

    def _sum_signals(self, step: HostStep) -> dict[str, np.ndarray]:
        """A step that leaves a signal out adds nothing to it."""
        sums = dict(self._reward_sums)
        for name, values in signals_in(step.info, self._signal_names).items():
            sums[name] = sums.get(name, 0) + np.where(step.is_step & ~np.isnan(values), values, 0)
        self._reward_sums = {name: np.where(self.ended, 0.0, x) for name, x in sums.items()}
        return sums

    def _carry_success(self, step: HostStep) -> None:
        """Where a step reports no success, the episode's last report stands."""
        # gymnasium-robotics' mazes call it `success`.
        reported = step.info.get(SUCCESS, step.info.get("success"))
        if reported is None and self._success is None:
            return
        success = np.full(len(self.ended), np.nan) if self._success is None else self._success
        if reported is not None:
            success = np.where(step.is_step & ~np.isnan(reported), reported, success)
        step.info[SUCCESS] = success
        self._success = np.where(self.ended, np.nan, success)


def pack_signals(steps: Sequence[HostStep], names: Sequence[str]) -> np.ndarray:
    """Some signals as one `[name, time, env]` array, with 0 where a step has given none."""
    absent = np.zeros(len(steps[0].is_step))
    rows = np.array([[step.info.get(name, absent) for step in steps] for name in names], np.float32)
    return np.where(np.isnan(rows), np.float32(0), rows)


def draw_seeds(entropy: list[int], count: int) -> list[int]:
    """Seeds for resets, of 31 bits, which every environment takes."""
    return [int(word >> 1) for word in np.random.SeedSequence(entropy).generate_state(count)]


def _with_old_time_limit(step: HostStep) -> HostStep:
    """The older Gym has the time limit within `done`, and marks it in the info."""
    if _OLD_TIME_LIMIT not in step.info:
        return step
    is_cut = (step.info[_OLD_TIME_LIMIT] > 0) & step.terminated
    return step._replace(terminated=step.terminated & ~is_cut, truncated=step.truncated | is_cut)


def _is_finite(step: HostStep) -> np.ndarray:
    finite: np.ndarray = np.isfinite(step.score if step.score.ndim == 1 else step.score.sum(1))
    for part in jax.tree.leaves(step.obs):
        if part.dtype.kind == "f":
            finite &= np.isfinite(part).reshape(len(part), -1).all(axis=1)
    return finite
