"""MuJoCo's soft constraints (Todorov 2014), and Newton's method on them.

The acceleration a minimises ½ aᵀMa - aᵀf + ½ Σ D min(Ja - reference, 0)². Each kind of constraint
applies its rows of the Jacobian J in the way that costs it least.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from jaxrl.envs.physics import joint_space
from jaxrl.envs.tasks.mujoco.contacts import Contacts
from jaxrl.ops.branching import call_if

_MOST_ITERATIONS = 30
# Full steps nearly always converge, but they can cycle. A line search follows so many of them.
_FULL_STEPS = 3
_BISECTIONS = 10
# A row's residual is lost in rounding below this share of its reference.
_TOLERANCE = 1e-5


class Rows(NamedTuple):
    """The constraints of one kind. Arrays are `[constraint, edge]`.

    Attributes:
        jacobian: Maps `[dof]` to J times that.
        hessian: Maps the rows' weights w to `[dof, dof]` Jᵀ diag(w) J.
        stiffness: D, which is 0 where the constraint does not act.
        reference: The acceleration of a spring and a damper that close the gap.
    """

    jacobian: Callable[[jax.Array], jax.Array]
    hessian: Callable[[jax.Array], jax.Array]
    stiffness: jax.Array
    reference: jax.Array


def limit_rows(model: Any, data: Any) -> Rows:
    """The limits of hinges and sliders."""
    (joints,) = np.nonzero(model.jnt_limited)
    dofs = model.jnt_dofadr[joints]
    angle = data.qpos[model.jnt_qposadr[joints]]
    low, high = model.jnt_range[joints].T
    gap = jnp.minimum(angle - low, high - angle) - model.jnt_margin[joints]
    sign = jnp.where(angle - low < high - angle, 1.0, -1.0)

    def jacobian(qacc: jax.Array) -> jax.Array:
        return (sign * qacc[dofs])[:, None]

    def hessian(weights: jax.Array) -> jax.Array:
        return jnp.zeros((model.nv, model.nv)).at[dofs, dofs].set(weights[:, 0])

    softness = model.dof_invweight0[dofs], model.jnt_solref[joints], model.jnt_solimp[joints]
    return Rows(jacobian, hessian, *_spring(model, jacobian(data.qvel), gap, *softness))


def floor_rows(model: Any, data: Any, contacts: Contacts) -> Rows:
    """Contacts with the world. Each adds an inertia to its body, so the Hessian stays sparse."""
    bodies = contacts.bodies[:, 1]
    wrenches = contacts.wrenches
    moves = joint_space.moves(model)
    on_body = {body: np.flatnonzero(bodies == body) for body in np.unique(bodies)}
    touches = {body: jnp.any(contacts.gap[rows] < 0) for body, rows in on_body.items()}
    order = np.argsort(np.concatenate(list(on_body.values())))

    def jacobian(qacc: jax.Array) -> jax.Array:
        of_bodies = (moves[:, :, None] * (data.cdof * qacc[:, None])[None]).sum(axis=1)
        parts = [
            call_if(touches[body], _along_edges, wrenches[rows], of_bodies[body])
            for body, rows in on_body.items()
        ]
        return jnp.concatenate(parts)[order]

    def hessian(weights: jax.Array) -> jax.Array:
        composite = [jnp.zeros((6, 6))] * model.nbody
        for body, rows in on_body.items():
            inertia = call_if(touches[body], _inertia, wrenches[rows], weights[rows])
            composite[body] = _mirrored(inertia)
        for body in range(model.nbody - 1, 1, -1):
            composite[model.body_parentid[body]] += composite[body]
        momenta = (jnp.stack(composite)[model.dof_bodyid] * data.cdof[:, None]).sum(axis=2)
        dofs, ancestors = np.nonzero(np.tril(moves[model.dof_bodyid]))
        entries = (momenta[dofs] * data.cdof[ancestors]).sum(axis=1)
        return _mirrored(jnp.zeros((model.nv, model.nv)).at[dofs, ancestors].set(entries))

    return _contact_rows(model, data, contacts, jacobian, hessian)


def self_rows(model: Any, data: Any, contacts: Contacts) -> Rows:
    """Contacts between two of the robot's bodies, with one edge each."""
    # A degree of freedom moves a range of bodies, and testing that is quicker than a table.
    last_moved = (joint_space.moves(model) * np.arange(model.nbody)[:, None]).argmax(axis=0)
    bodies = jnp.asarray(contacts.bodies)[:, :, None]
    moves = 1.0 * ((model.dof_bodyid[None, None] <= bodies) & (bodies <= last_moved[None, None]))
    touches = jnp.any(contacts.gap < 0)

    def rows_of(moves: jax.Array, wrenches: jax.Array) -> jax.Array:
        of_dofs: jax.Array = (wrenches * data.cdof[None]).sum(axis=2)
        return (moves[:, 1] - moves[:, 0]) * of_dofs

    matrix = call_if(touches, rows_of, moves, contacts.wrenches)

    def jacobian(qacc: jax.Array) -> jax.Array:
        return jnp.dot(matrix, qacc)[:, None]

    def hessian(weights: jax.Array) -> jax.Array:
        return _mirrored(call_if(touches, lambda: (weights * matrix).T @ matrix))

    return _contact_rows(model, data, contacts, jacobian, hessian)


