"""MJX's collision functions, called only for the pairs of geoms that may touch."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from mujoco.mjx import GeomType
from mujoco.mjx._src import collision_driver

from jaxrl.ops.branching import map_where
from jaxrl.ops.trees import select, take

# The distance that MJX gives for convex shapes that are apart.
_APART = 1.0
_GROUND = {GeomType.PLANE, GeomType.HFIELD}
_ROUND = {GeomType.SPHERE, GeomType.CAPSULE}


class Points(NamedTuple):
    """The `[point]` distances of contacts, their positions, and their frames."""

    dist: jax.Array
    pos: jax.Array
    frame: jax.Array


class Contacts(NamedTuple):
    """The contacts of one `condim`.

    Attributes:
        contact: MJX's `Contact`.
        geoms: The `[pair, 2]` geoms that may collide.
        pairs: Each contact's pair. It is a NumPy array unless the model limits its contacts.
    """

    condim: int
    contact: Any
    geoms: np.ndarray
    pairs: Any


class _Shapes(NamedTuple):
    """The poses and sizes of two geoms."""

    pos: jax.Array
    mat: jax.Array
    size: jax.Array


def collide(model: Any, data: Any) -> list[Contacts]:
    """The contacts of `mjx.collision`. Those that do not touch may differ in all but that."""
    if not data._impl.ncon:
        return []
    geoms = collision_driver._geom_groups(model)
    groups = collision_driver._contact_groups(model, data)
    found = []
    for condim in sorted({key.condim for key in groups}):
        keys = [key for key in groups if key.condim == condim]
        pairs = []
        points = []
        first = 0
        for key in keys:
            of_key = np.array(geoms[key])[:, :2]
            chosen, of_chosen = _collide_group(model, data, key, of_key, groups[key].includemargin)
            pairs.append((first + chosen).repeat(len(of_chosen.dist) // len(chosen)))
            points.append(of_chosen)
            first += len(of_key)
        is_fixed = all(isinstance(x, np.ndarray) for x in pairs)
        contact = _joined([groups[key] for key in keys])
        pairs, kept = _deepest(
            (np if is_fixed else jnp).concatenate(pairs),
            _joined(points),
            contact.includemargin,
            collision_driver._numeric(model, "max_contact_points"),
        )
        contact = take(contact, pairs).replace(**kept._asdict())
        all_geoms = np.concatenate([geoms[key] for key in keys])[:, :2]
        found.append(Contacts(int(condim), contact, all_geoms, pairs))
    return found


def _collide_group(
    model: Any, data: Any, key: Any, geoms: np.ndarray, margins: jax.Array
) -> tuple[Any, Points]:
    """The pairs that pass MJX's broad phase, and the points of all of them."""
    function = collision_driver._COLLISION_FUNC[key.types]
    shapes = _Shapes(data.geom_xpos, data.geom_xmat, model.geom_size)
    is_on_ground = key.types[0] in _GROUND
    limit = collision_driver._numeric(model, "max_geom_pairs")
    pairs: Any = np.arange(len(geoms))
    if 0 <= limit < len(geoms) and not is_on_ground:
        gaps = jnp.linalg.norm(shapes.pos[geoms[:, 1]] - shapes.pos[geoms[:, 0]], axis=1)
        pairs = _smallest(gaps - model.geom_rbound[geoms].sum(axis=1), limit)
        shapes = _loop(limit, lambda index: _shapes_of(shapes, geoms, pairs[index]))
    else:
        shapes = take(shapes, geoms)

    def points_of(shapes: _Shapes) -> Points:
        posed = data.replace(geom_xpos=shapes.pos, geom_xmat=shapes.mat)
        return Points(
            *function(model.replace(geom_size=shapes.size), posed, key, np.array([[0, 1]]))
        )

    if key.types[0] == GeomType.PLANE or set(key.types) <= _ROUND:
        points = jax.vmap(points_of)(shapes)
    else:
        is_near = jnp.ones(len(pairs), bool)
        if not is_on_ground:
            boxes = jax.vmap(functools.partial(_may_touch, model, key.types))
            is_near = boxes(shapes, jnp.asarray(geoms)[pairs], margins[pairs])
        nowhere = _no_points(len(pairs), function.ncon)
        points = map_where(is_near, lambda index: points_of(take(shapes, index)), nowhere)
    return pairs, jax.tree.map(jnp.concatenate, points)


