"""The contents of each frame of an episode, as MuJoCo lists them, for all renderers."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxrl.envs.rendering.camera import AZIMUTH, ZOOM, Spheres, View, choose_view
from jaxrl.envs.rendering.episode import Episode, finite_poses, set_pose
from jaxrl.envs.rendering.shapes import Shape, shape_of

# The direction to the sun, where the model's own lights are not used.
SUN = np.array([-0.3, -0.5, 1.0]) / math.hypot(0.3, 0.5, 1.0)
# Objects with a lower alpha cast no shadow.
SHADOW_ALPHA = 0.5
_GOAL_RGBA = np.array([0.1, 0.75, 0.3, 0.6], np.float32)
_SOLIDS = ("plane", "hfield", "sphere", "capsule", "ellipsoid", "cylinder", "box", "mesh", "sdf")
# Capacity for tendon segments and jaxrl's marks, beyond the geoms and the sites.
_MORE_GEOMS = 2000
# The number of grid lines on each side of the camera's target.
_GRID_LINES = 8


class Item(NamedTuple):
    """A geom, a site, a tendon's segment or a mark that jaxrl adds, in one frame.

    Attributes:
        role: MuJoCo's name for the type of the object, or "unknown" for a mark.
        id: The object's ID among those of its type.
        kind: MuJoCo's name for the type of the geom.
        size: The size as in an `MjvGeom`, whose last number is a capsule's half length.
        asset: The ID of a mesh or a height field.
        material: The ID of a textured material, or -1.
        place: The centre in the world.
        rotation: The `[3, 3]` matrix from the item's frame to the world's.
        rgba: The colour, which a texture multiplies.
    """

    role: str
    id: int
    kind: str
    size: tuple[float, ...]
    asset: int
    material: int
    place: np.ndarray
    rotation: np.ndarray
    rgba: np.ndarray


class Scene:
    """Poses a model frame by frame, and lists the visible objects with `mjv_updateScene`.

    Attributes:
        model: A copy of the episode's model, with the floor extended as far as the robot goes.
        data: The `MjData` of the latest frame.
        mjv_scene: The `MjvScene` of the latest frame.
        view: Where the camera looks.
        floor: The first level, opaque plane, if there is one.
    """

    def __init__(self, episode: Episode) -> None:
        import mujoco

        self._poses, self._goal = finite_poses(episode.poses), episode.goal
        model = self.model = copy.copy(episode.model)
        self.data = mujoco.MjData(model)
        self.mjv_scene = mujoco.MjvScene(model, model.ngeom + model.nsite + _MORE_GEOMS)
        self._options = mujoco.MjvOption()
        # Rangefinder rays take their lengths from sensor readings, which a pose lacks.
        self._options.flags[mujoco.mjtVisFlag.mjVIS_RANGEFINDER] = False
        self._camera = mujoco.MjvCamera()
        self._roles = _names(mujoco.mjtObj, "mjOBJ_")
        self._kinds = _names(mujoco.mjtGeom, "mjGEOM_")
        # The cache is bounded, since a tendon gives a new shape whenever its length changes.
        self._shape: Callable[..., Shape] = functools.lru_cache(self.mjv_scene.maxgeom)(
            functools.partial(shape_of, model)
        )
        self._mean_texels: dict[int, np.ndarray] = {}

        self._fill(0)
        first = self.items()
        self.view = self._choose_view(first)
        self._aim_camera()
        self.floor = next(filter(self._is_floor, first), None)
        self._needs_grid = False
        if self.floor is not None and self.view.follows:
            self.floor = self._extend(self.floor)
            self._needs_grid = self.texture(self.floor) is None

    def __len__(self) -> int:
        return len(self._poses)

    def update(self, frame: int) -> None:
        """Puts a frame into `data` and `mjv_scene`."""
        self._camera.lookat[:] = self.view.targets[frame]
        self._fill(frame)
        if (goal := self._goal) is not None:
            self._add_mark("SPHERE", [goal.radius] * 3, [*goal.place, 0], _GOAL_RGBA)
        if self._needs_grid:
            self._add_grid()

    def items(self) -> list[Item]:
        """The solids in the latest frame."""
        geoms = self.mjv_scene.geoms[: self.mjv_scene.ngeom]
        items = (
            Item(
                self._roles[geom.objtype],
                geom.objid,
                self._kinds[geom.type],
                tuple(geom.size.tolist()),
                geom.dataid,
                geom.matid,
                geom.pos.astype(float),
                geom.mat.astype(float),
                geom.rgba.copy(),
            )
            for geom in geoms
        )
        return [item for item in items if item.kind in _SOLIDS and item.rgba[3] > 0]

    def shape(self, item: Item) -> Shape:
        """The item's triangles."""
        return self._shape(item.kind, item.size, item.asset)

    def body(self, item: Item) -> int | None:
        """The ID of the body that carries a geom or a site."""
        if item.role not in ("geom", "site"):
            return None
        return int(getattr(self.model, f"{item.role}_bodyid")[item.id])

    def texture(self, item: Item) -> np.ndarray | None:
        """The `[height, width, 3]` uint8 texture of the item's material, if it has one."""
        import mujoco

        model, role = self.model, mujoco.mjtTextureRole.mjTEXROLE_RGB
        if item.material < 0 or (texture := model.mat_texid[item.material, role]) < 0:
            return None
        shape = model.tex_height[texture], model.tex_width[texture], model.tex_nchannel[texture]
        texels = model.tex_data[model.tex_adr[texture] :][: math.prod(map(int, shape))]
        return np.broadcast_to(texels.reshape(shape)[..., :3], (*shape[:2], 3))

    def colour(self, item: Item) -> np.ndarray:
        """The item's RGBA, with the mean of any texture."""
        if item.material not in self._mean_texels:
            texture = self.texture(item)
            mean = np.ones(3) if texture is None else texture.mean(axis=(0, 1)) / 255
            self._mean_texels[item.material] = np.array([*mean, 1])
        return np.asarray(item.rgba * self._mean_texels[item.material])

    def _fill(self, frame: int) -> None:
        import mujoco

        set_pose(self.model, self.data, self._poses[frame])
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(
            self.model, self.data, self._options, None, self._camera, everything, self.mjv_scene
        )

    def _choose_view(self, items: list[Item]) -> View:
        """Chooses the view, taking jointed bodies as the robot and mocap bodies as goals."""
        model = self.model
        jointed, mocap, still = [], [], []
        for item in items:
            if (body := self.body(item)) is None or item.kind == "plane":
                continue
            if model.body_dofnum[model.body_weldid[body]]:
                jointed.append(item)
            elif model.body_mocapid[model.body_rootid[body]] >= 0:
                mocap.append(item)
            else:
                still.append(item)
        spheres = self._track(jointed + mocap)
        robot = spheres.only(slice(2 * len(jointed)))
        goals = spheres.only(slice(2 * len(jointed), None))
        if not jointed:
            robot = self._still(model.stat.center, model.stat.extent)
        if (goal := self._goal) is not None:
            goals = goals.joined(self._still(np.array([*goal.place, 0]), goal.radius))

        # A static geom is scenery if it is large or collides, and otherwise may mark a goal.
        largest = 3 * np.median(robot.bound().radii)
        landmarks = [
            item
            for item in still
            if item.role == "site"
            or (sum(self._capsule(item)) < largest and not self._collides(item))
        ]
        return choose_view(robot, goals, self._track(landmarks))

    def _track(self, items: list[Item]) -> Spheres:
        """Two spheres for each geom or site, at its ends, throughout the episode."""
        data = self.data
        rows = [x.id + (self.model.ngeom if x.role == "site" else 0) for x in items]
        radii, half_lengths = np.reshape([self._capsule(x) for x in items], (-1, 2)).T
        centres, axes = np.zeros((2, len(self), len(items), 3))
        for frame, pose in enumerate(self._poses if items else ()):
            set_pose(self.model, data, pose)
            centres[frame] = np.concatenate([data.geom_xpos, data.site_xpos])[rows]
            axes[frame] = np.concatenate([data.geom_xmat, data.site_xmat])[rows, 2::3]
        reach = axes * half_lengths[:, None]
        ends = np.stack([centres - reach, centres + reach], axis=2)
        radii = np.tile(radii.repeat(2), (len(self), 1))
        return Spheres(ends.reshape(*radii.shape, 3), radii)

    def _capsule(self, item: Item) -> tuple[float, float]:
        """The radius and the half length of a capsule around the item."""
        if item.kind in ("capsule", "cylinder"):
            return item.size[0], item.size[2]
        return np.linalg.norm(self.shape(item).vertices, axis=1).max(), 0

    def _still(self, centre: np.ndarray, radius: float) -> Spheres:
        return Spheres(np.tile(centre, (len(self), 1, 1)), np.full((len(self), 1), radius))

    def _collides(self, item: Item) -> bool:
        import mujoco

        model, flags = self.model, mujoco.mjtDisableBit
        contacts_off = int(flags.mjDSBL_CONTACT) | int(flags.mjDSBL_CONSTRAINT)
        if item.role != "geom" or model.opt.disableflags & contacts_off:
            return False
        return bool(model.geom_contype[item.id] or model.geom_conaffinity[item.id])

    def _aim_camera(self) -> None:
        view, vis = self.view, self.model.vis
        self._camera.azimuth = AZIMUTH
        self._camera.elevation = view.elevation
        self._camera.distance = view.distance
        vis.global_.orthographic = False
        vis.global_.fovy = 2 * math.degrees(math.atan(ZOOM))
        vis.map.znear = 0.05 * view.distance / self.model.stat.extent
        vis.map.zfar = 40 * view.distance / self.model.stat.extent

    def _is_floor(self, item: Item) -> bool:
        is_level = item.kind == "plane" and item.rotation[2, 2] > 1 - 1e-6
        return is_level and self.body(item) == 0 and item.rgba[3] == 1

    def _extend(self, floor: Item) -> Item:
        """Enlarges the drawn floor to cover the robot's path, as the physical one is infinite."""
        size = self.model.geom_size[floor.id]
        travel = np.abs((self.view.targets - floor.place) @ floor.rotation).max(axis=0)[:2]
        # A simulation that blows up would stretch the texture beyond a float's precision.
        travel = travel.clip(max=500 * self.view.distance)
        is_left = (size[:2] > 0) & (travel > size[:2] - self.view.radius) & (travel > size[:2] / 2)
        factors = np.ones(2)
        factors[is_left] = (travel + 10 * self.view.distance)[is_left] / size[:2][is_left]
        # A plane's third size is its grid spacing.
        size *= (*factors, factors.max())
        if floor.material >= 0 and not self.model.mat_texuniform[floor.material]:
            self.model.mat_texrepeat[floor.material] *= factors
        return floor._replace(size=tuple(size.tolist()))

    def _add_grid(self) -> None:
        """Draws a grid, since a tracked robot would seem to stand still on a plain floor."""
        assert self.floor is not None
        spacing = 2.0 ** round(math.log2(self.view.radius))
        middle = np.round(self._camera.lookat / spacing) * spacing
        middle[2] = self.floor.place[2]
        rgba = self.floor.rgba * np.array([0.7, 0.7, 0.7, 1], np.float32)
        for axis in (0, 1):
            size = np.array([_GRID_LINES, _GRID_LINES, 0.004]) * spacing
            size[axis] = 0.012 * spacing
            for line in range(-_GRID_LINES, _GRID_LINES + 1):
                self._add_mark("BOX", size, middle + line * spacing * np.eye(3)[axis], rgba)

    def _add_mark(self, kind: str, size: Any, place: Any, rgba: np.ndarray) -> None:
        import mujoco

        scene = self.mjv_scene
        if scene.ngeom == scene.maxgeom:
            return
        geom = scene.geoms[scene.ngeom]
        code = getattr(mujoco.mjtGeom, f"mjGEOM_{kind}")
        mujoco.mjv_initGeom(geom, code, np.array(size), np.array(place), np.eye(3).ravel(), rgba)
        geom.objtype = mujoco.mjtObj.mjOBJ_UNKNOWN
        geom.objid = -1
        geom.category = mujoco.mjtCatBit.mjCAT_DECOR
        scene.ngeom += 1


def _names(enum: Any, prefix: str) -> dict[int, str]:
    return {int(x): name.removeprefix(prefix).lower() for name, x in enum.__members__.items()}
