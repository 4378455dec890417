"""MJX's Newton solver and line search, block by block (Todorov 2014).

Playground's models stop it after a few iterations, so its result depends on its path. This one
takes the same path, and leaves out the steps that would change nothing but rounding. Where MJX hits
a line's minimum exactly, rounding decides whether it keeps that point; here it is always kept.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from mujoco import mjx

from jaxrl.envs.physics.joint_space import solve_symmetric
from jaxrl.envs.physics.sparse.rows import Block
from jaxrl.ops.branching import call_if
from jaxrl.ops.trees import select

# A point is the line's minimum if that lies within this share of the Newton step.
_ROUNDING = 1e-5


class _Iterate(NamedTuple):
    """An acceleration a, the force Ma - f that it needs, and each block's D (reference - Ja)."""

    qacc: jax.Array
    needed: jax.Array
    pulls: list[jax.Array]


class _Point(NamedTuple):
    """A length along the search direction, with the cost's first two derivatives there."""

    length: jax.Array
    slope: jax.Array
    curvature: jax.Array

    def newton(self) -> jax.Array:
        return self.length - self.slope / self.curvature

    def is_minimum(self) -> jax.Array:
        return abs(self.slope) <= _ROUNDING * self.curvature


def solve(
    model: Any, mass: jax.Array, data: Any, blocks: Sequence[Block]
) -> tuple[jax.Array, jax.Array, list[jax.Array]]:
    """The `[dof]` acceleration and constraint force, and the forces of each block's rows."""
    tolerance = model.opt.tolerance * model.stat.meaninertia * model.nv

    def at(qacc: jax.Array, needed: jax.Array) -> tuple[_Iterate, jax.Array]:
        pulls, costs = zip(*(_on(block, _pull_and_cost, qacc) for block in blocks), strict=True)
        cost = needed @ (qacc - data.qacc_smooth) / 2 + sum(costs)
        return _Iterate(qacc, needed, list(pulls)), cost

    def constraint_force(pulls: list[jax.Array]) -> Any:
        return sum(_on(block, _on_dofs, pull) for block, pull in zip(blocks, pulls, strict=True))

    def improved(now: _Iterate) -> tuple[_Iterate, jax.Array]:
        gradient = now.needed - constraint_force(now.pulls)
        parts = (_on(block, _hessian, pull) for block, pull in zip(blocks, now.pulls, strict=True))
        search = -solve_symmetric(mass + sum(parts), gradient)
        following, gain = _line_search(model, mass, blocks, now, search, gradient @ search)
        # While the same rows are within their bounds, the cost is quadratic, and a step is exact.
        changes = map(_on, blocks, [_has_switched] * len(blocks), now.pulls, following.pulls)
        return following, functools.reduce(jnp.logical_or, changes) & (gain >= tolerance)

    def iterate(carried: Any) -> Any:
        now, count, _ = carried
        now, goes_on = improved(now)
        return now, count + 1, goes_on & (count + 1 < model.opt.iterations)

    now, cost = at(data.qacc_smooth, jnp.zeros(model.nv))
    if not model.opt.disableflags & mjx.DisableBit.WARMSTART:
        warm, warm_cost = at(data.qacc_warmstart, mass @ data.qacc_warmstart - data.qfrc_smooth)
        now = select(warm_cost < cost, warm, now)
    if model.opt.iterations == 1:
        now, _ = improved(now)
    else:
        now, *_ = jax.lax.while_loop(lambda carried: carried[-1], iterate, (now, 0, True))
    forces = [_bounded(block.most, pull)[0] for block, pull in zip(blocks, now.pulls, strict=True)]
    return now.qacc, constraint_force(now.pulls), forces


