"""Makes one batch of single Gymnasium environments, in this process or in workers."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import gymnasium
import numpy as np

from jaxrl.core.errors import EnvError, InputError, blaming_the_environment
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import ACTION_MASK, PyTree
from jaxrl.envs.host import arrays
from jaxrl.envs.host.arrays import (
    can_take_mask,
    flat_mask,
    mask_size,
    scalars_of,
    with_mask,
    with_mask_space,
)
from jaxrl.envs.host.base import HostEnv, HostStep, HostVector
from jaxrl.envs.host.copies import Copies, GymEnv, build, signal_names_of
from jaxrl.envs.host.goal_rules import rules_of
from jaxrl.envs.host.normalizers import Statistics, find_normalizers, read_standardization
from jaxrl.envs.host.options import HostOptions
from jaxrl.envs.host.rendering import prepare_rendering
from jaxrl.envs.host.workers import Workers, pickled
from jaxrl.envs.user_code import wrappers_of

_PASSING_WRAPPERS = (
    gymnasium.wrappers.OrderEnforcing,
    gymnasium.wrappers.PassiveEnvChecker,
    gymnasium.wrappers.RecordEpisodeStatistics,
    gymnasium.wrappers.TimeLimit,
)


class SingleEnvs(HostEnv):
    """Copies from `make`, of which `first` is one; without `make`, `first` is the user's object."""

    # Many environments of PettingZoo's draw only if they are built to.
    make_to_render: Callable[[], GymEnv] | None = None

    def __init__(
        self, first: GymEnv, make: Callable[..., GymEnv] | None, options: HostOptions
    ) -> None:
        self.make = make or functools.partial(_itself, first)
        self._options = options
        self.is_borrowed, self.size = make is None, 1 if make is None else None
        if options.workers and make is None:
            raise InputError("workers need a function that builds the environment, not an object")
        if options.workers:
            pickled(self.make)

        limit = limit_of_wrappers(build(lambda: first, options.max_episode_steps, 1))
        if frames_per_second := first.metadata.get("render_fps"):
            self.dt = options.action_repeat / frames_per_second
        if options.action_repeat == 1:
            self.stacked_frames = _stacked_frames(first)
        self._asks_mask = False
        self._inspect(first, limit and math.ceil(limit / options.action_repeat))

    def _inspect(self, first: GymEnv, limit: int | None) -> None:
        """Sets the spec, and what else is known only of a copy."""
        options = self._options
        self.spec = EnvSpec(first.observation_space, first.action_space, limit)
        self.own_actions: Any = first.action_space
        with blaming_the_environment():
            start = first.reset(seed=0)
        if not (isinstance(start, tuple) and len(start) == 2 and isinstance(start[1], dict)):
            raise InputError("the environment's reset must return (obs, info), as Gymnasium's do")
        arrays.check_first_obs(self.spec, start[0])
        self.arguments = getattr(first.unwrapped.spec, "kwargs", {})
        self.goal_rules = rules_of(first, options)
        self.signal_names = signal_names_of(first)
        self.normalizers = tuple(find_normalizers(first))
        self.standardization = read_standardization(first)

        wants_mask = options.action_mask and can_take_mask(self.spec)
        self._asks_mask = wants_mask and first.has_wrapper_attr("action_masks")
        self.adds_mask = self._asks_mask or (wants_mask and ACTION_MASK in start[1])
        if self.adds_mask:
            self.spec = with_mask_space(self.spec)

    def start(self, count: int, *, to_render: bool) -> HostVector:
        options = self._options
        source = self.make_to_render if to_render and self.make_to_render else self.make
        make = functools.partial(build, source, options.max_episode_steps, options.action_repeat)
        if options.workers and not to_render:
            return self._vector(Workers(make, count, self._asks_mask, options.workers), count)
        return self._vector(Copies(make, list(range(count)), self._asks_mask), count)

    def _vector(self, copies: Copies | Workers, count: int) -> "CopiesVector":
        return CopiesVector(self, copies, count)


def _itself(env: GymEnv) -> GymEnv:
    """Unlike a closure, a partial of this is pickled and copied with the user's object."""
    return env


def limit_of_wrappers(env: Any) -> int | None:
    """The shortest limit among an environment's wrappers."""
    limits = [x for x in wrappers_of(env) if isinstance(x, gymnasium.wrappers.TimeLimit)]
    return min((vars(limit)["_max_episode_steps"] for limit in limits), default=None)


