"""Goals in Gymnasium's convention: two keys of a `Dict` observation."""

from typing import Any, NamedTuple

import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.spaces import ArraySpace, Box, Dict
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import ACHIEVED_GOAL, DESIRED_GOAL, PyTree


class RelabelRequest(NamedTuple):
    """Transitions to relabel with other goals. All arrays start with the same axes.

    Attributes:
        achieved: The goal that the step has achieved.
        desired: The new goal.
        original: The goal that it was taken for.
        terminated: Whether its episode terminated then.
        is_needed: False where nobody will read the result.
    """

    achieved: PyTree
    desired: PyTree
    original: PyTree
    terminated: PyTree
    is_needed: PyTree


class RelabelResult(NamedTuple):
    """The rewards and terminations that a `RelabelRequest` gives under its new goals."""

    reward: PyTree
    terminated: PyTree


def goal_space(spec: EnvSpec, needed_by: str) -> ArraySpace:
    """The space of desired goals, or else an error that names what is missing."""
    if missing := [name for name in (ACHIEVED_GOAL, DESIRED_GOAL) if not spec.has_part(name)]:
        raise InputError(
            f"{needed_by} needs an environment with goals, but its observations have no "
            f"{' and no '.join(missing)}; try PointReach-v0"
        )
    assert isinstance(spec.observation_space, Dict)
    achieved, desired = (spec.observation_space.spaces[x] for x in (ACHIEVED_GOAL, DESIRED_GOAL))
    if not (
        isinstance(achieved, ArraySpace)
        and isinstance(desired, ArraySpace)
        and achieved.shape == desired.shape
    ):
        raise InputError(
            f"{needed_by} needs {ACHIEVED_GOAL} and {DESIRED_GOAL} to be arrays of one shape, "
            f"not {achieved} and {desired}"
        )
    return desired


def bounded_goal_space(spec: EnvSpec, needed_by: str) -> Box:
    """The goals' space, which must have bounds, for an add-on that draws goals."""
    space = goal_space(spec, needed_by)
    is_real = isinstance(space, Box) and space.dtype.kind == "f"
    if not (is_real and np.isfinite(space.high - space.low).all()):
        raise InputError(
            f"{needed_by} needs a bounded Box of floats as {DESIRED_GOAL}, not {space}"
        )
    assert isinstance(space, Box)
    return space


def read_goals(goals: Any, spec: EnvSpec, needed_by: str) -> np.ndarray:
    """Checks a user's goals, and returns them as `[goal, *goal_shape]`."""
    space = goal_space(spec, needed_by)
    wanted = f"goals must be one or more rows of {space.size} finite numbers"
    try:
        array = np.asarray(goals, float)
    except (ValueError, TypeError):
        raise InputError(f"{wanted}, all of one length") from None
    if not (array.ndim > 0 and array.size and array.shape[1:] in (space.shape, (space.size,))):
        raise InputError(f"{wanted}, not of the shape {array.shape}")
    array = array.reshape(-1, *space.shape)
    is_inside = np.isfinite(array) & (space.low <= array) & (array <= space.high)
    if not is_inside.all():
        outside = array[np.argwhere(~is_inside)[0, 0]]
        raise InputError(f"the goal {outside.tolist()} is outside the environment's {space}")
    return array.astype(space.dtype)
