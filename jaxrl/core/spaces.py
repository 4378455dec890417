"""Hashable descriptions of observations and actions."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxrl.core.errors import InputError
from jaxrl.core.values import SIZE, read_value


class Box:
    """Arrays with elementwise bounds. Without `shape`, the bounds' own shape is taken."""

    def __init__(
        self,
        low: ArrayLike,
        high: ArrayLike,
        shape: Sequence[int] | None = None,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.dtype = np.dtype(jax.dtypes.canonicalize_dtype(np.dtype(dtype)))
        try:
            if shape is None:
                shape = np.broadcast_shapes(np.shape(low), np.shape(high))
            self.low = np.broadcast_to(np.array(low, self.dtype), shape)
            self.high = np.broadcast_to(np.array(high, self.dtype), shape)
        except ValueError as error:
            raise InputError(
                f"a Box's bounds must be numbers that fit its shape: {error}"
            ) from None
        if not np.all(self.low <= self.high):
            raise InputError("a Box's low must not exceed its high")
        self.shape: tuple[int, ...] = self.low.shape
        self._identity = (self.shape, self.dtype, self.low.tobytes(), self.high.tobytes())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Box) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"Box({self.low.min():g}, {self.high.max():g}, {self.shape}, {self.dtype})"


@dataclasses.dataclass(frozen=True)
class Discrete:
    """The integers 0 to n - 1."""

    n: int
    shape = ()
    dtype = np.dtype(np.int32)

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", read_value("a Discrete's n", self.n, int, SIZE))


Space = Box | Discrete


@dataclasses.dataclass(frozen=True)
class EnvSpec:
    """What an environment observes and takes, and after how many steps its episodes are cut."""

    observation_space: Box
    action_space: Space
    max_episode_steps: int

    def __post_init__(self) -> None:
        limit = read_value("max_episode_steps", self.max_episode_steps, int, SIZE)
        object.__setattr__(self, "max_episode_steps", limit)
        observations, actions = self.observation_space, self.action_space
        if not isinstance(observations, Box):
            raise InputError(f"observation_space must be a jaxrl.Box, not {observations!r}")
        if not isinstance(actions, Space):
            raise InputError(f"action_space must be a jaxrl.Box or Discrete, not {actions!r}")
        if isinstance(actions, Box):
            is_bounded = np.isfinite(actions.low).all() and np.isfinite(actions.high).all()
            if not (is_bounded and len(actions.shape) == 1 and actions.dtype.kind == "f"):
                raise InputError(f"a Box of actions must be a bounded float vector, not {actions}")

    def to_env_action(self, action: jax.Array) -> jax.Array:
        """Maps an agent's action, in [-1, 1] or 0..n-1, to the environment's own space."""
        space = self.action_space
        if isinstance(space, Discrete):
            return action
        low, high = (np.broadcast_to(bound, action.shape) for bound in (space.low, space.high))
        return jnp.clip((high + low) / 2 + action * ((high - low) / 2), low, high)

    def from_env_action(self, action: np.ndarray) -> np.ndarray:
        """The inverse of `to_env_action`."""
        space = self.action_space
        if isinstance(space, Discrete):
            return action
        half_width = np.where(space.high > space.low, (space.high - space.low) / 2, 1)
        unit: np.ndarray = (action - (space.high + space.low) / 2) / half_width
        return unit.clip(-1, 1).astype(space.dtype)


def check_compatible(trained: EnvSpec, other: EnvSpec, networks: str) -> None:
    """Refuses an environment in which `networks` would see or do something else."""
    seen, given = trained.observation_space.shape, other.observation_space.shape
    if seen != given:
        raise InputError(f"{networks} take observations of shape {seen}, not {given}")
    if trained.action_space != other.action_space:
        raise InputError(f"{networks} act in {trained.action_space}, not {other.action_space}")


def zeros(space: Space, *leading: int) -> jax.Array:
    """Zeros of the space's shape and dtype, behind the given leading axes."""
    return jnp.zeros((*leading, *space.shape), space.dtype)
