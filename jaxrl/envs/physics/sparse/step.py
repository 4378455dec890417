"""`mjx.forward` and `mjx.step`, and how they take the place of MJX's while a kernel is traced."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from mujoco import mjx
from mujoco.mjx._src import collision_convex
from mujoco.mjx._src.forward import _advance

from jaxrl.envs.physics.joint_space import moves, solve_symmetric
from jaxrl.envs.physics.sparse import newton
from jaxrl.envs.physics.sparse.collisions import collide
from jaxrl.envs.physics.sparse.prisms import skipping_far_prisms
from jaxrl.envs.physics.sparse.rows import Block, contact_blocks, joint_blocks

# The constraints' dense rows and the tendons' drawing would cost more than the rest of a step.
UNKEPT = (
    *("efc_J", "efc_D", "efc_aref", "efc_pos", "efc_margin", "efc_frictionloss"),
    *("wrap_xpos", "wrap_obj"),
)
# JAX's caches of traces tell its values apart.
_IS_ON = jax.make_user_context(False)
_PATCHING = threading.RLock()
_BEFORE_CONTACTS = (
    *(mjx.kinematics, mjx.com_pos, mjx.camlight, mjx.tendon, mjx.crb, mjx.tendon_armature),
    *(mjx.factor_m, mjx.transmission),
)
_AFTER_CONTACTS = mjx.sensor_pos, mjx.fwd_velocity, mjx.sensor_vel, mjx.fwd_actuation


def with_sparse_physics(function: Callable[..., Any]) -> Callable[..., Any]:
    """A task's reset or step, whose calls of `mjx.forward` and `mjx.step` go to this module's.

    The state that it returns has zeros for `UNKEPT`.
    """

    @functools.wraps(function)
    def sparse(first: Any, *others: Any) -> Any:
        with _in_place_of_mjx():
            state = function(first, *others)
        if not isinstance(state.data, mjx.Data):
            return state
        # A kernel does not write an array that a step passes through.
        zeros = first.data if hasattr(first, "data") else jax.tree.map(jnp.zeros_like, state.data)
        unkept = {f"_impl.{name}": getattr(zeros._impl, name) for name in UNKEPT}
        return state.replace(data=state.data.tree_replace(unkept))

    return sparse


def is_covered(model: Any) -> bool:
    """Whether the model has dense matrices, Newton's solver, pyramids, and no RK4."""
    option = model.opt
    return bool(
        option.solver == mjx.SolverType.NEWTON
        and option.cone == mjx.ConeType.PYRAMIDAL
        and option.integrator != mjx.IntegratorType.RK4
        and option.iterations > 0
        and not option.disableflags & mjx.DisableBit.CONSTRAINT
        and not mjx.is_sparse(model)
    )


def forward(model: Any, data: Any) -> Any:
    """`mjx.forward`."""
    for stage in _BEFORE_CONTACTS:
        data = stage(model, data)
    blocks = joint_blocks(model, data)
    all_contacts = collide(model, data)
    for contacts in all_contacts:
        blocks += contact_blocks(model, data, contacts, sum(len(x.places) for x in blocks))
    if all_contacts:
        contact = jax.tree.map(lambda *x: jnp.concatenate(x), *(x.contact for x in all_contacts))
        data = data.tree_replace({"_impl.contact": contact})
    # These rows are for a task that reads them. Otherwise they are dead code.
    data = mjx.make_constraint(model, data)
    for stage in _AFTER_CONTACTS:
        data = stage(model, data)

    mass = mjx.full_m(model, data)
    force = data.qfrc_passive - data.qfrc_bias + data.qfrc_actuator + _applied(model, data)
    data = data.replace(qfrc_smooth=force, qacc_smooth=solve_symmetric(mass, force))
    if not blocks:
        return data.replace(qacc=data.qacc_smooth)
    qacc, qfrc_constraint, forces = newton.solve(model, mass, data, blocks)
    data = data.replace(qacc=qacc, qfrc_constraint=qfrc_constraint)
    return mjx.sensor_acc(model, data.tree_replace({"_impl.efc_force": _in_order(blocks, forces)}))


def step(model: Any, data: Any) -> Any:
    """`mjx.step`."""
    data = forward(model, data)
    derivative = None
    if model.opt.integrator == mjx.IntegratorType.IMPLICITFAST:
        derivative = mjx.deriv_smooth_vel(model, data)
    elif not model.opt.disableflags & mjx.DisableBit.EULERDAMP:
        derivative = -jnp.diag(model.dof_damping)
    qacc = data.qacc
    if derivative is not None:
        damped = mjx.full_m(model, data) - model.opt.timestep * derivative
        qacc = solve_symmetric(damped, data.qfrc_smooth + data.qfrc_constraint)
    return _advance(model, data, data.act_dot, qacc)


def _applied(model: Any, data: Any) -> Any:
    """The user's `[dof]` forces, with those on bodies summed from the leaves to the root."""
    force, torque = jnp.split(data.xfrc_applied, 2, axis=1)
    arms = data.xipos - data.subtree_com[model.body_rootid]
    wrenches = jnp.concatenate([torque + jnp.cross(arms, force), force], axis=1)
    return data.qfrc_applied + (data.cdof * (moves(model).T @ wrenches)).sum(axis=1)


def _in_order(blocks: list[Block], parts: list[jax.Array]) -> jax.Array:
    return jnp.concatenate(parts)[np.argsort(np.concatenate([block.places for block in blocks]))]


@contextlib.contextmanager
def _in_place_of_mjx() -> Iterator[None]:
    """Tasks call MJX through its module. Other threads' calls stay as they are."""

    def replace(module: Any, name: str, ours: Any, applies: Callable[..., bool]) -> None:
        theirs = getattr(module, name)

        def either(*arguments: Any, **named: Any) -> Any:
            is_ours = _IS_ON.value and not named and applies(arguments[0])
            return (ours if is_ours else theirs)(*arguments, **named)

        setattr(module, name, either)
        undo.callback(setattr, module, name, theirs)

    with _PATCHING, _IS_ON(True), contextlib.ExitStack() as undo:
        replace(mjx, "forward", forward, is_covered)
        replace(mjx, "step", step, is_covered)
        on_prisms = skipping_far_prisms(collision_convex._hfield_collision)
        replace(collision_convex, "_hfield_collision", on_prisms, lambda _: True)
        yield
