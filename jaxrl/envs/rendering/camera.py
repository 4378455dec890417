"""Chooses the view of an episode, so that it holds the robot and its goals."""

import math
from typing import NamedTuple, Self

import numpy as np

WIDTH, HEIGHT = 480, 360
# The tangent of half the vertical field of view.
ZOOM = 0.36
# In degrees, as for MuJoCo's free camera.
AZIMUTH = 107.0
_FROM_THE_SIDE, _FROM_ABOVE = -21.0, -55.0
# In robot radii. With anything farther in view, the robot would be only a few pixels wide.
_FARTHEST = 50


class Spheres(NamedTuple):
    """Bounding spheres of objects, as `[frame, thing, 3]` centres and `[frame, thing]` radii."""

    centres: np.ndarray
    radii: np.ndarray

    def only(self, things: np.ndarray | slice) -> Self:
        """The spheres that a mask or a slice selects."""
        return type(self)(self.centres[:, things], self.radii[:, things])

    def joined(self, other: Self) -> Self:
        """These spheres concatenated with `other`."""
        return type(self)(*(np.concatenate(pair, axis=1) for pair in zip(self, other, strict=True)))

    def reach_from(self, points: np.ndarray) -> np.ndarray:
        """The `[frame, thing]` distances from `[frame, 3]` points to each sphere's far side."""
        return np.asarray(np.linalg.norm(self.centres - points[:, None], axis=2) + self.radii)

    def bound(self) -> Self:
        """One sphere per frame that encloses all of the frame's spheres."""
        reach = self.radii[..., None]
        middle = ((self.centres - reach).min(axis=1) + (self.centres + reach).max(axis=1)) / 2
        return type(self)(middle[:, None], self.reach_from(middle).max(axis=1, keepdims=True))

    def at_once(self) -> Self:
        """The spheres of all frames, merged into a single frame."""
        return type(self)(self.centres.reshape(1, -1, 3), self.radii.reshape(1, -1))


class View(NamedTuple):
    """Where a camera looks.

    Attributes:
        targets: The `[frame, 3]` points in the middle of the picture.
        radius: The distance from a target within which everything is in the picture.
        elevation: The camera's pitch in degrees.
        follows: Whether the camera tracks the robot.
    """

    targets: np.ndarray
    radius: float
    elevation: float
    follows: bool

    @property
    def distance(self) -> float:
        """The distance from the camera to its target."""
        return 1.05 * self.radius * math.hypot(1, 1 / ZOOM)

    @property
    def axes(self) -> np.ndarray:
        """The picture's right, up and forward directions in the world, as rows."""
        yaw, pitch = math.radians(AZIMUTH), math.radians(self.elevation)
        right = np.array([math.sin(yaw), -math.cos(yaw), 0])
        forward = math.cos(pitch) * np.array([math.cos(yaw), math.sin(yaw), math.tan(pitch)])
        return np.stack([right, np.cross(right, forward), forward])


def choose_view(robot: Spheres, goals: Spheres, landmarks: Spheres) -> View:
    """A fixed view of the whole episode, or one that follows a robot that travels.

    Goals always stay in view. Landmarks count only for a fixed view.
    """
    around = robot.bound()
    centres = around.centres[:, 0]
    size = float(np.median(around.radii))
    goals = goals.only(goals.reach_from(centres).min(axis=0) < _FARTHEST * size)
    landmarks = landmarks.only(landmarks.reach_from(centres).min(axis=0) < _FARTHEST * size)
    everything = robot.joined(goals).joined(landmarks)
    whole = everything.at_once().bound()
    if whole.radii.item() < 2.5 * max(size, everything.bound().radii[0, 0]):
        targets = np.broadcast_to(whole.centres[0], centres.shape)
        radius = max(whole.radii.item(), 1.3 * size)
        return View(targets, radius, _choose_elevation(everything), follows=False)

    # The box around the limbs would shake the camera, and so would every small hop.
    middles = robot.centres.mean(axis=1, keepdims=True)
    heights = middles[..., 2]
    heights -= np.clip(heights - np.median(heights), -0.2 * size, 0.2 * size)
    steady = Spheres(middles, np.full_like(around.radii, size))
    followed = steady.joined(goals).bound()
    radius = np.clip(followed.radii.max(), 1.6 * size, _FARTHEST * size)
    are_in_view = followed.radii <= radius
    targets = np.where(are_in_view, followed.centres[:, 0], steady.centres[:, 0])
    return View(targets, float(radius), _choose_elevation(robot.joined(goals)), follows=True)


def _choose_elevation(things: Spheres) -> float:
    """The camera's pitch: from above for a flat scene, otherwise from the side."""
    extents = np.ptp(things.centres, axis=1)
    is_flat = extents[:, 2].max() < 0.2 * np.median(extents[:, :2].max(axis=1))
    return _FROM_ABOVE if is_flat else _FROM_THE_SIDE
