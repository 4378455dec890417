"""A scene as a page for Brax's interactive viewer, which runs in the browser."""

import collections
import dataclasses
import json
from typing import Any

import numpy as np

from jaxrl.analysis.html import data_url
from jaxrl.envs.rendering.scene import Item, Scene

_BRAX_VIEWER = "https://cdn.jsdelivr.net/gh/google/brax@v{}/brax/visualizer/js/viewer.js"
# Brax's viewer knows no transparency and no shape that stretches, and has one view for all models.
_SCRIPT = """
import {Viewer as BraxViewer} from "BRAX_VIEWER";

export class Viewer extends BraxViewer {
  constructor(element, system) {
    super(element, system);
    const distance = Math.hypot(...system.eye);
    this.controls.target.copy(this.target.position);
    this.camera.position.fromArray(system.eye).add(this.target.position);
    this.camera.followDistance = distance;
    this.camera.near = 0.02 * distance;
    this.camera.far = 50 * distance;
    this.scene.fog.near = 10 * distance;
    this.scene.fog.far = 20 * distance;
    this.setSize();
  }

  render() {
    const {geoms, stretches, opt} = this.system;
    const frame = Math.round(this.animator.action.time / opt.timestep);
    for (const [name, parts] of Object.entries(geoms)) {
      const group = this.scene.getObjectByName(name);
      if (name in stretches) {
        group.visible = stretches[name][frame] > 0;
        group.scale.z = stretches[name][frame] || 1;
      }
      parts.forEach(({rgba}, index) => group.children[index].traverse((part) => {
        if (part.type == "AxesHelper") part.visible = this.debugMode;
        if (!part.isMesh) return;
        const material = part.baseMaterial;
        material.color.fromArray(rgba).convertSRGBToLinear();
        // The floor's tiles turn from dark grey to shades of its colour.
        material.map?.image.data.fill(255).fill(190, 4, 12);
        material.opacity = rgba[3] * (this.debugMode ? 0.6 : 1);
        material.transparent = material.opacity < 1;
        material.depthWrite = part.castShadow = !material.transparent;
      }));
    }
    this.renderer.render(this.scene, this.camera);
    this.needsRender = false;
  }
}
"""
# The viewer numbers a mesh's vertices in 16 bits.
_MOST_VERTICES = 2**16


@dataclasses.dataclass
class _Link:
    """Items that move together.

    Attributes:
        geoms: The items in the link's frame, as the viewer reads them.
        poses: The `[frame, 7]` positions and quaternions.
        lengths: A tendon segment's half length in each frame, or 0 where it is absent.
    """

    geoms: list[dict[str, Any]]
    poses: np.ndarray
    lengths: np.ndarray | None = None


def viewer_page(scene: Scene, frame_seconds: float) -> str:
    """The HTML page of a whole episode."""
    import brax
    from brax.io import html

    links = _links(scene)
    poses = np.stack([link.poses for link in links.values()], axis=1).round(5)
    system = {
        "opt": {"timestep": frame_seconds},
        "geoms": {
            name: [geom | {"link_idx": index} for geom in link.geoms]
            for index, (name, link) in enumerate(links.items())
        },
        "states": {"x": [{"pos": x[:, :3], "rot": x[:, 3:]} for x in poses]},
        "stretches": {name: x.lengths for name, x in links.items() if x.lengths is not None},
        "eye": -1.3 * scene.view.distance * scene.view.axes[2],
    }
    script = _SCRIPT.replace("BRAX_VIEWER", _BRAX_VIEWER.format(brax.__version__))
    url = data_url("text/javascript", script.encode())
    content = json.dumps(system, default=np.ndarray.tolist)
    page: str = html.render_from_json(content, height="100vh", colab=False, base_url=url)
    return page


