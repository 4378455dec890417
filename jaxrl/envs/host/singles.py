"""Single Gymnasium environments, of which jaxrl makes the batch."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import gymnasium

from jaxrl.core.errors import InputError
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import ACTION_MASK
from jaxrl.envs.host import arrays
from jaxrl.envs.host.base import HostEnv, HostVector, blaming_the_environment
from jaxrl.envs.host.copies import Copies, GymEnv, build, wrap
from jaxrl.envs.host.copies_vector import CopiesVector
from jaxrl.envs.host.duplicates import copy_whole, copying
from jaxrl.envs.host.goal_rules import rules_of
from jaxrl.envs.host.masks import can_take_mask, with_mask_space
from jaxrl.envs.host.normalizers import find_normalizers, read_standardization
from jaxrl.envs.host.options import HostOptions
from jaxrl.envs.host.workers import Workers, pickled

_PASSING_WRAPPERS = (
    gymnasium.wrappers.OrderEnforcing,
    gymnasium.wrappers.PassiveEnvChecker,
    gymnasium.wrappers.RecordEpisodeStatistics,
    gymnasium.wrappers.TimeLimit,
)


class SingleEnvs(HostEnv):
    """Copies from `make`, of which `first` is one; without `make`, `first` is the user's object."""

    def __init__(
        self, first: GymEnv, make: Callable[..., GymEnv] | None, options: HostOptions
    ) -> None:
        self._make, self._options = make, options
        self._object = first if make is None else None
        self.is_borrowed, self.size = make is None, 1 if make is None else None
        if options.workers and make is None:
            raise InputError("workers need a function that builds the environment, not an object")
        if options.workers and make is not None:
            pickled(make)

        limit = limit_of_wrappers(wrap(first, options.max_episode_steps, 1))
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
        self.normalizers = tuple(find_normalizers(first))
        self.standardization = read_standardization(first)

        wants_mask = options.action_mask and can_take_mask(self.spec)
        self._asks_mask = wants_mask and first.has_wrapper_attr("action_masks")
        self.adds_mask = self._asks_mask or (wants_mask and ACTION_MASK in start[1])
        if self.adds_mask:
            self.spec = with_mask_space(self.spec)

    def start(self, count: int, *, to_render: bool) -> HostVector:
        options = self._options
        source = self._make or self._borrow
        make = functools.partial(build, source, options.max_episode_steps, options.action_repeat)
        if options.workers and not to_render:
            return self._vector(Workers(make, count, self._asks_mask, options.workers), count)
        return self._vector(Copies(make, list(range(count)), self._asks_mask), count)

    def spare(self) -> HostEnv:
        if self._object is None:
            return self
        twin = copy.copy(self)
        make = functools.partial(copy_whole, self._object, [self._object])
        with copying():
            make()
        vars(twin).update(_make=make, is_borrowed=False)
        return twin

    def _vector(self, copies: Copies | Workers, count: int) -> CopiesVector:
        return CopiesVector(self, copies, count)

    def _borrow(self) -> GymEnv:
        assert self._object is not None
        return self._object


def limit_of_wrappers(env: Any) -> int | None:
    """The shortest limit among an environment's wrappers."""
    limits = []
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            limits.append(vars(env)["_max_episode_steps"])
        env = env.env
    return min(limits, default=None)


def _stacked_frames(env: Any) -> int:
    """Those of a `FrameStackObservation`, unless a wrapper that may change its stacks is around."""
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.FrameStackObservation):
            return env.stack_size
        if not isinstance(env, _PASSING_WRAPPERS):
            break
        env = env.env
    return 0
