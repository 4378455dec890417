"""Takes a vector environment of Gymnasium's, or a function that builds one."""

import contextlib
import copy
import warnings
from collections.abc import Callable
from typing import Any

from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

from jaxrl.core.errors import InputError, blaming_the_environment
from jaxrl.core.signals import SIGNAL_NAMES, declared_signals, read_signal_names
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import ACTION_MASK, DESIRED_GOAL
from jaxrl.envs.host.arrays import can_take_mask, with_mask_space
from jaxrl.envs.host.autoreset import Autoreset, GymVector, autoreset_mode
from jaxrl.envs.host.base import HostEnv, HostVector
from jaxrl.envs.host.goal_rules import rules_of
from jaxrl.envs.host.normalizers import (
    OBSERVATIONS,
    RETURNS,
    find_normalizers,
    read_standardization,
)
from jaxrl.envs.host.options import HostOptions
from jaxrl.envs.host.singles import limit_of_wrappers


class VectorEnvs(HostEnv):
    """What `make` builds, as it did `first`; without `make`, `first` is the user's object."""

    def __init__(
        self, first: GymVector, make: Callable[[], GymVector] | None, options: HostOptions
    ) -> None:
        limit = _longest_limit(first.unwrapped)
        as_it_is = {"max_episode_steps": (None, limit), "action_repeat": (1,), "workers": (0,)}
        for name, values in as_it_is.items():
            if getattr(options, name) not in values:
                raise InputError(
                    f"{name} cannot be applied to a vector environment; "
                    "pass a function that builds a single one"
                )
        self.make = make or (lambda: first)
        self.is_borrowed, self.size = make is None, first.num_envs
        spaces = first.single_observation_space, first.single_action_space
        self.spec = EnvSpec(*spaces, limit)
        if frames_per_second := first.metadata.get("render_fps"):
            self.dt = 1 / frames_per_second
        with blaming_the_environment():
            _, info = first.reset(seed=0)
        if not isinstance(info, dict):
            raise InputError("a vector environment's info must be a dict; leave out DictInfoToList")
        has_goals = self.spec.has_part(DESIRED_GOAL)
        inner = first.unwrapped
        if isinstance(inner, AsyncVectorEnv) and autoreset_mode(first) is AutoresetMode.SAME_STEP:
            _refuse_reused_arrays(inner)
        is_asked = has_goals or any(_copies_have(inner, x) for x in (OBSERVATIONS, RETURNS))
        single = _one_copy(first) if is_asked else inner
        if has_goals:
            self.goal_rules = rules_of(single, options, vector=first)
        self.signal_names = _signal_names(first)
        self._normalizers_of_copy = find_normalizers(single)
        self.normalizers = tuple(find_normalizers(first, single))
        self.standardization = read_standardization(first, single)
        wants_mask = options.action_mask and can_take_mask(self.spec)
        self._adds_mask = wants_mask and ACTION_MASK in info
        if self._adds_mask:
            self.spec = with_mask_space(self.spec)
        elif wants_mask and _copies_have(inner, "action_masks"):
            warnings.warn(
                "action_masks() is not used inside a vector environment; put the mask into info, "
                "or pass a function that builds a single environment",
                stacklevel=2,
            )

    def start(self, count: int, *, to_render: bool) -> HostVector:
        return Autoreset(
            self.make(),
            self.spec,
            self._adds_mask,
            self._normalizers_of_copy,
            closes=not self.is_borrowed,
        )


def _copies_have(envs: GymVector, attribute: str) -> bool:
    if not isinstance(envs, SyncVectorEnv | AsyncVectorEnv):
        return False
    return any(envs.call("has_wrapper_attr", attribute))


def _signal_names(envs: GymVector) -> tuple[str, ...]:
    inner: Any = envs
    while isinstance(inner, VectorWrapper) and not hasattr(inner, SIGNAL_NAMES):
        inner = inner.env
    if _copies_have(inner, SIGNAL_NAMES):
        return read_signal_names(inner.get_attr(SIGNAL_NAMES)[0])
    return declared_signals(inner)


def _refuse_reused_arrays(envs: AsyncVectorEnv) -> None:
    with blaming_the_environment(), envs.env_fns[0]() as single:
        single.reset(seed=0)
        obs = None
        # A random action may be one that the environment does not allow.
        with contextlib.suppress(Exception):
            obs = single.step(single.action_space.sample())[0]
        kept = copy.deepcopy(obs)
        single.reset(seed=1)
    if not data_equivalence(obs, kept):
        raise InputError(
            "the environment reuses its observation's array, so in SAME_STEP mode a reset writes "
            "over the final one; return a copy, or use NEXT_STEP"
        )


def _one_copy(envs: GymVector) -> Any:
    """A single environment in this process, to be asked and not stepped; or else the batch."""
    inner = envs.unwrapped
    if isinstance(inner, AsyncVectorEnv):
        with blaming_the_environment(), inner.env_fns[0]() as single:
            return single
    return inner.envs[0] if isinstance(inner, SyncVectorEnv) else inner


def _longest_limit(envs: GymVector) -> int | None:
    if isinstance(envs, SyncVectorEnv):
        limits = [limit_of_wrappers(env) for env in envs.envs]
    elif isinstance(envs, AsyncVectorEnv):
        limits = [spec and spec.max_episode_steps for spec in envs.get_attr("spec")]
    else:
        limits = [getattr(envs.spec, "max_episode_steps", None)]
    return max(filter(None, limits)) if all(limits) else None
