"""A simulator's episode, in MuJoCo's terms."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

# An environment may have changed these in its simulator's model, and not in the `MjModel`.
_GEOMETRY = (
    *("body_pos", "body_quat", "jnt_pos", "jnt_axis", "qpos0"),
    *("geom_pos", "geom_quat", "geom_size", "site_pos", "site_quat"),
)
# A pose with a larger value, in metres or radians, counts as diverged.
_LARGEST = 1e6

Pose = Mapping[str, np.ndarray]


class Goal(NamedTuple):
    """A goal on the floor that is not part of the model, with its success radius."""

    place: np.ndarray
    radius: float


@dataclasses.dataclass(frozen=True)
class Episode:
    """The model, poses and goal that a video shows.

    Attributes:
        model: The `MjModel` that was simulated.
        poses: `MjData` fields per frame. If `xpos` and `xquat` are among them, they place the
            bodies, regardless of `qpos`.
        goal: The goal to mark, if any.
    """

    model: Any
    poses: Sequence[Pose]
    goal: Goal | None = None


def simulated_model(mj_model: Any, system: Any, fields: Mapping[str, Any]) -> Any:
    """A copy of an `MjModel`, with the geometry of a Brax or MJX model, and an episode's fields."""
    model = copy.copy(mj_model)
    geometry = {name: getattr(system, name) for name in _GEOMETRY}
    for name, value in (geometry | dict(fields)).items():
        # Dotted paths are options, or Brax's own arrays, which show only in the poses.
        if isinstance(field := getattr(model, name, None), np.ndarray):
            field[:] = np.reshape(value, field.shape)
    # MuJoCo skips the offsets that were zero when it compiled the model.
    model.body_sameframe[:] = 0
    model.geom_sameframe[:] = 0
    model.site_sameframe[:] = 0
    return model


def finite_poses(poses: Sequence[Pose]) -> list[Pose]:
    """The poses, with each diverged pose replaced by the last valid one."""
    shown: list[Pose] = [{}]
    for pose in poses:
        is_finite = all((np.abs(value) < _LARGEST).all() for value in pose.values())
        shown.append(pose if is_finite else shown[-1])
    return shown[1:]


def set_pose(model: Any, data: Any, pose: Pose) -> None:
    """Computes where the bodies, geoms, sites, tendons and lights are."""
    import mujoco

    for name, value in pose.items():
        getattr(data, name)[:] = value
    mujoco.mj_kinematics(model, data)
    if "xpos" in pose:
        _place_bodies(model, data, pose["xpos"], pose["xquat"])
    mujoco.mj_comPos(model, data)
    mujoco.mj_camlight(model, data)
    mujoco.mj_tendon(model, data)


def _place_bodies(model: Any, data: Any, xpos: np.ndarray, xquat: np.ndarray) -> None:
    """Moves each body, with its geoms and sites, from its kinematic pose to `xpos` and `xquat`."""
    import mujoco

    before = data.xmat.reshape(-1, 3, 3).copy()
    data.xquat[:] = xquat
    for matrix, quaternion in zip(data.xmat, data.xquat, strict=True):
        mujoco.mju_quat2Mat(matrix, quaternion)
    turns = data.xmat.reshape(-1, 3, 3) @ before.mT
    for bodies, places, matrices in (
        (model.geom_bodyid, data.geom_xpos, data.geom_xmat),
        (model.site_bodyid, data.site_xpos, data.site_xmat),
    ):
        offsets = places - data.xpos[bodies]
        places[:] = xpos[bodies] + np.einsum("nij,nj->ni", turns[bodies], offsets)
        matrices[:] = (turns[bodies] @ matrices.reshape(-1, 3, 3)).reshape(-1, 9)
    data.xpos[:] = xpos
