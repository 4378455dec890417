"""The normalising wrappers of a vector environment: around it, or around each of its copies."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from jaxrl.envs.host.normalizers import (
    RETURNS,
    Normalizers,
    Statistics,
    as_json,
    from_json,
    is_running,
    pooled,
)

# No further sample moves statistics of this count.
_FROZEN_COUNT = 1e30


class VectorNormalizers:
    """Like `Normalizers`, with statistics by copy.

    Args:
        envs: The vector environment.
        of_copy: What `find_normalizers` gives for a single environment like its copies.
    """

    def __init__(self, envs: Any, of_copy: dict[str, Any]) -> None:
        self._inner = envs.unwrapped
        self._outer = Normalizers(envs)
        is_here = isinstance(self._inner, SyncVectorEnv)
        self._copies = [Normalizers(env) for env in self._inner.envs] if is_here else []
        # Copies in other processes show their attributes only.
        remote = of_copy if isinstance(self._inner, AsyncVectorEnv) else {}
        self._remote = [name for name, wrapper in remote.items() if is_running(wrapper)]
        self._gamma = remote[RETURNS].gamma if RETURNS in remote else None
        self._returns = None if self._gamma is None else self._remote_returns()

    def statistics(self) -> list[Statistics]:
        """A wrapper around the whole counts as each copy's."""
        by_copy = [self._outer.statistics() for _ in range(self._inner.num_envs)]
        for index, normalizers in enumerate(self._copies):
            by_copy[index] |= normalizers.statistics()
        for name in self._remote:
            for index, moments in enumerate(self._inner.get_attr(name)):
                by_copy[index][name] = as_json(moments)
        return by_copy

    def use(self, by_copy: Sequence[Statistics], frozen: bool) -> None:
        """Replaces the statistics that are given."""
        self._outer.use(pooled(by_copy), frozen)
        for index, normalizers in enumerate(self._copies):
            normalizers.use(by_copy[index], frozen)
        # `set_attr` would reach the flag of the outermost wrapper only.
        count = {"count": _FROZEN_COUNT} if frozen else {}
        for name in by_copy[0].keys() & self._remote:
            self._inner.set_attr(name, [from_json(each[name] | count) for each in by_copy])

    def raw_rewards(self, terminated: np.ndarray, is_step: np.ndarray) -> np.ndarray | None:
        """The unscaled `[env]` rewards of the last step, or `None` if nothing scales them."""
        if self._returns is not None:
            # The wrapper keeps R <- gamma * R * (1 - terminated) + reward.
            kept = np.where(terminated, 0, self._gamma * self._returns)
            self._returns = self._remote_returns()
            return np.where(is_step, self._returns - kept, 0)
        rewards = [normalizers.raw_reward() for normalizers in self._copies]
        if rewards and rewards[0] is not None:
            return np.array([np.ravel(reward)[0] for reward in rewards], float)
        outer: np.ndarray | None = self._outer.raw_reward()
        return outer

    def release(self) -> None:
        """Leaves the environment as it was found, statistics aside."""
        for normalizers in (self._outer, *self._copies):
            normalizers.release()

    def _remote_returns(self) -> np.ndarray:
        return np.ravel(self._inner.get_attr("discounted_reward"))
