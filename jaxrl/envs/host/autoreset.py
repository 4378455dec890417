"""Steps a vector environment of Gymnasium's, in any of its autoreset modes."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from jaxrl.core.errors import EnvError, InputError
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import ACTION_MASK, PyTree
from jaxrl.envs.host import arrays
from jaxrl.envs.host.arrays import flat_mask, mask_size, scalar_columns, with_mask
from jaxrl.envs.host.base import HostStep
from jaxrl.envs.host.normalizers import Statistics, VectorNormalizers
from jaxrl.ops.trees import take

GymVector = VectorEnv[Any, Any, Any]


class _KeepsFinalObs(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A reset in the same step would write over it, if the environment reuses its arrays."""

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        obs = copy.deepcopy(obs) if terminated or truncated else obs
        return obs, reward, terminated, truncated, info


class Autoreset:
    """A `HostVector` that hides when and where a vector environment resets its copies."""

    def __init__(
        self,
        envs: GymVector,
        spec: EnvSpec,
        adds_mask: bool,
        normalizers_of_copy: dict[str, Any],
        *,
        closes: bool,
    ) -> None:
        self._envs, self.spec, self._adds_mask, self._closes = envs, spec, adds_mask, closes
        self._normalizers = VectorNormalizers(envs, normalizers_of_copy)
        self._space, self._count = spec.observation_space, envs.num_envs
        self._mode = autoreset_mode(envs)
        inner = envs.unwrapped
        is_same_step = self._mode is AutoresetMode.SAME_STEP
        self._singles = inner.envs if is_same_step and isinstance(inner, SyncVectorEnv) else []
        self._singles[:] = map(_KeepsFinalObs, self._singles)
        self._is_resetting = np.zeros(self._count, bool)
        self._shown: PyTree = None

    def reset(self, seeds: list[int]) -> PyTree:
        inner = self._envs.unwrapped
        # Without shared memory, Gymnasium 1.3's workers still do the reset that was pending.
        if not (isinstance(inner, AsyncVectorEnv) and not inner.shared_memory):
            self._is_resetting = np.zeros(self._count, bool)
        # One number is all that every vector environment takes.
        return self._read(*self._envs.reset(seed=seeds[0]))

    def step(self, actions: PyTree, wanted: np.ndarray | None) -> HostStep:
        actions = arrays.as_own_actions(self._envs.single_action_space, actions)
        shown, reward, terminated, truncated, info = self._envs.step(actions)
        reward = self._column("rewards", reward, float)
        terminated = self._column("terminated", terminated, bool)
        truncated = self._column("truncated", truncated, bool)
        if not isinstance(info, Mapping):
            raise EnvError(f"the environment's step gives {info!r} as its info; give a dict")
        obs = self._shown = self._read(shown, info)
        scalars = scalar_columns(info, self._count)
        is_step, ended = ~self._is_resetting, terminated | truncated
        if self._mode is AutoresetMode.NEXT_STEP:
            self._is_resetting = ended
        elif self._mode is AutoresetMode.SAME_STEP and ended.any():
            rows = np.flatnonzero(ended)
            obs = arrays.with_rows(self._space, obs, rows, self._final_obs(info, rows))
            if "final_info" in info:
                final = scalar_columns(info["final_info"], self._count)
                scalars = {
                    name: np.where(ended, final.get(name, np.nan), scalars.get(name, np.nan))
                    for name in scalars | final
                }
        raw_reward = self._normalizers.raw_rewards(terminated, is_step)
        score = reward if raw_reward is None else raw_reward
        return HostStep(obs, score, terminated, truncated, is_step, scalars, reward)

    def restart(self, ended: np.ndarray, step: HostStep) -> PyTree:
        if self._mode is not AutoresetMode.DISABLED:
            # Only a copy that gave NaN is left to us, and most vector classes ignore a reset mask.
            takes_mask = type(self._envs) in (SyncVectorEnv, AsyncVectorEnv)
            ended = ended & ~(step.terminated | step.truncated) & takes_mask
        if not ended.any():
            return self._shown
        rows, fresh = np.flatnonzero(ended), self._envs.reset(options={"reset_mask": ended.copy()})
        new = take(self._read(*fresh), rows)
        return arrays.with_rows(self._space, self._shown, rows, new)

    def statistics(self) -> list[Statistics]:
        return self._normalizers.statistics()

    def use_statistics(self, by_copy: Sequence[Statistics], *, frozen: bool) -> None:
        self._normalizers.use(by_copy, frozen)

    def render(self) -> np.ndarray:
        frames = self._envs.render() if self._envs.render_mode == "rgb_array" else None
        if frames is None:
            raise InputError("to be rendered, a vector environment needs render_mode='rgb_array'")
        return np.asarray(frames[0])

    def close(self, *, has_failed: bool) -> None:
        self._normalizers.release()
        self._singles[:] = [getattr(single, "env", single) for single in self._singles]
        inner = self._envs.unwrapped
        if isinstance(inner, AsyncVectorEnv) and (has_failed or self._closes):
            _end_processes(inner, at_once=has_failed)
        if self._closes:
            self._envs.close()

    def _column(self, name: str, values: Any, dtype: type) -> np.ndarray:
        if np.size(values) != self._count:
            raise EnvError(
                f"the environment's step gives {name} of the shape {np.shape(values)}; give one "
                f"number for each of its {self._count} copies"
            )
        return np.array(values, dtype).reshape(self._count)

    def _read(self, obs: Any, info: dict[str, Any]) -> PyTree:
        if self._adds_mask:
            obs = with_mask(obs, [self._mask(info, index) for index in range(self._count)])
        return arrays.copy_batch(self._space, obs, self._count)

    def _final_obs(self, info: dict[str, Any], rows: np.ndarray) -> PyTree:
        finals = [info["final_obs"][row] for row in rows]
        if self._adds_mask:
            masks = [self._mask(info.get("final_info", {}), row) for row in rows]
            finals = list(map(with_mask, finals, masks))
        return arrays.stack(self._space, finals)

    def _mask(self, info: dict[str, Any], index: int) -> np.ndarray:
        given = info.get(f"_{ACTION_MASK}")
        has_one = ACTION_MASK in info and (given is None or given[index])
        mask = arrays.mask_row(info[ACTION_MASK], index) if has_one else None
        return flat_mask(mask, mask_size(self.spec))


def autoreset_mode(envs: GymVector) -> AutoresetMode:
    """The metadata comes last: all vector environments over one class write into the same."""
    mode = getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
    return AutoresetMode(mode or AutoresetMode.NEXT_STEP)


def _end_processes(envs: AsyncVectorEnv, *, at_once: bool) -> None:
    """Gymnasium's `close` raises, and leaves the other workers running, if one has died."""
    if not at_once:
        with contextlib.suppress(EOFError, OSError):
            envs.close(timeout=3)
    for process in envs.processes:
        process.kill()
        process.join()
    envs.closed = True
