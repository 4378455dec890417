"""Single Gymnasium or PettingZoo environments in one process.

Workers import this module, so it does not import JAX.
"""

import contextlib
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from jaxrl._platform.quiet import log_mujoco_warnings
from jaxrl.core.errors import EnvError
from jaxrl.core.signals import SIGNAL_NAMES, is_signal, read_signal_names
from jaxrl.envs.host.normalizers import Normalizers, Statistics

GymEnv = gymnasium.Env[Any, Any]
_Number = Real | np.bool_ | np.ndarray


class Copies:
    """Resets and steps those copies that the keys of a dict name, and never resets by itself.

    A mask from the method `action_masks` is put into the info, where other environments have it.
    """

    def __init__(self, make: Callable[[], GymEnv], indices: list[int], asks_mask: bool) -> None:
        self.envs: dict[int, GymEnv] = {}
        self._normalizers: dict[int, Normalizers] = {}
        self._asks_mask = asks_mask
        with contextlib.ExitStack() as unfinished:
            unfinished.callback(self.close)
            for index in indices:
                self.envs[index] = make()
                self._normalizers[index] = Normalizers(self.envs[index])
            unfinished.pop_all()
        log_mujoco_warnings()

    def call(self, method: str, arguments: dict[int, Any]) -> dict[int, Any]:
        """Calls one of the methods below, as `Workers.call` does."""
        results: dict[int, Any] = getattr(self, method)(arguments)
        return results

    def reset(self, seeds: dict[int, int | None]) -> dict[int, tuple[Any, ...]]:
        """`(obs, info)` by index."""
        results = {}
        for index, seed in seeds.items():
            obs, info = self.envs[index].reset(seed=seed)
            # Wrappers may take steps as they reset.
            self._normalizers[index].raw_reward()
            results[index] = obs, self._checked_info(index, "reset", info)
        return results

    def step(self, actions: dict[int, Any]) -> dict[int, tuple[Any, ...]]:
        """`(obs, reward, raw reward or None, terminated, truncated, info)` by index."""
        results = {}
        for index, action in actions.items():
            obs, reward, terminated, truncated, info = self.envs[index].step(action)
            info = self._checked_info(index, "step", info)
            raw_reward = self._normalizers[index].raw_reward()
            results[index] = obs, reward, raw_reward, terminated, truncated, info
        return results

    def statistics(self, indices: dict[int, None]) -> dict[int, Statistics]:
        """The statistics of the normalising wrappers, by index."""
        return {index: self._normalizers[index].statistics() for index in indices}

    def use_statistics(self, given: dict[int, tuple[Statistics, bool]]) -> dict[int, None]:
        """Takes statistics by index, each with whether to freeze them."""
        for index, (statistics, frozen) in given.items():
            self._normalizers[index].use(statistics, frozen)
        return dict.fromkeys(given)

    def release(self) -> None:
        """In place of `close`, for the user's own object."""
        for normalizers in self._normalizers.values():
            normalizers.release()

    def close(self) -> None:
        """Closes all, even if one raises."""
        with contextlib.ExitStack() as stack:
            for env in self.envs.values():
                stack.callback(env.close)

    def _checked_info(self, index: int, method: str, info: Any) -> Any:
        if not isinstance(info, Mapping):
            raise EnvError(
                f"the environment's {method} gives {info!r} as its info; give a dict, such as {{}}"
            )
        if not self._asks_mask:
            return info
        return {**info, "action_mask": self.envs[index].get_wrapper_attr("action_masks")()}


