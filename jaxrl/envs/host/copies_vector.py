"""Makes one batch of single environments, in this process or in workers."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl.core.errors import EnvError
from jaxrl.core.types import ACTION_MASK, PyTree
from jaxrl.envs.host import arrays
from jaxrl.envs.host.base import HostStep
from jaxrl.envs.host.copies import Copies, GymEnv
from jaxrl.envs.host.infos import scalars_of
from jaxrl.envs.host.masks import flat_mask, mask_size, with_mask
from jaxrl.envs.host.normalizers import Statistics
from jaxrl.envs.host.rendering import prepare_rendering
from jaxrl.envs.host.workers import Workers

if TYPE_CHECKING:
    from jaxrl.envs.host.singles import SingleEnvs


class CopiesVector:
    """A `HostVector` of copies that are stepped and reset one by one."""

    def __init__(self, env: "SingleEnvs", copies: Copies | Workers, count: int) -> None:
        self._env, self._copies, self._count = env, copies, count
        self._space, self._reward_shape = env.spec.observation_space, env.spec.reward_shape
        self.spec = env.spec
        self._obs: PyTree = None

    def reset(self, seeds: list[int]) -> PyTree:
        self._obs = self._observations(self._copies.reset(dict(enumerate(seeds))))
        return self._obs

    def step(self, actions: PyTree, wanted: np.ndarray | None) -> HostStep:
        indices = range(self._count) if wanted is None else np.flatnonzero(wanted).tolist()
        results = self._copies.step(self._own_actions(actions, indices))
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
        self._take_in(self._copies.reset(dict.fromkeys(np.flatnonzero(ended).tolist())))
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