def _shapes_of(shapes: _Shapes, geoms: np.ndarray, pair: jax.Array) -> _Shapes:
    """A dynamic index costs a select for each choice, and there are fewer geoms than pairs."""
    sides = []
    for column in geoms.T:
        distinct, places = np.unique(column, return_inverse=True)
        sides.append(take(take(shapes, distinct), jnp.asarray(places)[pair][None]))
    both: _Shapes = _joined(sides)
    return both


def _may_touch(model: Any, types: Any, shapes: _Shapes, geoms: jax.Array, margin: Any) -> jax.Array:
    """Whether no face of the two geoms' bounding boxes separates them."""
    centres = []
    halves = []
    for kind, pos, mat, size, geom in zip(types, *shapes, geoms, strict=True):
        radius, length, _ = size
        offset, half = jnp.asarray(model.geom_aabb).reshape(-1, 2, 3)[geom]
        of_kinds = {
            GeomType.SPHERE: [radius, radius, radius],
            GeomType.CAPSULE: [radius, radius, radius + length],
            GeomType.CYLINDER: [radius, radius, length],
            GeomType.MESH: half,
        }
        centres.append(pos + mat @ offset if kind == GeomType.MESH else pos)
        halves.append(jnp.array(of_kinds.get(kind, size)))
    overlap = abs(shapes.mat[0].T @ shapes.mat[1])
    reaches = jnp.stack([halves[0] + overlap @ halves[1], halves[1] + halves[0] @ overlap])
    return jnp.all(abs((centres[1] - centres[0]) @ shapes.mat) <= reaches + margin)


def _deepest(pairs: Any, points: Points, margins: jax.Array, limit: int) -> tuple[Any, Points]:
    """Up to `limit` of the points that touch, deepest first."""
    if not 0 <= limit < len(pairs):
        return pairs, points
    places = np.arange(len(pairs))
    # MJX ranks by distance, whatever the margin.
    reach = margins.max()

    def goes_on(carried: Any) -> jax.Array:
        count, left, _ = carried
        return jnp.logical_and(count < limit, jnp.any(left < reach))

    def take_next(carried: Any) -> Any:
        count, left, kept = carried
        index = _argmin(left)
        deepest = take((jnp.asarray(pairs), points), index[None])
        left = jnp.where(places == index, jnp.inf, left)
        return count + 1, left, select(np.arange(limit) == count, deepest, kept)

    empty = jnp.zeros(limit, int), _no_points(limit)
    kept: tuple[Any, Points] = jax.lax.while_loop(goes_on, take_next, (0, points.dist, empty))[2]
    return kept


def _smallest(values: jax.Array, count: int) -> jax.Array:
    """The indices of the smallest values. As a loop, its code does not grow with `count`."""

    def take_next(place: jax.Array, carried: Any) -> Any:
        left, indices = carried
        index = _argmin(left)
        return jnp.where(np.arange(len(left)) == index, jnp.inf, left), indices.at[place].set(index)

    indices: jax.Array = jax.lax.fori_loop(0, count, take_next, (values, jnp.zeros(count, int)))[1]
    return indices


def _argmin(values: jax.Array) -> jax.Array:
    """By a tournament, whose comparisons overlap in time, and without a test for NaN."""
    indices = jnp.arange(len(values))
    while len(values) > 1:
        left = np.arange(0, len(values), 2)
        right = np.minimum(left + 1, len(values) - 1)
        wins = values[right] < values[left]
        values, indices = (jnp.where(wins, x[right], x[left]) for x in (values, indices))
    return indices[0]


def _loop(count: int, function: Any) -> Any:
    """`function` of each index, stacked, with its code once."""
    like = jax.eval_shape(function, jnp.zeros((), int))
    zeros = jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), like)
    return map_where(jnp.ones(count, bool), function, zeros)


def _no_points(*shape: int) -> Points:
    frame = jnp.broadcast_to(jnp.eye(3), (*shape, 3, 3))
    return Points(jnp.full(shape, _APART), jnp.zeros((*shape, 3)), frame)


def _joined(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *trees)
