"""Calls an environment, checks the shapes that it returns, and fixes their dtypes.

The checks run while JAX traces, so they cost nothing per step.
"""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._platform.precision import at_full_precision
from jaxrl.core.errors import InputError
from jaxrl.core.multi_agent import MultiAgentSpec
from jaxrl.core.observations import MISFIT, largest_flagged
from jaxrl.core.protocols import Environment
from jaxrl.core.signals import SUCCESS
from jaxrl.core.spaces import ArraySpace, Dict, Space, map_space, zeros
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, PyTree, TimeStep
from jaxrl.ops.trees import type_change


def time_limit(env: Environment) -> int:
    """A compiled evaluation could never be stopped without one."""
    if env.spec.max_episode_steps is None:
        raise InputError(
            "a pure-JAX environment needs max_episode_steps, in its spec or as a setting"
        )
    return env.spec.max_episode_steps


def example_action(spec: EnvSpec) -> PyTree:
    """Zeros in the form that `step` takes."""
    return zeros(
        Dict(spec.action_spaces) if isinstance(spec, MultiAgentSpec) else spec.action_space
    )


def checked_reset(
    env: Any, key: Key, params: PyTree, goal: jax.Array | None = None
) -> tuple[PyTree, PyTree]:
    """`env.reset`, and `env.set_goal` if there is one to set, with arrays for all leaves."""
    start = _checked_start(env, "reset", at_full_precision(env.reset)(key, params))
    return with_goal(env, start, params, goal)


def with_goal(
    env: Any, start: tuple[PyTree, PyTree], params: PyTree, goal: jax.Array | None
) -> tuple[PyTree, PyTree]:
    """The `(state, obs)` of a reset, after `env.set_goal` if there is one to set."""
    if goal is None:
        return start
    return _checked_start(env, "set_goal", at_full_precision(env.set_goal)(start[0], goal, params))


def _checked_start(env: Any, method: str, result: Any) -> tuple[PyTree, PyTree]:
    if not (isinstance(result, tuple) and len(result) == 2):
        raise InputError(f"{type(env).__name__}.{method} must return (state, obs)")
    return as_arrays(result[0]), _checked_obs(env, method, result[1])


def checked_step(
    env: Environment, state: PyTree, action: PyTree, key: Key, params: PyTree
) -> tuple[PyTree, TimeStep]:
    """`env.step`, with a float32 reward, boolean flags, and a state like the one before."""
    name = f"{type(env).__name__}.step"
    result = at_full_precision(env.step)(state, action, key, params)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], TimeStep)):
        raise InputError(f"{name} must return (state, jaxrl.TimeStep(obs, reward, terminated))")
    next_state, outcome = as_arrays(result[0]), result[1]
    if change := type_change("state", state, next_state):
        raise InputError(f"{name} {change}; give it that type in reset")

    def scalar(field: str, value: Any, dtype: Any) -> jax.Array:
        if isinstance(value, Mapping) or jnp.asarray(value).shape != ():
            raise InputError(f"{name} must give a scalar as {field}, not {_described(value)}")
        return jnp.asarray(value, dtype)

    def of_each(field: str, value: Any, dtype: Any) -> PyTree:
        if not (agents := env.spec.agents):
            return scalar(field, value, dtype)
        if not isinstance(value, Mapping):
            return dict.fromkeys(agents, scalar(f"{field}, or a dict by agent", value, dtype))
        _check_agents(f"{name} must give {field}", agents, value)
        return {agent: scalar(f"{agent}'s {field}", value[agent], dtype) for agent in agents}

    obs = _checked_obs(env, "step", outcome.obs)
    info = _scalars(name, outcome.info)
    if changed := changed_by_cast(env, outcome.obs):
        info[MISFIT] = largest_flagged(changed, axes=0)
    return next_state, TimeStep(
        obs=obs,
        reward=of_each("reward", outcome.reward, jnp.float32),
        terminated=of_each("terminated", outcome.terminated, bool),
        truncated=scalar("truncated", outcome.truncated, bool),
        info=info,
    )


def changed_by_cast(env: Environment, obs: PyTree) -> list[tuple[jax.Array, jax.Array]]:
    """Each part of an observation that its integer dtype might change, with flags where it does."""
    found = []

    def compare(space: ArraySpace, part: Any) -> None:
        given = jnp.asarray(part)
        if space.dtype.kind != "f" and not np.can_cast(given.dtype, space.dtype):
            cast = given.astype(space.dtype)
            found.append((given, cast.astype(jnp.float32) != given.astype(jnp.float32)))

    map_space(compare, _observed_space(env), obs)
    return found


def _scalars(source: str, info: Any) -> dict[str, jax.Array]:
    """The scalar entries of a possibly nested `info`, in float32. The others are not for logs."""
    if not isinstance(info, Mapping):
        raise InputError(f"{source} must give a dict as info, not a {type(info).__name__}")
    scalars: dict[str, jax.Array] = {}
    for key, value in info.items():
        if isinstance(value, Mapping):
            scalars |= {f"{key}/{name}": item for name, item in _scalars(source, value).items()}
        elif _is_numeric(value) and (key == SUCCESS or np.size(value) == 1):
            scalars[str(key)] = jnp.asarray(value, jnp.float32).mean()
    return scalars


def _is_numeric(value: Any) -> bool:
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.number, jnp.bool_))
    return isinstance(value, Real)


def _observed_space(env: Environment) -> Space:
    if isinstance(env.spec, MultiAgentSpec):
        return Dict(env.spec.observation_spaces | env.spec.world_spaces)
    return env.spec.observation_space


def _checked_obs(env: Environment, method: str, obs: Any) -> PyTree:
    name = f"{type(env).__name__}.{method}"

    def check(space: ArraySpace, part: Any) -> jax.Array:
        is_number = not isinstance(part, dict) and jnp.asarray(part).size == space.size == 1
        if not is_number and (isinstance(part, dict) or jnp.asarray(part).shape != space.shape):
            raise InputError(f"{name} observes {_described(part)}, but its spec says {space.shape}")
        return jnp.asarray(part).astype(space.dtype).reshape(space.shape)

    if isinstance(env.spec, MultiAgentSpec):
        keys = (*env.spec.agents, *env.spec.world_spaces)
        _check_agents(f"{name} must give observations", keys, obs)
    return map_space(check, _observed_space(env), obs)


def _check_agents(demand: str, agents: tuple[str, ...], value: Any) -> None:
    if not (isinstance(value, Mapping) and value.keys() == set(agents)):
        given = list(value) if isinstance(value, Mapping) else f"a {type(value).__name__}"
        raise InputError(f"{demand} as a dict with the keys {list(agents)}, not {given}")


def _described(value: Any) -> str:
    return "a dict" if isinstance(value, Mapping) else f"the shape {jnp.asarray(value).shape}"


def as_arrays(tree: PyTree) -> PyTree:
    """All leaves as arrays without weak types, under which a loop would compile a second time."""

    def convert(leaf: Any) -> jax.Array:
        array = jnp.asarray(leaf)
        return array.astype(array.dtype) if jax.typeof(array).weak_type else array

    return jax.tree.map(convert, tree)
