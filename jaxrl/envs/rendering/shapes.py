"""The triangles of MuJoCo's geoms, each in its own frame."""

import itertools
from typing import Any, NamedTuple

import numpy as np

_SLICES, _STACKS = 14, 4
# Half the side of an unbounded plane, in units of the model's extent.
_ENDLESS = 50


class Shape(NamedTuple):
    """A surface whose faces run anticlockwise, seen from outside.

    Attributes:
        vertices: `[vertex, 3]` points.
        faces: `[face, 3]` indices of vertices.
        normals: `[face, corner, 3]` unit vectors.
    """

    vertices: np.ndarray
    faces: np.ndarray
    normals: np.ndarray


def shape_of(model: Any, kind: str, size: tuple[float, ...], asset: int) -> Shape:
    """The shape of a kind such as "capsule", given the `size` and `dataid` of an `MjvGeom`."""
    # Fortran order, since NumPy is fastest when the long axis is innermost.
    return Shape(*map(np.asfortranarray, _make(model, kind, size, asset)))


def _make(model: Any, kind: str, size: tuple[float, ...], asset: int) -> Shape:
    match kind:
        case "sphere" | "ellipsoid":
            unit = _capsule(1, 0)
            normals = _unit(unit.normals / np.maximum(size, 1e-9))
            return Shape(unit.vertices * size, unit.faces, normals)
        case "capsule":
            return _capsule(size[0], size[2])
        case "cylinder":
            return _cylinder(size[0], size[2])
        case "box":
            return _box(size)
        case "plane":
            half_sides = [side or _ENDLESS * model.stat.extent for side in size[:2]]
            return _terrain(np.zeros((2, 2)), half_sides)
        case "hfield":
            rows, columns = model.hfield_nrow[asset], model.hfield_ncol[asset]
            heights = model.hfield_data[model.hfield_adr[asset] :][: rows * columns]
            *half_sides, top, _ = model.hfield_size[asset]
            return _terrain(top * heights.reshape(rows, columns), half_sides)
        case _:
            # A mesh's `dataid` is twice its ID, plus 1 for its convex hull.
            return _mesh(model, asset // 2)


def _capsule(radius: float, half_length: float) -> Shape:
    north = np.linspace(0, np.pi / 2, _STACKS + 1)
    latitudes = np.concatenate([-north[::-1], north])
    normals = np.stack([np.cos(latitudes), np.sin(latitudes)], axis=1)
    outline = radius * normals
    outline[:, 1] += np.repeat([-half_length, half_length], len(north))
    return _revolved(outline, normals)


def _cylinder(radius: float, half_length: float) -> Shape:
    outline = np.array([(0, -1), (1, -1), (1, -1), (1, 1), (1, 1), (0, 1)])
    normals = np.array([(0, -1), (0, -1), (1, 0), (1, 0), (0, 1), (0, 1)])
    return _revolved(outline * (radius, half_length), normals)


def _revolved(outline: np.ndarray, normals: np.ndarray) -> Shape:
    """Revolves a `[point, (distance, height)]` outline, listed bottom up, about the z axis."""
    angles = np.linspace(0, 2 * np.pi, _SLICES + 1)

    def turned(points: np.ndarray) -> np.ndarray:
        distances, heights = points[:, :1], points[:, 1:]
        parts = distances * np.cos(angles), distances * np.sin(angles), heights
        return np.stack(np.broadcast_arrays(*parts), axis=2).reshape(-1, 3)

    vertices = turned(outline)
    faces = _grid(len(outline), len(angles))
    areas = np.linalg.norm(_face_normals(vertices, faces), axis=1)
    faces = faces[areas > 1e-9 * areas.max()]
    return Shape(vertices, faces, turned(normals)[faces])


def _box(half_sides: tuple[float, ...]) -> Shape:
    corners = np.array(list(itertools.product((-1, 1), repeat=3))) * half_sides
    sides = np.array(
        [(0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3)]
    )
    return _faceted(corners, np.concatenate([sides[:, :3], sides[:, (0, 2, 3)]]))


def _terrain(heights: np.ndarray, half_sides: list[float]) -> Shape:
    rows, columns = heights.shape
    x = np.linspace(-half_sides[0], half_sides[0], columns)
    y = np.linspace(-half_sides[1], half_sides[1], rows)
    vertices = np.stack([*np.meshgrid(x, y), heights], axis=2).reshape(-1, 3)
    return _faceted(vertices, _grid(rows, columns))


def _mesh(model: Any, mesh: int) -> Shape:
    vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
    faces = slice(model.mesh_faceadr[mesh], model.mesh_faceadr[mesh] + model.mesh_facenum[mesh])
    flat = _faceted(vertices, model.mesh_face[faces])
    smooth = model.mesh_normal[model.mesh_normaladr[mesh] + model.mesh_facenormal[faces]]
    is_crease = (smooth * flat.normals).sum(axis=2, keepdims=True) < 0.8
    return flat._replace(normals=np.where(is_crease, flat.normals, smooth))


def _grid(rows: int, columns: int) -> np.ndarray:
    """The faces between vertices that are numbered row by row."""
    first = np.arange(rows * columns).reshape(rows, columns)[:-1, :-1].reshape(-1, 1, 1)
    cell = np.array([(0, 1, columns + 1), (0, columns + 1, columns)])
    return np.reshape(first + cell, (-1, 3))


def _faceted(vertices: np.ndarray, faces: np.ndarray) -> Shape:
    return Shape(vertices, faces, _unit(_face_normals(vertices, faces))[:, None].repeat(3, axis=1))


def _face_normals(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    first, second, third = vertices[faces.T]
    return np.asarray(np.cross(second - first, third - first))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-30))
