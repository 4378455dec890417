"""Collides a geom with only those prisms of a height field that it may touch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from mujoco.mjx._src.collision_types import ConvexInfo

from jaxrl.ops.branching import map_where
from jaxrl.ops.trees import take


def skipping_far_prisms(on_field: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps MJX's function that applies a collider to all prisms under a geom, by `vmap`."""

    def collide(collider: Callable[..., Any], field: Any, geom: Any, *more: Any) -> Any:
        # A sphere or a capsule costs less than the choice of its prisms would.
        if not isinstance(geom, ConvexInfo):
            return on_field(collider, field, geom, *more)
        looped = jax.custom_batching.custom_vmap(collider)

        @looped.def_vmap
        def _(count: int, is_batched: Any, geom: Any, prisms: Any) -> Any:
            # MJX gives a normal of zero the direction of its prism's top.
            apart = jnp.ones((count, 4)), jnp.zeros((count, 4, 3)), jnp.zeros((count, 4, 3))
            is_near = jax.vmap(_may_touch, (None, 0))(geom, prisms)
            points = map_where(is_near, lambda index: collider(geom, take(prisms, index)), apart)
            return points, (True, True, True)

        return on_field(looped, field, geom, *more)

    return collide


def _may_touch(geom: Any, prism: Any) -> jax.Array:
    """Whether the geom has a corner behind each face of the prism."""
    corners = (geom.pos - prism.pos)[None] + geom.vert @ geom.mat.T
    levels = (prism.face[:, 0] * prism.face_normal).sum(axis=1)
    return jnp.all(jnp.any(corners @ prism.face_normal.T <= levels[None], axis=0))
