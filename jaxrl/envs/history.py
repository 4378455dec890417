"""Stacks an environment's last observations, oldest first. A reset repeats its observation."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.mirror import Mirror
from jaxrl.core.multi_agent import GONE, GROUPS, STATUS, MultiAgentSpec
from jaxrl.core.protocols import Environment
from jaxrl.core.spaces import (
    ArraySpace,
    Box,
    Dict,
    MultiBinary,
    MultiDiscrete,
    Space,
    array_spaces,
    as_space,
    map_space,
)
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import (
    ACHIEVED_GOAL,
    ACTION_MASK,
    DESIRED_GOAL,
    PRIVILEGED,
    Key,
    PyTree,
    TimeStep,
)
from jaxrl.envs.checked import checked_reset, checked_step, with_goal
from jaxrl.envs.host.base import HostEnv, HostStep, HostVector
from jaxrl.envs.wrappers import Wrapper
from jaxrl.networks.inputs import is_image
from jaxrl.ops.trees import replace_rows

HISTORY = "history"
# Only their present values mean anything.
_NOT_STACKED = (ACTION_MASK, ACHIEVED_GOAL, DESIRED_GOAL, PRIVILEGED)
# A space holds two bounds for each number. Four frames of full HD in colour are 25 million.
_MAX_NUMBERS = 2**25
# Not `standardization`, whose statistics are of single observations.
_PASSED_ON = (
    "size", "is_borrowed", "dt", "goal_rules", "normalizers", "arguments", "signal_names",
    "preset_family", "offers_world_state",
)  # fmt: skip


class Stacking:
    """Stacks `length` observations, behind any leading axes, in NumPy or JAX as they are.

    Scalars and single images gain a first axis. Other arrays are joined along the one they have.

    Attributes:
        spec: The spec with the stacked spaces.
        stacked_frames: `length`, if all images are stacks that move on by one frame; otherwise 0.
    """

    def __init__(self, spec: EnvSpec, length: int) -> None:
        _check_size(spec, length)
        self.length = length
        self.spec: EnvSpec
        self.stacked_frames = 0
        if isinstance(spec, MultiAgentSpec):
            spaces = {name: self._space(x) for name, x in spec.observation_spaces.items()}
            self.spec = spec.with_observations(spaces)
            return
        space = self._space(spec.observation_space)
        self.spec = EnvSpec(space, spec.action_space, spec.max_episode_steps)
        before, after = array_spaces(spec.observation_space), array_spaces(space)
        if spec.mirror:
            pairs = zip(spec.mirror.parts, before.values(), after.values(), strict=True)
            parts = tuple(part.repeated(new.size // old.size) for part, old, new in pairs)
            self.spec = self.spec.with_mirror(Mirror(parts, spec.mirror.action))
        images = [path for path, part in after.items() if is_image(part)]
        if images and all(after[path].shape[1:] == before[path].shape for path in images):
            self.stacked_frames = length

    def filled(self, space: Space, obs: PyTree) -> PyTree:
        """The stack at an episode's start."""

        def fill(part: ArraySpace, new: Any) -> Any:
            leading = new.shape[: new.ndim - len(part.shape)]
            flat = new.reshape(*leading, 1, part.size).repeat(self.length, axis=-2)
            return flat.reshape(*leading, *self._shape(part))

        return _map_stacked(fill, space, obs)

    def pushed(self, space: Space, obs: PyTree, stack: PyTree) -> PyTree:
        """The stack with `obs` as its newest, and without its oldest."""

        def push(part: ArraySpace, new: Any, old: Any) -> Any:
            leading = new.shape[: new.ndim - len(part.shape)]
            kept = old.reshape(*leading, self.length, part.size)[..., 1:, :]
            join = np.concatenate if isinstance(new, np.ndarray) else jnp.concatenate
            return join([kept, new.reshape(*leading, 1, part.size)], axis=-2).reshape(old.shape)

        return _map_stacked(push, space, obs, stack)

    def _shape(self, part: ArraySpace) -> tuple[int, ...]:
        if not part.shape or (is_image(part) and len(part.shape) < 4):
            return (self.length, *part.shape)
        return (self.length * part.shape[0], *part.shape[1:])

    def _space(self, space: Space) -> Space:
        def stacked(part: ArraySpace, _: Space) -> ArraySpace:
            low, high = (np.resize(bound, self._shape(part)) for bound in (part.low, part.high))
            if isinstance(part, Box):
                return Box(low, high, dtype=part.dtype)
            if isinstance(part, MultiBinary):
                return MultiBinary(low.shape)
            return MultiDiscrete(high - low + 1, low)

        return as_space(_map_stacked(stacked, space, map_space(lambda part: part, space)))


def _check_size(spec: EnvSpec, length: int) -> None:
    if isinstance(spec, MultiAgentSpec):
        spaces = list(spec.observation_spaces.values())
    else:
        spaces = [spec.observation_space]
    numbers = length * sum(part.size for x in spaces for part in array_spaces(x).values())
    if numbers > _MAX_NUMBERS:
        raise InputError(
            f"a stacked observation would hold {numbers:,} numbers, and holds at most "
            f"{_MAX_NUMBERS:,}; lower env.{HISTORY}"
        )


