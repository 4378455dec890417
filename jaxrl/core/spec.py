"""An environment's spaces and time limit, and the one mapping to and from the agents' actions."""

import dataclasses
from typing import Any, Self, TypeVar, cast

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.spaces import (
    ArraySpace,
    Box,
    Choices,
    Dict,
    Discrete,
    Space,
    array_spaces,
    as_space,
    map_space,
    zeros,
)
from jaxrl.core.types import ACTION_MASK, PRIVILEGED, PyTree
from jaxrl.core.values import SIZE, read_value

Array = TypeVar("Array", np.ndarray, jax.Array)

# Some environments write "unbounded" as the largest float.
_WIDEST_BOUND = 1e30


@dataclasses.dataclass(frozen=True, init=False)
class EnvSpec:
    """An environment's observation space, action space and time limit.

    The spaces may be Gymnasium's. Only a Python environment can do without a time limit.
    """

    observation_space: Space
    action_space: ArraySpace
    max_episode_steps: int | None

    def __init__(
        self, observation_space: Any, action_space: Any, max_episode_steps: int | None = None
    ) -> None:
        vars(self).update(
            observation_space=_read_space("observation_space", observation_space),
            action_space=_checked_actions(_read_space("action_space", action_space)),
            max_episode_steps=read_value("max_episode_steps", max_episode_steps, int | None, SIZE),
        )
        seen = {path[:1] for path in array_spaces(self.observation_space)}
        if not seen - {(ACTION_MASK,), (PRIVILEGED,)}:
            raise InputError(f"{self.observation_space} has no part that the actor may observe")
        self._check_mask()

    @property
    def agents(self) -> tuple[str, ...]:
        """The agents' names in a `MultiAgentSpec`, in the order of every `[agent]` axis."""
        return ()

    @property
    def each_agent(self) -> tuple["EnvSpec", ...]:
        """The spec of each agent: this one, if there is a single agent."""
        return (self,)

    @property
    def reward_shape(self) -> tuple[int, ...]:
        """The shape of a reward: a scalar, or `[agent]`."""
        return (len(self.agents),) if self.agents else ()

    @property
    def action_shape(self) -> tuple[int, ...]:
        """The shape of an agent's action: a scalar for `Discrete`, otherwise a flat vector."""
        return () if isinstance(self.action_space, Discrete) else (self.action_space.size,)

    def with_time_limit(self, max_episode_steps: int | None) -> Self:
        """This spec with another time limit."""
        return dataclasses.replace(self, max_episode_steps=max_episode_steps)

    def has_part(self, name: str) -> bool:
        """Whether observations are a `Dict` with this key."""
        return isinstance(self.observation_space, Dict) and name in self.observation_space.spaces

    def example_obs(self, rows: int) -> PyTree:
        """A batch of zeros that is laid out as observations are, to initialise networks with."""
        return zeros(self.observation_space, rows)

    def action_mask(self, obs: PyTree) -> jax.Array | None:
        """`[batch, choices]` flags of the allowed actions, if observations have them."""
        if not self.has_part(ACTION_MASK):
            return None
        return jnp.reshape(obs[ACTION_MASK], (len(obs[ACTION_MASK]), -1)) != 0

    def assert_obs(self, obs: PyTree, *leading: int | None) -> None:
        """Checks the shapes of observations behind leading axes, of which `None` takes any size."""
        map_space(
            lambda part, value: chex.assert_shape(value, (*leading, *part.shape)),
            self.observation_space,
            obs,
        )

    def assert_action(self, action: PyTree, rows: int) -> None:
        """Checks the shape of a batch of agents' actions."""
        chex.assert_shape(action, (rows, *self.action_shape))

    def to_env_action(self, action: jax.Array) -> jax.Array:
        """Maps agents' actions, in [-1, 1] or 0..n-1, to the environment's own space."""
        space = self.action_space
        leading = action.shape[: action.ndim - len(self.action_shape)]
        action = action.reshape(*leading, *space.shape) if leading + space.shape else action.sum()
        # Bounds of the whole batch's shape would be allocated while a run is only being weighed.
        shape = (1,) * len(leading) + space.shape
        low, high = (bound.reshape(shape) for bound in (space.low, space.high))
        if isinstance(space, Choices):
            return jnp.asarray(action + low if low.any() else action, space.dtype)
        low, high = low.astype(np.float32), high.astype(np.float32)
        if space.dtype.kind == "f":
            scaled = (high + low) / 2 + action * ((high - low) / 2)
        else:
            # Each integer gets an equal share of [-1, 1].
            scaled = jnp.floor(low + (action + 1) * ((high - low + 1) / 2))
        return jnp.clip(scaled, low, high).astype(space.dtype)

    def from_env_action(self, action: Array) -> Array:
        """The inverse of `to_env_action`, in NumPy or JAX as the action is."""
        space: ArraySpace = self.action_space
        shape = (*action.shape[: action.ndim - len(space.shape)], *self.action_shape)
        if isinstance(space, Choices):
            index: Array = (action - space.low).astype(np.int32)
            return index.reshape(shape)
        low, high = space.low.astype(float), space.high.astype(float)
        width = high - low + (space.dtype.kind != "f")
        unit = (action - (high + low) / 2) / np.where(width > 0, width / 2, 1)
        return cast(Array, unit.clip(-1, 1).astype(np.float32).reshape(shape))

    def _check_mask(self) -> None:
        if not (isinstance(self.observation_space, Dict) and self.has_part(ACTION_MASK)):
            return
        mask, actions = self.observation_space.spaces[ACTION_MASK], self.action_space
        if not isinstance(actions, Choices):
            raise InputError(f"an {ACTION_MASK} needs discrete actions, not {actions}")
        if not isinstance(mask, ArraySpace) or mask.size != sum(actions.counts):
            raise InputError(
                f"the {ACTION_MASK} of {actions} needs {sum(actions.counts)} flags, not {mask}"
            )