def _line_search(
    model: Any,
    mass: jax.Array,
    blocks: Sequence[Block],
    now: _Iterate,
    search: jax.Array,
    first_slope: jax.Array,
) -> tuple[_Iterate, jax.Array]:
    """The best iterate that MJX finds along a Newton step, and how much the cost falls."""
    pushed = mass @ search
    slope, curvature = search @ now.needed, search @ pushed
    rates = [_on(block, _rates, search) for block in blocks]

    def total(function: Callable[..., jax.Array], lengths: jax.Array) -> Any:
        parts = zip(blocks, now.pulls, rates, strict=True)
        return sum(_on(block, function, pull, rate, lengths) for block, pull, rate in parts)

    def points_at(*lengths: jax.Array) -> list[_Point]:
        stacked = jnp.stack(lengths)
        slopes, curvatures = total(_derivatives, stacked)
        columns = stacked, slope + stacked * curvature + slopes, curvature + curvatures
        return [_Point(*row) for row in zip(*columns, strict=True)]

    def narrowed(carried: Any) -> Any:
        low, high, count, _ = carried
        middle = (low.length + high.length) / 2
        from_low, from_high, between = points_at(low.newton(), high.newton(), middle)
        low, has_low_moved = _nearest(low, from_low, between, from_high)
        high, has_high_moved = _nearest(high, from_high, between, from_low)
        return low, high, count + 1, has_low_moved | has_high_moved

    def goes_on(carried: Any) -> jax.Array:
        low, high, count, has_moved = carried
        for end in low, high:
            has_moved &= (abs(end.slope) > flat) & ~end.is_minimum()
        return jnp.asarray(has_moved & (count < model.opt.ls_iterations))

    scale = model.opt.tolerance * model.opt.ls_tolerance * model.stat.meaninertia * model.nv
    flat = scale * jnp.linalg.norm(search)
    start = _Point(jnp.zeros(()), first_slope, -first_slope)
    (full,) = points_at(jnp.ones(()))
    bracket = select(full.slope < start.slope, (full, start), (start, full))
    low, high, _, _ = jax.lax.while_loop(goes_on, narrowed, (bracket[0], bracket[1], 0, True))

    ends = jnp.stack([low.length, high.length])
    rises = ends * (slope + ends * curvature / 2) + total(_rise, ends)
    length, rise = select(rises[0] < rises[1], (ends[0], rises[0]), (ends[1], rises[1]))
    length = jnp.where(rise < 0, length, 0)
    pulls = [pull - length * rate[1] for pull, rate in zip(now.pulls, rates, strict=True)]
    return _Iterate(now.qacc + length * search, now.needed + length * pushed, pulls), -rise


def _nearest(end: _Point, *others: _Point) -> tuple[_Point, Any]:
    """The point whose slope is nearest to 0 on the side of `end`'s, and whether it is another."""
    has_moved: Any = False
    for other in others:
        is_nearer = (end.slope < other.slope) & (other.slope < 0)
        is_nearer |= (end.slope > other.slope) & (other.slope > 0)
        is_nearer |= other.is_minimum()
        end = select(is_nearer, other, end)
        has_moved |= is_nearer
    return end, has_moved


def _on(block: Block, function: Callable[..., Any], *arguments: Any) -> Any:
    """A function of a block, which is zeros for one that is unused."""
    arrays = block._replace(places=None, is_used=None)
    if block.is_used is True:
        return function(arrays, *arguments)
    return call_if(block.is_used, function, arrays, *arguments)


def _bounded(most: Any, pull: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The forces, and flags of those within their bounds."""
    if most is None:
        return jnp.where(pull > 0, pull, 0), pull > 0
    is_within = abs(pull) < most
    return jnp.where(is_within, pull, jnp.where(pull > 0, most, -most)), is_within


def _cost(block: Block, pull: jax.Array) -> jax.Array:
    force, _ = _bounded(block.most, pull)
    return force * (pull - force / 2) * (1 / block.stiffness)


@jax.jit
def _pull_and_cost(block: Block, qacc: jax.Array) -> tuple[jax.Array, jax.Array]:
    pull = block.stiffness * (block.reference - block.jacobian @ qacc)
    return pull, _cost(block, pull).sum()


@jax.jit
def _on_dofs(block: Block, pull: jax.Array) -> jax.Array:
    return _bounded(block.most, pull)[0] @ block.jacobian


@jax.jit
def _hessian(block: Block, pull: jax.Array) -> jax.Array:
    """The upper triangle of the block's part."""
    weights = jnp.where(_bounded(block.most, pull)[1], block.stiffness, 0)
    return jnp.triu((weights[:, None] * block.jacobian).T @ block.jacobian)


@jax.jit
def _has_switched(block: Block, before: jax.Array, after: jax.Array) -> jax.Array:
    (old, was_within), (new, is_within) = (_bounded(block.most, x) for x in (before, after))
    return jnp.any((was_within != is_within) | (~is_within & (old != new)))


@jax.jit
def _rates(block: Block, search: jax.Array) -> tuple[jax.Array, jax.Array]:
    """How fast each row's acceleration rises along `search`, and how fast its pull falls."""
    rate = block.jacobian @ search
    return rate, block.stiffness * rate


@jax.jit
def _derivatives(block: Block, pull: jax.Array, rates: Any, lengths: jax.Array) -> jax.Array:
    """`[2, length]`: the block's parts of the cost's slope and curvature."""
    rate, fall = rates

    def at(length: jax.Array) -> jax.Array:
        force, is_within = _bounded(block.most, pull - length * fall)
        return jnp.stack([-(force @ rate), jnp.where(is_within, rate * fall, 0).sum()])

    return jax.vmap(at, out_axes=1)(lengths)


@jax.jit
def _rise(block: Block, pull: jax.Array, rates: Any, lengths: jax.Array) -> jax.Array:
    def at(length: jax.Array) -> jax.Array:
        return (_cost(block, pull - length * rates[1]) - _cost(block, pull)).sum()

    return jax.vmap(at)(lengths)
