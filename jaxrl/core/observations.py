"""Brings observations into their space's dtypes, and finds the values that this would change."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.multi_agent import GONE, GROUPS, STATUS, MultiAgentSpec
from jaxrl.core.spaces import ArraySpace, Discrete, MultiDiscrete, Space, map_space
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import PyTree

# In a compiled environment's `info` and metrics: an observed value that its space cannot hold, or
# what has overflowed a simulator's buffers; otherwise -inf.
MISFIT = "misfit_observation"


def cast_exactly(space: ArraySpace, values: Any) -> np.ndarray:
    """A copy in the space's dtype. A `ValueError` names a value that an integer cannot hold."""
    if space.dtype.kind == "f":
        return np.array(values, space.dtype)
    given = np.array(values)
    if given.dtype == space.dtype:
        return given
    with np.errstate(invalid="ignore"):
        cast = given.astype(space.dtype)
    if (is_changed := cast != given).any():
        raise ValueError(describe_misfit(given[is_changed][0], space))
    return cast


def describe_misfit(value: Any, where: EnvSpec | Space) -> str:
    """The error message for a value outside its space."""
    space = where.observation_spaces if isinstance(where, MultiAgentSpec) else _space_of(where)
    return (
        f"the observation {float(value):.12g} is not in {space}; "
        "declare a space that holds it, such as a Box of floats"
    )


def unknown_choices(where: EnvSpec | Space, obs: PyTree) -> list[tuple[Any, Any]]:
    """Each one-hot part of `[batch, ...]` observations, with flags where it is out of range.

    Such a value would reach the networks as all zeros. The arrays may be NumPy's or JAX's.
    """
    found = []

    def check(space: ArraySpace, values: Any) -> None:
        if isinstance(space, Discrete | MultiDiscrete):
            found.append((values, (values < space.low[None]) | (values > space.high[None])))

    if not isinstance(where, MultiAgentSpec):
        map_space(check, _space_of(where), obs)
        return found
    for place, (agent, seen) in enumerate(where.unstack(obs[GROUPS]).items()):
        is_there = obs[STATUS][:, place] != GONE
        for values, flags in unknown_choices(where.agent_spec(agent), seen):
            found.append((values, (flags.T & is_there).T))
    return found


def check_choices(where: EnvSpec | Space, obs: PyTree, rows: Any = slice(None)) -> None:
    """Raises a `ValueError` that names the first of NumPy's `unknown_choices` in these rows."""
    for values, flags in unknown_choices(where, obs):
        if flags[rows].any():
            raise ValueError(describe_misfit(values[rows][flags[rows]][0], where))


def largest_flagged(parts: list[tuple[jax.Array, jax.Array]], axes: int) -> jax.Array:
    """Behind so many leading axes, the largest flagged value of all parts, or else -inf."""

    def largest(values: jax.Array, flags: jax.Array) -> jax.Array:
        values = jnp.maximum(values.astype(jnp.float32), np.finfo(jnp.float32).min)
        return jnp.where(flags, values, -jnp.inf).max(axis=range(axes, values.ndim))

    return functools.reduce(jnp.maximum, [largest(*part) for part in parts])


def _space_of(where: EnvSpec | Space) -> Space:
    return where.observation_space if isinstance(where, EnvSpec) else where
