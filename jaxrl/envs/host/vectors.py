"""Gymnasium's vector environments, in any of their autoreset modes."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from jaxrl.core.errors import InputError
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import ACTION_MASK, DESIRED_GOAL, PyTree
from jaxrl.envs.host import arrays
from jaxrl.envs.host.base import HostEnv, HostStep, HostVector, blaming_the_environment, copying
from jaxrl.envs.host.goal_rules import rules_of
from jaxrl.envs.host.options import HostOptions
from jaxrl.envs.host.singles import time_limit
from jaxrl.ops.trees import take

GymVector = VectorEnv[Any, Any, Any]


class VectorEnvs(HostEnv):
    """What `make` builds, as it did `first`; without `make`, `first` is the user's object."""

    def __init__(
        self, first: GymVector, make: Callable[[], GymVector] | None, options: HostOptions
    ) -> None:
        for name in ("max_episode_steps", "action_repeat", "workers"):
            if getattr(options, name) != getattr(HostOptions(), name):
                raise InputError(
                    f"{name} cannot reach the copies inside a vector environment; "
                    "pass a function that builds a single one"
                )
        self._make: Callable[[], GymVector] = make or (lambda: first)
        self.is_borrowed, self.size = make is None, first.num_envs
        spaces = first.single_observation_space, first.single_action_space
        self.spec = EnvSpec(*spaces, _time_limit(first.unwrapped))
        if frames_per_second := first.metadata.get("render_fps"):
            self.dt = 1 / frames_per_second
        with blaming_the_environment():
            _, info = first.reset(seed=0)
        if not isinstance(info, dict):
            raise InputError("a vector environment's info must be a dict; leave out DictInfoToList")
        if self.spec.has_part(DESIRED_GOAL):
            self.goal_rules = rules_of(_one_copy(first), options)
        wants_mask = options.action_mask and arrays.can_take_mask(self.spec)
        self._adds_mask = wants_mask and ACTION_MASK in info
        if self._adds_mask:
            self.spec = arrays.with_mask_space(self.spec)
        elif wants_mask and _has_mask_method(first.unwrapped):
            warnings.warn(
                "action_masks() is not used inside a vector environment; put the mask into info, "
                "or pass a function that builds a single environment",
                stacklevel=2,
            )

    def start(self, count: int, *, to_render: bool) -> HostVector:
        return Autoreset(self._make(), self.spec, self._adds_mask, closes=not self.is_borrowed)

    def spare(self) -> HostEnv:
        if not self.is_borrowed:
            return self
        twin, make = copy.copy(self), functools.partial(_copy, self._make())
        with copying(getattr(self._make().unwrapped, "envs", [])):
            make().close()
        vars(twin).update(_make=make, is_borrowed=False)
        return twin