def _links(scene: Scene) -> dict[str, _Link]:
    """The links by name: the camera's target, then the bodies and the tendons' segments."""
    model, data = scene.model, scene.data
    bodies = np.zeros((len(scene), model.nbody, 7))
    segments: dict[str, _Link] = {}
    for frame in range(len(scene)):
        scene.update(frame)
        bodies[frame] = np.concatenate([data.xpos, data.xquat], axis=1)
        if model.ntendon:
            _add_segments(scene, frame, segments)

    carried: dict[int, list[dict[str, Any]]] = collections.defaultdict(list)
    for item in scene.items():
        # The viewer's floor has a pattern of its own, so it needs no grid.
        if item.role != "tendon" and (item.role, item.kind) != ("unknown", "box"):
            body = scene.body(item) or 0
            rotation = data.xmat[body].reshape(3, 3).T
            place = rotation @ (item.place - data.xpos[body])
            carried[body] += _geoms(scene, item, place, rotation @ item.rotation)
    point = {"name": "Sphere", "size": [0], "rgba": [0, 0, 0, 0]}
    unturned = np.tile([1, 0, 0, 0], (len(scene), 1))
    links = {"view": _Link([point], np.concatenate([scene.view.targets, unturned], axis=1))}
    for body in sorted(carried):
        # The viewer's animation takes only some characters in a name.
        name = "".join(x if x.isascii() and x.isalnum() else "_" for x in model.body(body).name)
        links[f"{name or 'body'}_{body}" if body else "world"] = _Link(
            carried[body], bodies[:, body]
        )
    return links | segments


def _add_segments(scene: Scene, frame: int, segments: dict[str, _Link]) -> None:
    counts: collections.Counter[int] = collections.Counter()
    for item in scene.items():
        if item.role != "tendon":
            continue
        counts[item.id] += 1
        name = f"tendon_{item.id}_segment_{counts[item.id]}"
        if name not in segments:
            unit = item._replace(kind="cylinder", size=(*item.size[:2], 1))
            poses = np.tile(_pose(item), (len(scene), 1))
            geoms = _geoms(scene, unit, np.zeros(3), np.eye(3))
            segments[name] = _Link(geoms, poses, np.zeros(len(scene)))
        link = segments[name]
        assert link.lengths is not None
        link.poses[frame] = _pose(item)
        link.lengths[frame] = round(item.size[2], 5)


def _geoms(
    scene: Scene, item: Item, place: np.ndarray, rotation: np.ndarray
) -> list[dict[str, Any]]:
    """An item's geoms in the viewer's format, given its pose in its link."""
    common = {"pos": place, "rot": _quaternion(rotation), "rgba": scene.colour(item)}
    radius, _, half_length = item.size
    if item.kind in ("sphere", "box"):
        return [common | {"name": item.kind.title(), "size": item.size}]
    if item.kind in ("capsule", "cylinder"):
        return [common | {"name": item.kind.title(), "size": (radius, half_length)}]
    if item.kind == "plane":
        is_floor = scene.floor is not None and scene.floor.id == item.id
        is_endless = 0 in item.size[:2] or (is_floor and scene.view.follows)
        sides = [0 if is_endless else 2 * side for side in item.size[:2]]
        return [common | {"name": "Plane", "size": sides}]

    shape = scene.shape(item)
    count = (
        1 if len(shape.vertices) <= _MOST_VERTICES else 3 * len(shape.faces) // _MOST_VERTICES + 2
    )
    meshes = []
    for faces in np.array_split(shape.faces, count):
        used, renumbered = np.unique(faces, return_inverse=True)
        vertices = shape.vertices[used].astype(float).round(6)
        meshes.append(
            common | {"name": "Mesh", "vert": vertices, "face": renumbered.reshape(-1, 3)}
        )
    return meshes


def _pose(item: Item) -> np.ndarray:
    return np.concatenate([item.place, _quaternion(item.rotation)])


def _quaternion(rotation: np.ndarray) -> np.ndarray:
    import mujoco

    quaternion = np.zeros(4)
    mujoco.mju_mat2Quat(quaternion, rotation.ravel())
    return quaternion
