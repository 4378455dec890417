"""Domain randomisation (Tobin et al. 2017): the wrappers that draw or fix parameters."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.core.errors import InputError
from jaxrl.core.protocols import Environment
from jaxrl.core.settings import has_tracer
from jaxrl.core.types import Key, PyTree, TimeStep
from jaxrl.envs.adapters.brax_family import physics_of
from jaxrl.envs.checked import checked_reset, checked_step, with_goal
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.tasks.base import BuiltIn
from jaxrl.envs.tasks.brax_goals import MODEL
from jaxrl.envs.wrappers import Wrapper, find_wrapper, unwrapped, without_wrapper
from jaxrl.ops.streams import ResetStream
from jaxrl.ops.trees import named_leaves, replace_leaves

# The paths of the parameters that no `Randomized` draws in the code being traced. A user's wrapper
# may hold one in any way, even in a closure under `jit`, whose cache tells these values apart.
_FIXED = jax.make_user_context(frozenset())
_EVERY_PATH = "*"

Range = tuple[Any, Any]


class Drawn(struct.PyTreeNode):
    """The state of a `Randomized` environment.

    Attributes:
        inner: The state of the environment inside.
        values: The episode's parameters, by path.
        ranges: The `(path, low, high)` that they were drawn within. A traced end is `None`.
    """

    inner: PyTree
    values: dict[str, jax.Array]
    ranges: tuple[tuple[str, Any, Any], ...] = struct.field(pytree_node=False)


class Randomized(Wrapper):
    """Draws some of the `params` at each reset, uniformly within their `(low, high)`.

    Equal ranges on the two fields of a simulator's stiffness or density share one draw.
    """

    def __init__(self, env: Environment, ranges: Mapping[str, Range]) -> None:
        super().__init__(env)
        self.ranges = dict(sorted(ranges.items()))
        self._leaders = _shared_draws(env, self.ranges)

    def reset(self, key: Key, params: PyTree) -> tuple[Drawn, PyTree]:
        given = named_leaves(params)
        split = jax.random.split(ResetStream.PARAMETERS.of(key), len(self.ranges))
        keys = dict(zip(self.ranges, split, strict=True))
        values = {path: jnp.asarray(given[path]) for path in self.ranges}
        ranges = []
        for path, ends in self.ranges.items():
            if _FIXED.value.isdisjoint((path, _EVERY_PATH)):
                values[path] = _uniform(keys[self._leaders.get(path, path)], values[path], *ends)
                low, high = (None if has_tracer(end) else end for end in ends)
                ranges.append((path, low, high))
        state, obs = self.env.reset(key, replace_leaves(params, values))
        return Drawn(state, values, tuple(ranges)), obs

    def step(
        self, state: Drawn, action: jax.Array, key: Key, params: PyTree
    ) -> tuple[Drawn, TimeStep]:
        inner, outcome = self.env.step(state.inner, action, key, self.unwrap(state, params)[1])
        return state.replace(inner=inner), outcome

    def set_goal(self, state: Drawn, goal: jax.Array, params: PyTree) -> tuple[Drawn, PyTree]:
        inner, obs = with_goal(self.env, (state.inner, None), self.unwrap(state, params)[1], goal)
        return state.replace(inner=inner), obs

    def unwrap(self, state: Drawn, params: PyTree) -> tuple[PyTree, PyTree]:
        return state.inner, replace_leaves(params, state.values)


class Fixed(Wrapper):
    """Keeps every `Randomized` inside from drawing the parameters at some paths, by default all."""

    def __init__(self, env: Environment, paths: Iterable[str] = (_EVERY_PATH,)) -> None:
        super().__init__(env)
        self._paths = frozenset(paths)

    def reset(self, key: Key, params: PyTree) -> tuple[PyTree, PyTree]:
        with _FIXED(_FIXED.value | self._paths):
            return checked_reset(self.env, key, params)

    def step(
        self, state: PyTree, action: jax.Array, key: Key, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        # A user's wrapper may reset within its step.
        with _FIXED(_FIXED.value | self._paths):
            return checked_step(self.env, state, action, key, params)

    def set_goal(self, state: PyTree, goal: jax.Array, params: PyTree) -> Any:
        with _FIXED(_FIXED.value | self._paths):
            return with_goal(self.env, (state, None), params, goal)

    def unwrap(self, state: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
        # It adds nothing to the state, though a `Drawn` inside lists fewer ranges.
        return state, params


def _shared_draws(env: Environment, ranges: Mapping[str, Range]) -> dict[str, str]:
    """By the path of a parameter that shares its draw, the path whose key it takes."""
    physics = physics_of(env)
    if physics is None or physics.fields is None:
        return {}
    paths = param_paths(env.params)
    leaders = {}
    for name in physics.fields.paths:
        partner = physics.fields.partner(name)
        if partner is None:
            continue
        path = paths[name]
        other = paths[partner]
        if path in ranges and other in ranges and all(map(_is_same, ranges[path], ranges[other])):
            leaders[path] = min(path, other)
    return leaders


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (not has_tracer((first, second)) and first == second)


def _uniform(key: Key, like: jax.Array, low: Any, high: Any) -> jax.Array:
    if _is_same(low, high):
        return jnp.full(like.shape, low, like.dtype)
    if jnp.issubdtype(like.dtype, jnp.floating):
        return jax.random.uniform(key, like.shape, like.dtype, low, high)
    return jax.random.randint(key, like.shape, low, high + 1).astype(like.dtype)


def ranges_of(env: Any) -> dict[str, list[Any]]:
    """The `[low, high]` of each parameter that any environment draws, by its path."""
    inner = unwrapped(env)
    if isinstance(inner, HostEnv | BuiltIn) or physics_of(inner):
        randomized = find_wrapper(env, Randomized)
        return {path: list(ends) for path, ends in randomized.ranges.items()} if randomized else {}
    # Only its state tells what a user's class wraps.
    reset = functools.partial(checked_reset, env)
    state, _ = jax.eval_shape(reset, jax.random.key(0), env.params)
    return _ranges_in(state)


def _ranges_in(state: PyTree) -> dict[str, list[Any]]:
    ranges: dict[str, list[Any]] = {}
    for part in jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, Drawn)):
        if isinstance(part, Drawn):
            ranges |= {path: ends for path, *ends in part.ranges} | _ranges_in(part.inner)
    return ranges


def is_randomized(env: Any) -> bool:
    """Whether any environment draws its parameters."""
    return bool(ranges_of(env))


def require_randomized(env: Any) -> None:
    """Refuses a randomised evaluation of an environment that draws nothing."""
    if not is_randomized(env):
        raise InputError("a randomised evaluation needs env.randomize or env.randomization_fn")


def model_name(env: Any) -> str:
    """What a report says of the environment that it was taken on."""
    return "randomized" if is_randomized(env) else "nominal"


def nominal(env: Any) -> Any:
    """Any environment without its randomisation. A simulator keeps its kernels."""
    env = without_wrapper(env, Randomized)
    return Fixed(env) if is_randomized(env) else env


def param_paths(params: PyTree) -> dict[str, str]:
    """By its name as a setting, the path of each leaf that can be set."""
    paths = {path.removeprefix(f"{MODEL}."): path for path in named_leaves(params)}
    return {name or "params": path for name, path in paths.items()}