def solve(
    mass: jax.Array, force: jax.Array, kinds: Sequence[Rows], was_slack: jax.Array
) -> tuple[jax.Array, list[jax.Array], jax.Array]:
    """The `[dof]` acceleration, the forces of each kind's rows, and flags of the slack rows.

    The cost is quadratic while the same rows are active, so a step that leaves them so is exact.
    A slack row touches, but has no force. The last call's flags, `was_slack`, only save iterations.
    """
    stiffness = _joined([rows.stiffness for rows in kinds])
    reference = _joined([rows.reference for rows in kinds])

    def by_kind(values: jax.Array) -> list[jax.Array]:
        parts = jnp.split(values, np.cumsum([rows.stiffness.size for rows in kinds])[:-1])
        return [x.reshape(rows.stiffness.shape) for x, rows in zip(parts, kinds, strict=True)]

    def residual_of(qacc: jax.Array) -> jax.Array:
        return _joined([rows.jacobian(qacc) for rows in kinds]) - reference

    def line_search(qacc: jax.Array, residual: jax.Array, target: jax.Array) -> jax.Array:
        change = residual_of(target) - residual
        pushed = mass @ (target - qacc)
        slope = pushed @ qacc - force @ (target - qacc)
        curvature = pushed @ (target - qacc)

        def bisect(_: int, bracket: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            low, high = bracket
            middle = (low + high) / 2
            forces = stiffness * jnp.minimum(residual + middle * change, 0)
            falls = slope + middle * curvature + forces @ change < 0
            return jnp.where(falls, middle, low), jnp.where(falls, high, middle)

        _, length = jax.lax.fori_loop(0, _BISECTIONS, bisect, (jnp.zeros(()), jnp.ones(())))
        return qacc + length * (target - qacc)  # type: ignore[no-any-return]

    def iterate(carried: Any) -> Any:
        qacc, residual, count, _ = carried
        weights = jnp.where(residual < 0, stiffness, 0)
        hessian = mass + sum(x.hessian(w) for x, w in zip(kinds, by_kind(weights), strict=True))
        pull = generalized_force(kinds, by_kind(weights * reference), qacc)
        target = joint_space.solve_symmetric(hessian, force + pull)
        following = residual_of(target)
        excess = jnp.where(residual < 0, following, -following)
        has_switched = jnp.any((stiffness > 0) & (excess > _TOLERANCE * abs(reference)))

        def shortened() -> tuple[jax.Array, jax.Array]:
            nearer = line_search(qacc, residual, target)
            return nearer, residual_of(nearer)

        needs_search = has_switched & (count >= _FULL_STEPS)
        stepped = jax.lax.cond(needs_search, shortened, lambda: (target, following))
        return *stepped, count + 1, has_switched & (count + 1 < _MOST_ITERATIONS)

    start = jnp.zeros_like(force), jnp.where(was_slack, 1.0, -1.0), jnp.int32(0), jnp.array(True)
    qacc, residual, *_ = jax.lax.while_loop(lambda carried: carried[-1], iterate, start)
    return qacc, by_kind(stiffness * jnp.maximum(-residual, 0)), (stiffness > 0) & (residual > 0)


def generalized_force(kinds: Sequence[Rows], forces: list[jax.Array], like: jax.Array) -> jax.Array:
    """Jᵀ times the forces of each kind's rows, as a `[dof]` array `like` another."""
    transposed = jax.linear_transpose(lambda qacc: [rows.jacobian(qacc) for rows in kinds], like)
    total: jax.Array = transposed(forces)[0]
    return total


@jax.jit
def _along_edges(wrenches: jax.Array, motion: jax.Array) -> jax.Array:
    return (wrenches * motion[None, None]).sum(axis=2)


@jax.jit
def _inertia(wrenches: jax.Array, weights: jax.Array) -> jax.Array:
    return ((weights[..., None] * wrenches)[..., None] * wrenches[:, :, None]).sum(axis=(0, 1))


def _contact_rows(
    model: Any,
    data: Any,
    contacts: Contacts,
    jacobian: Callable[[jax.Array], jax.Array],
    hessian: Callable[[jax.Array], jax.Array],
) -> Rows:
    softness = contacts.inverse_mass, contacts.solref, contacts.solimp
    return Rows(jacobian, hessian, *_spring(model, jacobian(data.qvel), contacts.gap, *softness))


def _spring(
    model: Any,
    velocity: jax.Array,
    gap: jax.Array,
    inverse_mass: jax.Array,
    solref: jax.Array,
    solimp: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The stiffness and the reference of rows with a `[constraint, edge]` velocity."""
    least, most = jnp.clip(solimp[:, :2], mujoco.mjMINIMP, mujoco.mjMAXIMP).T
    width, middle, power = solimp[:, 2:].T
    middle = jnp.clip(middle, mujoco.mjMINIMP, mujoco.mjMAXIMP)
    power = jnp.maximum(power, 1)
    depth = jnp.minimum(abs(gap) / width, 1)
    before = depth**power / middle ** (power - 1)
    after = 1 - (1 - depth) ** power / (1 - middle) ** (power - 1)
    rise = jnp.where(depth < middle, before, after)
    impedance = least + rise * (most - least)
    stiffness = jnp.where(gap < 0, impedance / ((1 - impedance) * inverse_mass), 0)

    time_constant = jnp.maximum(solref[:, 0], 2 * model.opt.timestep)
    damping = 2 / (most * time_constant)
    spring = impedance * gap / (most * time_constant * solref[:, 1]) ** 2
    reference = -damping[:, None] * velocity - spring[:, None]
    # An empty slot has no parameters.
    reference = jnp.where(gap[:, None] < 0, reference, 0)
    return jnp.broadcast_to(stiffness[:, None], velocity.shape), reference


def _mirrored(matrices: jax.Array) -> jax.Array:
    """Symmetric matrices from their lower triangles. A kernel then computes only those."""
    is_lower = np.broadcast_to(np.tri(matrices.shape[-1], dtype=bool), matrices.shape)
    return jnp.where(is_lower, matrices, matrices.mT)


def _joined(arrays: Sequence[jax.Array]) -> jax.Array:
    return jnp.concatenate([array.ravel() for array in arrays])
