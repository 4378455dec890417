"""Discs in a plane that push themselves and each other."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._platform.keys import fused
from jaxrl.core.types import Key
from jaxrl.envs.tasks.canvas import Canvas

DT = 0.1
_DAMPING = 0.25
_CONTACT_FORCE, _CONTACT_MARGIN = 100.0, 1e-3
_RIM = 0.2


@dataclasses.dataclass(frozen=True)
class Body:
    """A kind of disc.

    Attributes:
        radius: The disc's radius.
        colour: The disc's colour when rendered.
        is_solid: Whether the body repels other solid bodies.
        reach: Initial positions are uniform in [-reach, reach] on each axis.
        gain: The force of a full push.
        top_speed: The maximum speed.
    """

    radius: float
    colour: str
    is_solid: bool = True
    reach: float = 1.0
    gain: float = 5.0
    top_speed: float = math.inf


class World(NamedTuple):
    """`[mover, 2]` positions and velocities, and `[landmark, 2]` positions."""

    positions: jax.Array
    velocities: jax.Array
    landmarks: jax.Array


def distances(first: jax.Array, second: jax.Array) -> jax.Array:
    """The `[m, n]` distances between `[m, 2]` and `[n, 2]` points."""
    return jnp.sqrt(((first[:, None] - second[None]) ** 2).sum(axis=2))


def to_others(rows: jax.Array) -> jax.Array:
    """For each of `[n, ...]` rows, all the other rows in order, as `[n, n - 1, ...]`."""
    count = len(rows)
    return rows[np.arange(count - 1) + (np.arange(count - 1) >= np.arange(count)[:, None])]


class Physics:
    """The dynamics of moving bodies among fixed landmarks."""

    def __init__(self, movers: Sequence[Body], landmarks: Sequence[Body]) -> None:
        self._bodies, self._movers = (*movers, *landmarks), len(movers)
        radii, is_solid = self._column("radius"), self._column("is_solid") > 0
        self._touching = radii[: len(movers)] + radii.T
        is_other = ~np.eye(len(movers), len(self._bodies), dtype=bool)
        self._repels = is_solid[: len(movers)] & is_solid.T & is_other

    def scatter(self, key: Key) -> World:
        """An initial state, with all bodies at rest."""
        unit = jax.random.uniform(fused(key), (len(self._bodies), 2), jnp.float32, -1, 1)
        positions, landmarks = jnp.split(unit * self._column("reach"), [self._movers])
        return World(positions, jnp.zeros_like(positions), landmarks)

    def advance(self, world: World, pushes: jax.Array) -> World:
        """One step under `[mover, 2]` pushes in [-1, 1]. Positions follow the old velocities."""
        gain, top_speed = (self._column(x)[: self._movers] for x in ("gain", "top_speed"))
        force = gain * pushes + (self._repulsion(world) if self._repels.any() else 0.0)
        velocities = (1 - _DAMPING) * world.velocities + DT * force
        if np.isfinite(top_speed).any():
            speed = jnp.linalg.norm(velocities, axis=1, keepdims=True)
            velocities *= jnp.minimum(top_speed / speed, 1.0)
        return World(world.positions + DT * world.velocities, velocities, world.landmarks)

    def contacts(self, world: World) -> jax.Array:
        """`[mover, mover]` flags of the pairs that overlap."""
        movers = np.s_[:, : self._movers]
        apart = distances(world.positions, world.positions)
        return jnp.logical_and(self._repels[movers], apart < self._touching[movers])

    def draw(self, world: World) -> Canvas:
        """Draws a square around the origin that holds all bodies."""
        places = np.concatenate([world.positions, world.landmarks])
        edge = max(1.0, np.abs(places).max()) + _RIM
        canvas = Canvas(left=-edge, right=edge, bottom=-edge, top=edge, width=320)
        # Landmarks are drawn last, so that an agent does not hide them.
        for body, place in zip(self._bodies, places, strict=True):
            canvas.disc(tuple(place), body.radius, body.colour)
        return canvas

    def _repulsion(self, world: World) -> jax.Array:
        places = jnp.concatenate([world.positions, world.landmarks])
        apart = distances(world.positions, places)
        depth = _CONTACT_MARGIN * jax.nn.softplus((self._touching - apart) / _CONTACT_MARGIN)
        # Discs at the same position have no direction of repulsion.
        strength = jnp.where(self._repels & (apart > 0), _CONTACT_FORCE * depth / apart, 0.0)
        return (strength[..., None] * (world.positions[:, None] - places[None])).sum(axis=1)

    def _column(self, name: str) -> np.ndarray:
        return np.array([[getattr(body, name)] for body in self._bodies], np.float32)
