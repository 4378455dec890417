"""Asks a Gymnasium goal environment what steps would have given for other goals."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np

from jaxrl.core.errors import EnvError, InputError, blaming_the_environment
from jaxrl.core.goals import RelabelRequest, RelabelResult
from jaxrl.core.spaces import ArraySpace
from jaxrl.envs.host.normalizers import RETURNS
from jaxrl.envs.host.options import HostOptions

Method = Callable[[Any, Any, Any], Any]
# A prime, so that a method which sums over the wrong axis is unlikely to give the right shape.
_TRIAL_ROWS = 61


class _Rule:
    """A method of one step, called with many at once if it shows that it can take them."""

    def __init__(self, method: Method, dtype: Any) -> None:
        self._method, self._dtype = method, dtype
        self._takes_batches: bool | None = None

    def __call__(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        if len(achieved) < _TRIAL_ROWS:
            return self._singly(achieved, desired)
        if self._takes_batches is None:
            self._takes_batches = self._agrees(achieved[:_TRIAL_ROWS], desired[:_TRIAL_ROWS])
        return (self._together if self._takes_batches else self._singly)(achieved, desired)

    def _agrees(self, achieved: np.ndarray, desired: np.ndarray) -> bool:
        singly = self._singly(achieved, desired)
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            return np.allclose(self._together(achieved, desired), singly)
        return False

    def _singly(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        answers = [self._method(*pair, {}) for pair in zip(achieved, desired, strict=True)]
        return np.asarray(answers, self._dtype).reshape(len(achieved))

    def _together(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        answers = self._method(achieved, desired, np.full(len(achieved), {}))
        return np.asarray(answers, self._dtype).reshape(len(achieved))


class GoalRules:
    """The methods get an empty `info`: the replay buffer keeps none."""

    def __init__(
        self,
        reward: Method,
        terminated: Method | None,
        options: HostOptions,
        reward_wrappers: Sequence[Any],
    ) -> None:
        self._reward = _Rule(reward, np.float32)
        self._terminated = None if terminated is None else _Rule(terminated, bool)
        self._success_terminates = options.success_terminates
        self._is_guessing = terminated is None and options.success_terminates is None
        self._reward_wrappers = reward_wrappers
        self._is_tried = False
        self.action_repeat = options.action_repeat

    def try_out(self, space: ArraySpace) -> None:
        """Refuses methods that fail on a plain goal, before any time is spent."""
        if self._is_tried:
            return
        for wrapper in self._reward_wrappers:
            if not isinstance(wrapper, gymnasium.RewardWrapper):
                raise InputError(
                    f"+her changes the rewards, so it cannot take {type(wrapper).__name__}"
                )
        goal = np.clip(np.zeros(space.shape, space.dtype), space.low, space.high)[None]
        try:
            # On a copy, since this made-up step must not count towards a guess.
            copy.copy(self).relabel(
                RelabelRequest(goal, goal, goal, np.zeros(1, bool), np.ones(1, bool))
            )
        except EnvError as error:
            raise InputError(
                "compute_reward and compute_terminated must give a number from two goals and an "
                f"empty info, but {error}"
            ) from error
        self._is_tried = True

    def relabel(self, request: RelabelRequest) -> RelabelResult:
        """A termination that a step's own goal does not explain, such as a fall, stays."""
        asked = request.is_needed
        achieved, desired, original, terminated, _ = (part[asked] for part in request)
        result = RelabelResult(np.zeros(asked.shape, np.float32), np.zeros(asked.shape, bool))
        with blaming_the_environment():
            rewards = self._reward(achieved, desired)
            for wrapper in self._reward_wrappers:
                rewards = np.array([wrapper.reward(reward) for reward in rewards], np.float32)
            if self._is_guessing:
                self._guess_whether_success_terminates(achieved, original, terminated)
            terminated[terminated] = ~self._ends(achieved[terminated], original[terminated])
            terminated |= self._ends(achieved, desired)
        if not np.isfinite(rewards).all():
            raise EnvError(
                "the environment failed: compute_reward gave a number that is not finite"
            )
        result.reward[asked], result.terminated[asked] = rewards, terminated
        return result

    def _ends(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        if self._success_terminates:
            return self._is_success(achieved, desired)
        if self._terminated is None or self._success_terminates is False:
            return np.zeros(len(achieved), bool)
        return self._terminated(achieved, desired)

    def _is_success(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """Where a sparse reward is that of the goal itself."""
        return self._reward(achieved, desired) >= self._reward(desired, desired)

    def _guess_whether_success_terminates(
        self, achieved: np.ndarray, original: np.ndarray, terminated: np.ndarray
    ) -> None:
        """It does once a success has terminated, unless one ever goes on."""
        is_success = self._is_success(achieved, original)
        if (is_success & ~terminated).any():
            self._success_terminates = False
            self._is_guessing = False
        elif is_success.any():
            self._success_terminates = True


def rules_of(env: Any, options: HostOptions, vector: Any = None) -> GoalRules | None:
    """From the outermost of its wrappers that has each method. They outlive its `close`.

    `vector` is the vector environment that it is a copy in, if any.
    """

    def find(name: str) -> tuple[Method | None, list[Any]]:
        """The method, and the wrappers around it from the inside out."""
        layer = env
        around: list[Any] = []
        while not hasattr(layer, name) and hasattr(layer, "env"):
            around.insert(0, layer)
            layer = layer.env
        return getattr(layer, name, None), around

    reward, around = find("compute_reward")
    if reward is None:
        return None
    while isinstance(vector, gymnasium.vector.VectorWrapper):
        around.append(vector)
        vector = vector.env
    reward_wrappers = [layer for layer in around if _changes_rewards(layer)]
    return GoalRules(reward, find("compute_terminated")[0], options, reward_wrappers)


def _changes_rewards(wrapper: Any) -> bool:
    kinds = gymnasium.RewardWrapper, gymnasium.vector.VectorRewardWrapper
    return isinstance(wrapper, kinds) or RETURNS in vars(wrapper)