def _stacked_frames(env: Any) -> int:
    """The size of a `FrameStackObservation`, or 0 under a wrapper that may change its stacks."""
    for wrapper in wrappers_of(env):
        if isinstance(wrapper, gymnasium.wrappers.FrameStackObservation):
            return wrapper.stack_size
        if not isinstance(wrapper, _PASSING_WRAPPERS):
            break
    return 0


class CopiesVector:
    """A `HostVector` of copies that are stepped and reset one by one."""

    def __init__(self, env: SingleEnvs, copies: Copies | Workers, count: int) -> None:
        self._env, self._copies, self._count = env, copies, count
        self._space, self._reward_shape = env.spec.observation_space, env.spec.reward_shape
        self.spec = env.spec
        self._obs: PyTree = None

    def reset(self, seeds: list[int]) -> PyTree:
        self._obs = self._observations(self._copies.call("reset", dict(enumerate(seeds))))
        return self._obs

    def step(self, actions: PyTree, wanted: np.ndarray | None) -> HostStep:
        indices = range(self._count) if wanted is None else np.flatnonzero(wanted).tolist()
        results = self._copies.call("step", self._own_actions(actions, indices))
        rewards, scores = np.zeros((2, self._count, *self._reward_shape))
        terminated, truncated, is_step = np.zeros((3, self._count), bool)
        for index, (_, reward, raw_reward, has_terminated, was_cut, _) in results.items():
            _enter(rewards, index, reward, "reward")
            _enter(scores, index, reward if raw_reward is None else raw_reward, "reward")
            _enter(terminated, index, has_terminated, "terminated")
            _enter(truncated, index, was_cut, "truncated")
            is_step[index] = True
        self._take_in(results)
        info = self._scalars({i: result[-1] for i, result in results.items()})
        return HostStep(self._obs, scores, terminated, truncated, is_step, info, rewards)

    def restart(self, ended: np.ndarray, step: HostStep) -> PyTree:
        self._take_in(self._copies.call("reset", dict.fromkeys(np.flatnonzero(ended).tolist())))
        return self._obs

    def statistics(self) -> list[Statistics]:
        return list(self._copies.call("statistics", dict.fromkeys(range(self._count))).values())

    def use_statistics(self, by_copy: Sequence[Statistics], *, frozen: bool) -> None:
        self._copies.call("use_statistics", {i: (x, frozen) for i, x in enumerate(by_copy)})

    def render(self) -> np.ndarray:
        assert isinstance(self._copies, Copies)
        return np.asarray(self._picture(self._copies.envs[0]))

    def close(self, *, has_failed: bool) -> None:
        if self._env.is_borrowed:
            assert isinstance(self._copies, Copies)
            self._copies.release()
        else:
            self._copies.close()

    def _own_actions(self, actions: PyTree, indices: Iterable[int]) -> dict[int, Any]:
        return arrays.single_actions(self._env.own_actions, actions, indices)

    def _scalars(self, infos: dict[int, Any]) -> dict[str, np.ndarray]:
        return scalars_of(infos, self._count)

    def _picture(self, env: GymEnv) -> Any:
        with prepare_rendering(env.unwrapped):
            return env.render()

    def _take_in(self, results: dict[int, tuple[Any, ...]]) -> None:
        fresh = self._observations(results)
        if len(results) < self._count:
            fresh = arrays.with_rows(self._space, self._obs, np.array(list(results)), fresh)
        self._obs = fresh

    def _observations(self, results: dict[int, tuple[Any, ...]]) -> PyTree:
        if not self._env.adds_mask:
            return arrays.stack(self._space, [result[0] for result in results.values()])
        size = mask_size(self._env.spec)
        masked = [
            with_mask(obs, flat_mask(info.get(ACTION_MASK), size))
            for obs, *_, info in results.values()
        ]
        return arrays.stack(self._space, masked)


def _enter(column: np.ndarray, index: int, value: Any, name: str) -> None:
    # NumPy would store `None` as a reward of NaN.
    if value is not None or column.dtype == bool:
        with contextlib.suppress(ValueError, TypeError):
            column[index : index + 1] = value
            return
    raise EnvError(f"the environment's step gives {value!r} as its {name}; give a single number")
