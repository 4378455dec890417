"""The contacts of spheres and capsules with the floor and with each other, as MuJoCo finds them.

A sphere is a capsule of length 0. A wrench is `[torque, force]`, about the robot's centre of mass.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from jaxrl.envs.physics.unused_rows import may_touch
from jaxrl.ops.branching import call_if

# Where many pairs of the robot's own geoms may touch, those that do fill a few groups of slots.
_GROUPS, _SLOTS = 3, 4
_TINY = 1e-12


class Pairs(NamedTuple):
    """The geoms that may touch.

    Attributes:
        floor: `[pair, 2]`, of a plane and a geom.
        own: `[pair, 2]`, of any two others.
        slots: How many of those can touch at once.
    """

    floor: np.ndarray
    own: np.ndarray
    slots: int


class Contacts(NamedTuple):
    """`[contact, ...]` arrays. A contact acts while its gap is negative.

    Attributes:
        bodies: `[contact, 2]`. The wrenches act on the second, and their opposites on the first.
        gap: The distance between the two geoms, less their margins.
        wrenches: `[contact, edge, 6]`, of unit forces along the edges of the friction pyramid.
        inverse_mass: MuJoCo's estimate of the acceleration that a unit force causes.
        solref: MuJoCo's time constant and damping ratio.
        solimp: MuJoCo's parameters of the impedance.
    """

    bodies: Any
    gap: jax.Array
    wrenches: jax.Array
    inverse_mass: jax.Array
    solref: jax.Array
    solimp: jax.Array


class _Capsules(NamedTuple):
    centre: jax.Array
    axis: jax.Array
    radius: jax.Array
    half_length: jax.Array


def colliding_pairs(mj_model: Any) -> Pairs:
    """All geoms that may touch."""
    is_plane = mj_model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE
    flags = may_touch(mj_model) & ~is_plane
    if mj_model.opt.disableflags & int(mujoco.mjtDisableBit.mjDSBL_CONTACT):
        flags[:] = False
    own = np.argwhere(np.triu(flags & ~is_plane[:, None]))
    return Pairs(np.argwhere(flags & is_plane[:, None]), own, min(len(own), _GROUPS * _SLOTS))


def usual_pairs(mj_model: Any, pairs: Pairs) -> Pairs:
    """What a robot needs until it falls: the ends of its limbs on the floor, and a few slots."""
    return Pairs(pairs.floor[_ends_a_limb(mj_model, pairs.floor[:, 1])], pairs.own, _SLOTS)


def are_usual(model: Any, data: Any, pairs: Pairs) -> jax.Array:
    """Whether `usual_pairs` has room for all contacts."""
    others = pairs.floor[~_ends_a_limb(model, pairs.floor[:, 1])]
    has_fallen = jnp.any(floor_contacts(model, data, others).gap < 0)
    return ~has_fallen & (_touching_so_far(model, data, pairs.own)[-1] <= _SLOTS)


def count_edges(mj_model: Any, pairs: Pairs) -> int:
    """How many edges `floor_contacts` and `self_contacts` give in all."""
    ends = 1 + (mj_model.geom_type[pairs.floor[:, 1]] == mujoco.mjtGeom.mjGEOM_CAPSULE)
    return 4 * int(ends.sum()) + pairs.slots


def floor_contacts(model: Any, data: Any, pairs: np.ndarray) -> Contacts:
    """The contacts with planes of spheres, and of both ends of capsules. They have friction."""
    is_capsule = model.geom_type[pairs[:, 1]] == mujoco.mjtGeom.mjGEOM_CAPSULE
    end = np.concatenate([is_capsule, -np.ones(is_capsule.sum())], dtype=np.float32)[:, None]
    pairs = np.concatenate([pairs, pairs[is_capsule]])
    planes, geoms = pairs.T
    capsules = _take(_capsules(model, data), geoms)
    normal = data.geom_xmat[planes, :, 2]
    tip = capsules.centre + end * capsules.half_length * capsules.axis
    distance = _dot(tip - data.geom_xpos[planes], normal) - capsules.radius
    point = tip - normal * (capsules.radius + distance / 2)

    # MuJoCo turns the pyramid to a capsule's axis. MJX does not for a steep one, like an ant's leg.
    default = jnp.where(abs(normal[:, 1:2]) < 0.5, np.eye(3)[1:2], np.eye(3)[2:])
    along = jnp.where(end != 0, capsules.axis, default)
    along, _ = _direction(along - normal * _dot(along, normal))
    across = jnp.cross(normal, along)
    friction = model.geom_friction[pairs, :1].max(axis=1)
    pressing, *sliding = (_wrench(data, point, x) for x in (normal, along, across))
    edges = [pressing + sign * (friction * wrench) for wrench in sliding for sign in (1, -1)]
    contacts = _contacts(model, pairs, distance, jnp.stack(edges, axis=1))
    squared = friction[:, 0] ** 2
    softness = 2 * squared * (1 + squared) / model.opt.impratio
    return contacts._replace(inverse_mass=contacts.inverse_mass * softness)


def self_contacts(model: Any, data: Any, pairs: Pairs) -> list[Contacts]:
    """Up to `pairs.slots` frictionless contacts between the robot's own geoms, in groups."""
    own = pairs.own
    if len(own) == pairs.slots:
        return [_between(model, data, own)]
    touching_so_far = _touching_so_far(model, data, own)

    @jax.jit
    def group(places: jax.Array) -> Contacts:
        indices = (touching_so_far[None] <= places[:, None]).sum(axis=1)
        contacts = _between(model, data, jnp.asarray(own)[jnp.minimum(indices, len(own) - 1)])
        return contacts._replace(gap=jnp.where(indices < len(own), contacts.gap, 0))

    return [
        call_if(touching_so_far[-1] > places[0], group, places)
        for places in np.arange(pairs.slots, dtype=np.int32).reshape(-1, _SLOTS)
    ]


