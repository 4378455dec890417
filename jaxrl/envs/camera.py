"""Draws a MuJoCo model by casting rays, which needs no display, OpenGL or driver."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_WIDTH, _HEIGHT = 480, 360
# Tangent of half the vertical field of view.
_ZOOM = 0.36
# In the world's frame: from the robot towards the camera, and towards the sun.
_BACK = np.array([0.3, -1.0, 0.4]) / math.hypot(0.3, 1.0, 0.4)
_SUN = np.array([-0.3, -0.5, 1.0]) / math.hypot(0.3, 0.5, 1.0)
_SKY = np.array([0.87, 0.92, 0.97], np.float32)
_TILES = np.array([[0.80, 0.81, 0.83], [0.70, 0.72, 0.75]], np.float32)
# Those that MuJoCo's viewer shows by default.
_GROUPS = np.array([1, 1, 1, 0, 0, 0], np.uint8)


class Camera:
    """Looks at the moving bodies from the side, and follows them if they travel.

    It draws geoms in their colours, without textures.

    Args:
        mj_model: The model.
        poses: The fields of an `MjData` throughout the episode, which the view must hold.
    """

    def __init__(self, mj_model: Any, poses: Sequence[Mapping[str, Any]]) -> None:
        import mujoco

        model = self._model = copy.copy(mj_model)
        # These bounds hold only geoms that collide, and would cut the others off.
        model.body_bvhadr[:] = -1
        data = self._posed(poses[0])
        is_plane = model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE
        self._is_floor = is_plane & (data.geom_xmat[:, 8] > 0.99)
        model.geom_size[self._is_floor, :2] = 0
        has_material = model.geom_matid >= 0
        colours = model.geom_rgba.copy()
        colours[has_material] = model.mat_rgba[model.geom_matid[has_material]]
        self._colours = colours[:, :3]
        self._is_moving = (model.body_weldid[model.geom_bodyid] > 0) & ~is_plane
        spheres = [self._bounds(self._posed(pose)) for pose in poses]
        centres, radii = map(np.array, zip(*spheres, strict=True))
        middle = (centres.min(axis=0) + centres.max(axis=0)) / 2
        whole = (np.linalg.norm(centres - middle, axis=1) + radii).max()
        self._radius = float(np.median(radii))
        self._fixed_on = None
        if whole < 2.5 * self._radius:
            self._fixed_on = middle
            self._radius = max(self._radius, whole / 1.3)

        right = np.cross([0, 0, 1], _BACK) / math.hypot(*_BACK[:2])
        up = np.cross(_BACK, right)
        across = np.linspace(-1, 1, _WIDTH)[None, :, None] * _WIDTH / _HEIGHT
        down = np.linspace(1, -1, _HEIGHT)[:, None, None]
        rays = (_ZOOM * (across * right + down * up) - _BACK).reshape(-1, 3)
        self._rays = rays / np.linalg.norm(rays, axis=1, keepdims=True)

    def __call__(self, pose: Mapping[str, Any]) -> np.ndarray:
        """The `[height, width, 3]` uint8 image. Several threads may call it at once."""
        data = self._posed(pose)
        centre, radius = self._bounds(data)
        target = centre if self._fixed_on is None else self._fixed_on
        eye = target + _BACK * 1.5 * self._radius / _ZOOM
        geom, distance, normal = self._cast(data, eye, self._rays)
        seen = np.flatnonzero(geom >= 0)
        geom, distance, normal = geom[seen], distance[seen], normal[seen]
        points = eye + distance[:, None] * self._rays[seen]

        # Tiles of a round size, near the robot's own.
        tile = np.floor(points[:, :2] / 2 ** round(math.log2(self._radius))).astype(int)
        tiles = _TILES[(tile[:, 0] + tile[:, 1]) % 2]
        colour = np.where(self._is_floor[geom, None], tiles, self._colours[geom])
        sunlight = np.maximum(_towards_sun(normal), 0) * self._is_lit(data, points, centre, radius)
        colour *= (0.55 + 0.15 * normal[:, 2] + 0.4 * sunlight)[:, None]
        haze = np.clip(distance / (25 * self._radius) - 0.2, 0, 1).astype(np.float32)[:, None]

        image = np.tile(_SKY, (len(self._rays), 1))
        image[seen] = colour + haze * (_SKY - colour)
        return np.asarray(255 * image.clip(0, 1), np.uint8).reshape(_HEIGHT, _WIDTH, 3)

    def _posed(self, pose: Mapping[str, Any]) -> Any:
        import mujoco

        data = mujoco.MjData(self._model)
        for name, value in pose.items():
            getattr(data, name)[:] = np.nan_to_num(value, posinf=0, neginf=0)
        mujoco.mj_kinematics(self._model, data)
        return data

    def _bounds(self, data: Any) -> tuple[np.ndarray, float]:
        """The centre and the radius of a sphere around all that moves."""
        if not self._is_moving.any():
            return self._model.stat.center, self._model.stat.extent
        places = data.geom_xpos[self._is_moving]
        centre = places.mean(axis=0)
        reach = np.linalg.norm(places - centre, axis=1) + self._model.geom_rbound[self._is_moving]
        return centre, reach.max()

    def _is_lit(
        self, data: Any, points: np.ndarray, centre: np.ndarray, radius: float
    ) -> np.ndarray:
        """Only shadows around the robot are looked for."""
        offset = points - centre
        near = (
            np.einsum("ij,ij->i", offset, offset) - _towards_sun(offset) ** 2 < (1.2 * radius) ** 2
        )
        sun = centre + 20 * radius * _SUN
        # As a share of the way from the sun to the point.
        _, share, _ = self._cast(data, sun, points[near] - sun)
        is_lit = np.ones(len(points), bool)
        is_lit[near] = (share < 0) | (share > 0.999)
        return is_lit

    def _cast(self, data: Any, start: np.ndarray, rays: np.ndarray) -> tuple[np.ndarray, ...]:
        """For `[ray, 3]` directions: the geom that is hit or -1, the distance, and the normal."""
        import mujoco

        count = len(rays)
        geom, distance, normal = np.zeros(count, np.int32), np.zeros(count), np.zeros(3 * count)
        rays = rays.ravel()
        mujoco.mj_multiRay(
            self._model, data, start, rays, _GROUPS, True, -1, geom, distance, normal, count, 1e9
        )
        return geom, distance, normal.reshape(count, 3)


def _towards_sun(vectors: np.ndarray) -> np.ndarray:
    # Not `@`, whose BLAS threads would spin on the cores that draw other frames.
    return np.asarray(np.einsum("ij,j->i", vectors, _SUN))
