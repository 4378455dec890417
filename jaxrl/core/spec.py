"""An environment's spaces and time limit, and the one mapping to and from the agents' actions."""

import copy
import dataclasses
import functools
from typing import Any, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.actions import ActionLayout, Mixed, choice_counts
from jaxrl.core.errors import InputError
from jaxrl.core.mirror import MIRROR, Mirror, MirrorFunction
from jaxrl.core.spaces import (
    ArraySpace,
    Box,
    Dict,
    Space,
    array_spaces,
    as_space,
    map_space,
    zeros,
)
from jaxrl.core.types import ACTION_MASK, PRIVILEGED, PyTree
from jaxrl.core.values import SIZE, read_value

# Some environments write "unbounded" as the largest float.
_WIDEST_BOUND = 1e30


@dataclasses.dataclass(frozen=True, init=False)
class EnvSpec:
    """An environment's observation space, action space and time limit.

    The spaces may be Gymnasium's. Only a Python environment can do without a time limit.

    Attributes:
        mirror: The task's symmetry, from `with_mirror`; or `None`.
    """

    observation_space: Space
    action_space: Space
    max_episode_steps: int | None
    mirror: Mirror | None = dataclasses.field(default=None, init=False, repr=False)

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
    def flat_action_space(self) -> ArraySpace:
        """The one array that agents act in, in place of `action_space`.

        It is `action_space` itself, except for a `Dict`, a `Tuple` or a joint action mask. Their
        parts become one `Box`, `Discrete` or `MultiDiscrete`, or with both kinds a `Mixed`: floats
        that hold an index for each of its `counts`, and then `continuous` numbers in [-1, 1].
        """
        return self._action_layout.flat_space

    @property
    def action_shape(self) -> tuple[int, ...]:
        """The shape of an agent's action: a scalar for `Discrete`, otherwise a flat vector."""
        return self._action_layout.shape

    def with_time_limit(self, max_episode_steps: int | None) -> Self:
        """This spec with another time limit."""
        changed = dataclasses.replace(self, max_episode_steps=max_episode_steps)
        return changed.with_mirror(self.mirror)

    def with_mirror(self, mirror: MirrorFunction | Mirror | None) -> Self:
        """This spec with a symmetry, under which PPO's policy and critic are then symmetric.

        `mirror(obs, action)` returns the mirror images of one observation and one action. It may
        reorder each array and change signs, and it must be its own inverse.
        """
        if mirror is not None and self.agents:
            raise InputError(f"a {MIRROR} is for a single agent, and the environment has several")
        if callable(mirror):
            mirror = Mirror.of(mirror, self.observation_space, self.action_space)
        changed = copy.copy(self)
        vars(changed)["mirror"] = mirror
        return changed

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

    def to_env_action(self, action: jax.Array) -> PyTree:
        """Maps agents' actions, in [-1, 1] or 0..n-1, to the environment's own space."""
        return self._action_layout.to_env(action)

    def from_env_action(self, action: PyTree) -> Any:
        """The inverse of `to_env_action`, in NumPy or JAX as the action is."""
        return self._action_layout.from_env(action)

    @functools.cached_property
    def _action_layout(self) -> ActionLayout:
        return ActionLayout(self.action_space, self._has_joint_mask())

    def _has_joint_mask(self) -> bool:
        """Whether the mask has an axis for each discrete element, and so flags combinations."""
        mask = array_spaces(self.observation_space).get((ACTION_MASK,))
        counts = choice_counts(self.action_space)
        return mask is not None and mask.shape == counts and mask.size != sum(counts)

    def _check_mask(self) -> None:
        if not (isinstance(self.observation_space, Dict) and self.has_part(ACTION_MASK)):
            return
        mask, actions = self.observation_space.spaces[ACTION_MASK], self.action_space
        counts = choice_counts(actions)
        if not counts:
            raise InputError(f"an {ACTION_MASK} needs discrete actions, not {actions}")
        has_a_flag_each = isinstance(mask, ArraySpace) and mask.size == sum(counts)
        if not (has_a_flag_each or self._has_joint_mask()):
            joint = f", or the shape {counts} for a joint mask" if len(counts) > 1 else ""
            raise InputError(
                f"the {ACTION_MASK} of {actions} needs {sum(counts)} flags{joint}, not {mask}"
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


def refuse_mixed_actions(taker: str, spec: EnvSpec, remedy: str) -> None:
    """Refuses a spec in which an agent's actions have both discrete and continuous parts."""
    for each in spec.each_agent:
        if isinstance(each.flat_action_space, Mixed):
            raise InputError(
                f"{taker} takes no mix of discrete and continuous actions, as in "
                f"{each.action_space}; {remedy}"
            )


def _read_space(name: str, space: Any) -> Space:
    try:
        return as_space(space)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def _checked_actions(space: Space) -> Space:
    for part in array_spaces(space).values():
        _check_bounds(part)
    return space


def _check_bounds(space: ArraySpace) -> None:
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