def _map_stacked(function: Callable[..., Any], space: Space, obs: PyTree, *more: PyTree) -> PyTree:
    """`map_space` over the parts that are stacked. The other parts come from `obs`."""
    if not isinstance(space, Dict):
        return map_space(function, space, obs, *more)
    return {
        name: obs[name]
        if name in _NOT_STACKED
        else map_space(function, part, *(each[name] for each in (obs, *more)))
        for name, part in space.spaces.items()
    }


def map_sensed(function: Callable[..., Any], spec: EnvSpec, *trees: PyTree) -> PyTree:
    """`map_space` over what the agents sense. The other parts come from the first observation."""
    return _for_each_agent(functools.partial(_map_stacked, function), spec, *trees)


def _for_each_agent(function: Callable[..., PyTree], spec: EnvSpec, *trees: PyTree) -> PyTree:
    if not isinstance(spec, MultiAgentSpec):
        return function(spec.observation_space, *trees)
    return trees[0] | {
        agent: function(space, *(tree[agent] for tree in trees))
        for agent, space in spec.observation_spaces.items()
    }


class Stacked(NamedTuple):
    """The state of a `History`: the inner environment's, and the last observations."""

    inner: PyTree
    stack: PyTree


class History(Wrapper):
    """Stacks the observations of a pure-JAX environment."""

    def __init__(self, env: Environment, length: int) -> None:
        super().__init__(env)
        self.stacking = Stacking(env.spec, length)
        self.spec = self.stacking.spec

    def reset(self, key: Key, params: PyTree) -> tuple[Stacked, PyTree]:
        state, obs = checked_reset(self.env, key, params)
        stack = _for_each_agent(self.stacking.filled, self.env.spec, obs)
        return Stacked(state, stack), stack

    def step(
        self, state: Stacked, action: jax.Array, key: Key, params: PyTree
    ) -> tuple[Stacked, TimeStep]:
        inner, outcome = checked_step(self.env, state.inner, action, key, params)
        stack = _for_each_agent(self.stacking.pushed, self.env.spec, outcome.obs, state.stack)
        return Stacked(inner, stack), outcome._replace(obs=stack)

    def set_goal(self, state: Stacked, goal: jax.Array, params: PyTree) -> tuple[Stacked, PyTree]:
        inner, obs = with_goal(self.env, (state.inner, None), params, goal)
        stack = _for_each_agent(self.stacking.filled, self.env.spec, obs)
        return Stacked(inner, stack), stack

    def unwrap(self, state: Stacked, params: PyTree) -> tuple[PyTree, PyTree]:
        return state.inner, params


class HostHistory(HostEnv):
    """Stacks the observations of an environment that Python steps."""

    def __init__(self, env: HostEnv, length: int) -> None:
        self.env = env
        self.stacking = Stacking(env.spec, length)
        self.spec = self.stacking.spec
        self.stacked_frames = self.stacking.stacked_frames
        for name in _PASSED_ON:
            setattr(self, name, getattr(env, name))

    def start(self, count: int, *, to_render: bool) -> HostVector:
        return _StackingVector(self.env.start(count, to_render=to_render), self.stacking)

    def spare(self) -> HostEnv:
        return HostHistory(self.env.spare(), self.stacking.length)


class _StackingVector:
    """A `HostVector` around another, to which it leaves all that has no observations."""

    def __init__(self, vector: HostVector, stacking: Stacking) -> None:
        self._vector = vector
        self._stacking = stacking
        self.spec = stacking.spec

    def __getattr__(self, name: str) -> Any:
        return getattr(self._vector, name)

    def reset(self, seeds: list[int]) -> PyTree:
        self._stack = self._for_each_group(self._stacking.filled, self._vector.reset(seeds))
        return self._stack

    def step(self, actions: PyTree, wanted: np.ndarray | None) -> HostStep:
        step = self._vector.step(actions, wanted)
        self._newest = step.obs
        self._stack = self._for_each_group(self._stacking.pushed, step.obs, self._stack)
        # In place of a step, a vector environment may have reset the copy.
        self._start_over(~step.is_step, step.obs)
        return step._replace(obs=self._stack)

    def restart(self, ended: np.ndarray, step: HostStep) -> PyTree:
        self._start_over(ended, self._vector.restart(ended, step._replace(obs=self._newest)))
        return self._stack

    def _start_over(self, rows: np.ndarray, obs: PyTree) -> None:
        if rows.any():
            fresh = self._for_each_group(self._stacking.filled, obs)
            self._stack = replace_rows(rows, fresh, self._stack)

    def _for_each_group(self, function: Callable[..., PyTree], *trees: PyTree) -> PyTree:
        spec = self._vector.spec
        if not isinstance(spec, MultiAgentSpec):
            return function(spec.observation_space, *trees)
        status = trees[0][STATUS]
        groups = {}
        for name, group in spec.groups.items():
            stack = function(group.spec.observation_space, *(x[GROUPS][name] for x in trees))
            # Learners see zeros for an agent that is gone.
            is_there = status[:, group.places] != GONE
            groups[name] = jax.tree.map(lambda x, kept=is_there: (x.T * kept.T).T, stack)
        return trees[0] | {GROUPS: groups}