def check_compatible(trained: Any, other: Any, networks: str) -> None:
    """Refuses an environment whose spaces differ from those that `networks` were trained on."""

    def layout(part: ArraySpace) -> Any:
        # Bytes are scaled by their bound; other bounds of a Box do not reach the networks.
        return part.shape if isinstance(part, Box) and part.dtype != np.uint8 else part

    if trained.agents != other.agents:
        expected, given = (", ".join(spec.agents) or "a single agent" for spec in (trained, other))
        raise InputError(f"{networks} play {expected}, not {given}")
    if trained.agents:
        for agent in trained.agents:
            check_compatible(
                trained.agent_spec(agent), other.agent_spec(agent), f"for {agent}, {networks}"
            )
        return
    seen, given = (map_space(layout, spec.observation_space) for spec in (trained, other))
    if seen != given:
        raise InputError(f"{networks} take observations of shape {seen}, not {given}")
    if trained.action_space != other.action_space:
        raise InputError(f"{networks} act in {trained.action_space}, not {other.action_space}")


def _read_space(name: str, space: Any) -> Space:
    try:
        return as_space(space)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def _checked_actions(space: Space) -> ArraySpace:
    if not isinstance(space, ArraySpace):
        raise InputError(
            f"a {type(space).__name__} action space is unsupported; join its parts into one Box or "
            "MultiDiscrete"
        )
    if space.exceeds_dtype:
        raise InputError(
            "a Box of integer actions must have bounds within 32 bits; give it the range that "
            "matters, or make it a Box of floats"
        )
    if not (space.size and np.abs([space.low, space.high], dtype=float).max() < _WIDEST_BOUND):
        raise InputError(
            f"a Box of actions must be bounded, not {space}; give it the range that matters, and "
            "leave out Gymnasium's ClipAction"
        )
    return space
