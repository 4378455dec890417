"""MJX's constraints, in blocks of rows that a kernel can skip."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx
from mujoco.mjx._src import constraint

from jaxrl.envs.physics.joint_space import moves
from jaxrl.envs.physics.sparse.collisions import Contacts
from jaxrl.ops.branching import call_if
from jaxrl.ops.trees import take

# For a model that limits its contacts. They come deepest first, so the last blocks are empty.
_CONTACTS_PER_BLOCK = 4


class Block(NamedTuple):
    """Constraints whose force is D (reference - Ja), within bounds. Arrays are `[row, ...]`.

    Attributes:
        places: The rows' indices among MJX's.
        is_used: False if all of the block is zeros.
        most: The bound on the size of the forces. `None` for forces that only push.
    """

    places: Any
    is_used: Any
    jacobian: jax.Array
    stiffness: jax.Array
    reference: jax.Array
    most: Any = None


def joint_blocks(model: Any, data: Any) -> list[Block]:
    """The equalities, the friction and the limits, as MJX makes them."""
    counts = data._impl.ne, data._impl.nf, data._impl.nl
    if not any(counts):
        return []
    contact = data._impl.contact
    none = take(contact, slice(0)).replace(dim=contact.dim[:0])
    made = mjx.make_constraint(model, data.tree_replace({"_impl.contact": none}))._impl
    equalities, frictions, limits = np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])
    bounds = np.inf, made.efc_frictionloss[frictions], None
    return [
        Block(rows, True, made.efc_J[rows], made.efc_D[rows], made.efc_aref[rows], most)
        for rows, most in zip([equalities, frictions, limits], bounds, strict=True)
        if rows.size
    ]


def contact_blocks(model: Any, data: Any, contacts: Contacts, first: int) -> list[Block]:
    """A block for each pair of bodies, or for a few contacts whose bodies vary."""
    bodies = model.geom_bodyid[contacts.geoms]
    # Welded bodies move as one.
    _, groups = np.unique(model.body_weldid[bodies], axis=0, return_inverse=True)
    count = len(contacts.pairs)
    is_fixed = isinstance(contacts.pairs, np.ndarray)
    labels = groups.ravel()[contacts.pairs] if is_fixed else np.arange(count) // _CONTACTS_PER_BLOCK
    edges = max(1, 2 * contacts.condim - 2)
    rows_of = jax.jit(functools.partial(_rows, model, data, contacts.condim, bodies))
    blocks = []
    for label in np.unique(labels):
        (members,) = np.nonzero(labels == label)
        contact = take(contacts.contact, members)
        touches = jnp.any(contact.dist < contact.includemargin)
        rows = call_if(touches, rows_of, contact, contacts.pairs[members])
        places = first + edges * members[:, None] + np.arange(edges)
        blocks.append(Block(places.ravel(), touches, *rows))
    return blocks


def _rows(
    model: Any, data: Any, condim: int, bodies: np.ndarray, contact: Any, pairs: jax.Array
) -> tuple[jax.Array, ...]:
    """The Jacobian, the stiffness and the reference for the edges of some friction pyramids."""
    moved = moves(model)[bodies]
    signs = jnp.asarray(moved[:, 1] - moved[:, 0])
    inverse_masses = model.body_invweight0[bodies, 0].sum(axis=1)
    roots = model.body_rootid[model.dof_bodyid]

    def of_one(contact: Any, pair: jax.Array) -> tuple[jax.Array, ...]:
        gap = contact.dist - contact.includemargin
        turning, sliding = jnp.split(data.cdof, 2, axis=1)
        arms = contact.pos[None] - data.subtree_com[roots]
        motion = jnp.stack([sliding + jnp.cross(turning, arms), turning])
        along = jnp.concatenate(contact.frame[None] @ motion.mT)[:condim]
        along *= jnp.where(gap < 0, signs[pair], 0)[None]
        inverse_mass = inverse_masses[pair]
        if condim > 1:
            sideways = contact.friction[: condim - 1, None] * along[1:]
            along = along[:1] + jnp.stack([sideways, -sideways], axis=1).reshape(-1, model.nv)
            squared = contact.friction[0] ** 2
            inverse_mass *= (1 + squared) * 2 * squared / model.opt.impratio
        spring, damping, impedance = constraint._kbi(model, contact.solref, contact.solimp, gap)
        softness = jnp.maximum(inverse_mass * (1 - impedance) / impedance, mujoco.mjMINVAL)
        reference = -damping * (along @ data.qvel) - spring * impedance * jnp.minimum(gap, 0)
        return along, jnp.full(len(along), 1 / softness), reference

    return tuple(map(jnp.concatenate, jax.vmap(of_one)(contact, pairs)))