class Autoreset:
    """A `HostVector` that hides when and where a vector environment resets its copies."""

    def __init__(self, envs: GymVector, spec: EnvSpec, adds_mask: bool, *, closes: bool) -> None:
        self._envs, self._spec, self._adds_mask, self._closes = envs, spec, adds_mask, closes
        self._space, self._count = spec.observation_space, envs.num_envs
        self._mode = _autoreset_mode(envs)
        self._is_resetting = np.zeros(self._count, bool)
        self._shown: PyTree = None

    def reset(self, seeds: list[int]) -> PyTree:
        inner = self._envs.unwrapped
        # Without shared memory, Gymnasium 1.3's workers still do the reset that was pending.
        if not (isinstance(inner, AsyncVectorEnv) and not inner.shared_memory):
            self._is_resetting = np.zeros(self._count, bool)
        # One number is all that every vector environment takes.
        return self._read(*self._envs.reset(seed=seeds[0]))

    def step(self, actions: np.ndarray, wanted: np.ndarray | None) -> HostStep:
        actions = arrays.as_own_actions(self._envs.single_action_space, actions)
        shown, score, *ends, info = self._envs.step(actions)
        terminated, truncated = np.array(ends, bool)
        obs = self._shown = self._read(shown, info)
        scalars = arrays.scalar_columns(info, self._count)
        is_step, ended = ~self._is_resetting, terminated | truncated
        if self._mode is AutoresetMode.NEXT_STEP:
            self._is_resetting = ended
        elif self._mode is AutoresetMode.SAME_STEP and ended.any():
            rows = np.flatnonzero(ended)
            obs = arrays.write_rows(self._space, obs, rows, self._final_obs(info, rows))
            if "final_info" in info:
                final = arrays.scalar_columns(info["final_info"], self._count)
                scalars = {
                    name: np.where(ended, final.get(name, np.nan), scalars.get(name, np.nan))
                    for name in scalars | final
                }
        return HostStep(obs, np.array(score, float), terminated, truncated, is_step, scalars)

    def restart(self, ended: np.ndarray, step: HostStep) -> PyTree:
        if self._mode is not AutoresetMode.DISABLED:
            # Only a copy that gave NaN is left to us, and most vector classes ignore a reset mask.
            takes_mask = type(self._envs) in (SyncVectorEnv, AsyncVectorEnv)
            ended = ended & ~(step.terminated | step.truncated) & takes_mask
        if not ended.any():
            return self._shown
        rows, fresh = np.flatnonzero(ended), self._envs.reset(options={"reset_mask": ended.copy()})
        new = take(self._read(*fresh), rows)
        return arrays.write_rows(self._space, self._shown, rows, new)

    def render(self) -> np.ndarray:
        frames = self._envs.render() if self._envs.render_mode == "rgb_array" else None
        if frames is None:
            raise InputError("to be drawn, a vector environment needs render_mode='rgb_array'")
        return np.asarray(frames[0])

    def close(self, *, has_failed: bool) -> None:
        inner = self._envs.unwrapped
        if isinstance(inner, AsyncVectorEnv) and (has_failed or self._closes):
            _end_processes(inner, at_once=has_failed)
        if self._closes:
            self._envs.close()

    def _read(self, obs: Any, info: dict[str, Any]) -> PyTree:
        if self._adds_mask:
            obs = arrays.with_mask(obs, [self._mask(info, index) for index in range(self._count)])
        return arrays.copy_batch(self._space, obs, self._count)

    def _final_obs(self, info: dict[str, Any], rows: np.ndarray) -> PyTree:
        finals = [info["final_obs"][row] for row in rows]
        if self._adds_mask:
            masks = [self._mask(info.get("final_info", {}), row) for row in rows]
            finals = list(map(arrays.with_mask, finals, masks))
        return arrays.stack(self._space, finals)

    def _mask(self, info: dict[str, Any], index: int) -> np.ndarray:
        given = info.get(f"_{ACTION_MASK}")
        has_one = ACTION_MASK in info and (given is None or given[index])
        mask = info[ACTION_MASK][index] if has_one else None
        return arrays.flat_mask(mask, arrays.mask_size(self._spec))


def _autoreset_mode(envs: GymVector) -> AutoresetMode:
    """The metadata comes last: all vector environments over one class write into the same."""
    mode = getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
    return AutoresetMode(mode or AutoresetMode.NEXT_STEP)


def _has_mask_method(envs: GymVector) -> bool:
    if not isinstance(envs, SyncVectorEnv | AsyncVectorEnv):
        return False
    return any(envs.call("has_wrapper_attr", "action_masks"))


def _one_copy(envs: GymVector) -> Any:
    """A single environment in this process, to be asked and not stepped; or else the batch."""
    inner = envs.unwrapped
    if isinstance(inner, AsyncVectorEnv):
        with blaming_the_environment(), inner.env_fns[0]() as single:
            return single
    return inner.envs[0] if isinstance(inner, SyncVectorEnv) else inner


def _time_limit(envs: GymVector) -> int | None:
    if isinstance(envs, SyncVectorEnv):
        limits = [time_limit(env) for env in envs.envs]
    elif isinstance(envs, AsyncVectorEnv):
        limits = [spec and spec.max_episode_steps for spec in envs.get_attr("spec")]
    else:
        limits = [getattr(envs.spec, "max_episode_steps", None)]
    return max(filter(None, limits)) if all(limits) else None


def _copy(envs: GymVector) -> GymVector:
    """Processes cannot be copied, so their environments are built anew, in the same wrappers."""
    inner = envs.unwrapped
    if not isinstance(inner, AsyncVectorEnv):
        return copy.deepcopy(envs)
    stand_in = SyncVectorEnv(inner.env_fns, autoreset_mode=inner.autoreset_mode)
    return copy.deepcopy(envs, {id(inner): stand_in})


def _end_processes(envs: AsyncVectorEnv, *, at_once: bool) -> None:
    """Its own `close` raises, and leaves the other workers running, if one has died."""
    if not at_once:
        with contextlib.suppress(EOFError, OSError):
            envs.close(timeout=3)
    for process in envs.processes:
        process.kill()
        process.join()
    envs.closed = True