class ActionRepeat(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Repeats each action for `repeat` steps, or to the episode's end, and sums the rewards.

    The `info` is the last step's, except that its signals are summed too.
    """

    def __init__(self, env: GymEnv, repeat: int) -> None:
        super().__init__(env)
        self._repeat = repeat
        self._declared = signal_names_of(env)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        total: Any = 0.0
        obs: Any = None
        summed: Any = None
        for _ in range(self._repeat):
            earlier = obs
            obs, reward, terminated, truncated, info = self.env.step(action)
            if earlier is not None and isinstance(self.unwrapped, ParallelEnv):
                # An agent that was truncated in an earlier step would seem terminated.
                cut = {name: seen for name, seen in earlier.items() if not seen[2]}
                obs = cut | obs
            total = total + reward
            summed = _add_signals(summed, info, self._declared)
            if terminated or truncated:
                break
        return obs, total, terminated, truncated, summed


def _add_signals(earlier: Any, info: Any, declared: tuple[str, ...], path: str = "") -> Any:
    """A possibly nested `info`, with the `earlier` one's signals added to its own."""
    if not isinstance(earlier, Mapping):
        is_summed = isinstance(earlier, _Number) and is_signal(path[1:], declared)
        if is_summed and isinstance(info, _Number | None):
            # NumPy's sum of two booleans is their `or`.
            return earlier if info is None else 1 * earlier + info
        return info
    if not isinstance(info, Mapping | None):
        return info
    summed = dict(info or {})
    for key, value in earlier.items():
        total = _add_signals(value, summed.get(key), declared, f"{path}/{key}")
        if total is not None:
            summed[key] = total
    return summed


def signal_names_of(env: GymEnv) -> tuple[str, ...]:
    """The signals that a single environment, or one of its wrappers, declares."""
    has_any = env.has_wrapper_attr(SIGNAL_NAMES)
    return read_signal_names(env.get_wrapper_attr(SIGNAL_NAMES)) if has_any else ()


def build(make: Callable[[], GymEnv], limit: int | None, repeat: int) -> GymEnv:
    """Applies the settings that every environment takes. The limit counts its own steps."""
    env = make()
    env = env if limit is None else gymnasium.wrappers.TimeLimit(env, limit)
    return env if repeat == 1 else ActionRepeat(env, repeat)


class ParallelEnv(gymnasium.Env[Any, Any]):
    """Steps all agents as one, so that time limits, repeats and workers need to know of none.

    Agents go by their names as text. An observation has those who are left, each with its
    observation, its info, and whether it acts on. The reward is an array in their order. With
    `reads_state`, the environment's `state()` is in the observation too, under the key `STATE`.
    """

    # No agent's name, since those are text.
    STATE = None

    def __init__(self, make: Callable[[], Any], reads_state: bool = False) -> None:
        self.inner = make()
        self._reads_state = reads_state
        self._names = {str(agent): agent for agent in self.inner.possible_agents}
        self.metadata = dict(getattr(self.inner, "metadata", {}))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, infos = self.inner.reset(seed=seed)
        return self._seen(obs, infos, self.inner.agents), {}

    def step(self, action: dict[str, Any]) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        asked = {agent: action[str(agent)] for agent in self.inner.agents}
        obs, rewards, terminated, truncated, infos = self.inner.step(asked)
        is_over = not self.inner.agents
        cut = [x for x in asked if truncated.get(x) and not terminated.get(x) and x in obs]
        paid = {*asked, *self.inner.agents}
        reward = np.array([rewards.get(x, 0.0) if x in paid else 0.0 for x in self._names.values()])
        info = {str(agent): of_agent for agent, of_agent in infos.items()}
        seen = self._seen(obs, infos, [*self.inner.agents, *cut])
        return seen, reward.astype(float), is_over and not cut, is_over and bool(cut), info

    def render(self) -> Any:
        return self.inner.render()

    def close(self) -> None:
        self.inner.close()

    def _seen(self, obs: Any, infos: Any, agents: list[Any]) -> dict[Any, tuple[Any, Any, bool]]:
        acting = set(self.inner.agents)
        seen: dict[Any, Any] = {str(x): (obs[x], infos.get(x, {}), x in acting) for x in agents}
        if self._reads_state:
            seen[self.STATE] = self._world_state(), {}, True
        return seen

    def _world_state(self) -> Any:
        """The environment's `state()`, or None. Some have a plain attribute of that name."""
        if not callable(getattr(getattr(self.inner, "unwrapped", self.inner), "state", None)):
            return None
        try:
            return self.inner.state()
        except NotImplementedError:
            return None
