"""Reads and sets the statistics of Gymnasium's `NormalizeObservation` and `NormalizeReward`.

Workers import this, so it does not import JAX.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers.utils import RunningMeanStd

from jaxrl.core.errors import InputError
from jaxrl.envs.user_code import wrappers_of

# The wrappers' attributes.
OBSERVATIONS = "obs_rms"
RETURNS = "return_rms"
# By attribute: the `mean`, `var` and `count`, as JSON holds them.
Statistics = dict[str, dict[str, Any]]
# No further sample moves statistics of this count.
_FROZEN_COUNT = 1e30


class Normalizers:
    """The normalising wrappers of a single or vector environment, except those the user froze.

    Until `release`, it notes the rewards on their way into `NormalizeReward`.
    """

    def __init__(self, env: Any) -> None:
        wrappers = find_normalizers(env)
        self._running = {name: x for name, x in wrappers.items() if is_running(x)}
        self._tap = _RewardTap(wrappers[RETURNS].env) if RETURNS in wrappers else None

    def statistics(self) -> Statistics:
        """The current statistics."""
        return {name: as_json(getattr(x, name)) for name, x in self._running.items()}

    def use(self, statistics: Statistics, frozen: bool) -> None:
        """Replaces the statistics that are given."""
        for name in self._running.keys() & statistics.keys():
            setattr(self._running[name], name, from_json(statistics[name]))
            self._running[name].update_running_mean = not frozen

    def raw_reward(self) -> Any:
        """The unscaled rewards since the last call, or `None` if nothing scales them."""
        return self._tap.take() if self._tap else None

    def release(self) -> None:
        """Leaves the environment as it was found, statistics aside."""
        if self._tap:
            self._tap.remove()


class _RewardTap:
    """Stands in for an environment's `step`, and adds up its rewards."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._step = env.step
        self._was_replaced = "step" in vars(env)
        self._total: Any = 0.0
        env.step = self

    def __call__(self, action: Any) -> Any:
        result = self._step(action)
        self._total = self._total + result[1]
        return result

    def take(self) -> Any:
        total = self._total
        self._total = 0.0
        return total

    def remove(self) -> None:
        if self._was_replaced:
            self._env.step = self._step
        else:
            del self._env.step


def find_normalizers(*envs: Any) -> dict[str, Any]:
    """By attribute, the wrappers among those of a vector environment and of a copy inside it."""
    found: dict[str, Any] = {}
    for layer in wrappers_of(*envs):
        for name in (OBSERVATIONS, RETURNS):
            if not isinstance(vars(layer).get(name), RunningMeanStd):
                continue
            if name in found:
                raise InputError(f"the environment has {type(layer).__name__} twice; leave one out")
            found[name] = layer
    return found


def read_standardization(*envs: Any) -> dict[str, float | None] | None:
    """The `epsilon` and `clip` with which statistics turn raw observations into the final ones.

    It is `None` without a running `NormalizeObservation`, or if the wrappers around that may do
    more than clip.
    """
    wrapper = find_normalizers(*envs).get(OBSERVATIONS)
    if wrapper is None or not is_running(wrapper):
        return None
    layers = wrappers_of(*envs)
    outer = layers[: layers.index(wrapper)][::-1]
    shape = _single_shape(wrapper)
    if any(_single_shape(layer) != shape or _is_opaque(layer) for layer in outer):
        return None

    def through_outer(obs: np.ndarray) -> np.ndarray:
        for layer in outer:
            if hasattr(layer, "observation"):
                obs = layer.observation(obs)
            elif hasattr(layer, "observations"):
                obs = layer.observations(np.stack([obs] * layer.num_envs))[0]
        return obs

    far = np.float32(1e9)
    clip = float(np.max(through_outer(np.full(shape, far))))
    probes = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
    for probe in (*probes, np.full(shape, -far)):
        if clip <= 0 or not np.allclose(through_outer(probe), probe.clip(-clip, clip)):
            return None
    return {"epsilon": float(wrapper.epsilon), "clip": None if clip == far else clip}


def pooled(copies: Sequence[Statistics]) -> Statistics:
    """The statistics of all the copies' data together, with the count of one copy."""
    result = {}
    for name in copies[0]:
        means, variances, counts = (
            np.array([each[name][part] for each in copies], float)
            for part in ("mean", "var", "count")
        )
        mean = np.average(means, axis=0, weights=counts)
        variance = np.average(variances + (means - mean) ** 2, axis=0, weights=counts)
        count = float(counts.mean())
        result[name] = {"mean": mean.tolist(), "var": variance.tolist(), "count": count}
    return result


def _is_opaque(layer: Any) -> bool:
    """A `step` or `reset` of the user's own may do anything to an observation."""
    methods = type(layer).step, type(layer).reset
    return not all(method.__module__.startswith("gymnasium.") for method in methods)


def _single_shape(layer: Any) -> Any:
    return getattr(layer, "single_observation_space", layer.observation_space).shape


def is_running(wrapper: Any) -> bool:
    """Whether a wrapper updates its statistics."""
    return bool(getattr(wrapper, "update_running_mean", True))


def as_json(moments: RunningMeanStd) -> dict[str, Any]:
    """One entry of `Statistics`."""
    mean = np.asarray(moments.mean).tolist()
    return {"mean": mean, "var": np.asarray(moments.var).tolist(), "count": float(moments.count)}


def from_json(stored: dict[str, Any]) -> Any:
    """The inverse of `as_json`."""
    moments: Any = RunningMeanStd()  # type: ignore[no-untyped-call]
    moments.mean = np.array(stored["mean"], float)
    moments.var = np.array(stored["var"], float)
    moments.count = stored["count"]
    return moments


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