def _touching_so_far(model: Any, data: Any, pairs: np.ndarray) -> jax.Array:
    return jnp.cumsum(_between(model, data, pairs).gap < 0)


def _between(model: Any, data: Any, pairs: Any) -> Contacts:
    capsules = _capsules(model, data)
    first, second = (_take(capsules, geoms) for geoms in pairs.T)
    distance, point, normal = _collide(first, second)
    return _contacts(model, pairs, distance, _wrench(data, point, normal)[:, None])


def _ends_a_limb(model: Any, geoms: np.ndarray) -> np.ndarray:
    return ~np.isin(model.geom_bodyid[geoms], model.body_parentid)


def _capsules(model: Any, data: Any) -> _Capsules:
    is_capsule = (model.geom_type == mujoco.mjtGeom.mjGEOM_CAPSULE)[:, None]
    half_length = jnp.where(is_capsule, model.geom_size[:, 1:2], 0)
    return _Capsules(data.geom_xpos, data.geom_xmat[:, :, 2], model.geom_size[:, :1], half_length)


def _collide(first: _Capsules, second: _Capsules) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The distance, the point of contact, and the normal from the first capsule to the second."""
    offset = second.centre - first.centre
    cosine = _dot(first.axis, second.axis)
    on_first = _dot(offset, first.axis)
    on_second = _dot(offset, second.axis)
    # The nearest point of the two lines, and then of each segment to the other's point.
    s = (on_first - cosine * on_second) / jnp.maximum(1 - cosine**2, _TINY)
    s = jnp.clip(s, -first.half_length, first.half_length)
    t = jnp.clip(s * cosine - on_second, -second.half_length, second.half_length)
    s = jnp.clip(t * cosine + on_first, -first.half_length, first.half_length)
    normal, length = _direction(offset + t * second.axis - s * first.axis)
    distance = length - (first.radius + second.radius)
    return distance, first.centre + s * first.axis + normal * (first.radius + distance / 2), normal


def _contacts(model: Any, pairs: Any, distance: jax.Array, wrenches: jax.Array) -> Contacts:
    """Combines the parameters of each pair's geoms."""
    is_fixed = isinstance(pairs, np.ndarray)
    bodies = (model.geom_bodyid if is_fixed else jnp.asarray(model.geom_bodyid))[pairs]
    mix = model.geom_solmix[pairs][..., None]
    mix /= mix.sum(axis=1, keepdims=True)
    return Contacts(
        bodies=bodies,
        gap=distance[:, 0] - model.geom_margin[pairs].sum(axis=1),
        wrenches=wrenches,
        inverse_mass=model.body_invweight0[bodies, 0].sum(axis=1),
        solref=(mix * model.geom_solref[pairs]).sum(axis=1),
        solimp=(mix * model.geom_solimp[pairs]).sum(axis=1),
    )


def _wrench(data: Any, point: jax.Array, force: jax.Array) -> jax.Array:
    return jnp.concatenate([jnp.cross(point - data.subtree_com[1:2], force), force], axis=1)


def _direction(vectors: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Unit vectors, and the lengths. As in MuJoCo, a zero vector points along x."""
    length = jnp.sqrt(_dot(vectors, vectors))
    return jnp.where(length < _TINY, np.eye(3)[:1], vectors * (1 / length)), length


def _take(capsules: _Capsules, geoms: Any) -> _Capsules:
    return _Capsules(*(field[geoms] for field in capsules))


def _dot(left: jax.Array, right: jax.Array) -> jax.Array:
    return (left * right).sum(axis=-1, keepdims=True)
