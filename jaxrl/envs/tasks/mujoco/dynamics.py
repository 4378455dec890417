"""Steps a MuJoCo model: MJX's smooth dynamics, jaxrl's constraints, and MuJoCo's integrators."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx

from jaxrl.envs.physics.joint_space import solve_symmetric
from jaxrl.envs.tasks.mujoco import constraints
from jaxrl.envs.tasks.mujoco.contacts import (
    Pairs,
    are_usual,
    colliding_pairs,
    count_edges,
    floor_contacts,
    self_contacts,
    usual_pairs,
)
from jaxrl.envs.tasks.mujoco.tasks import Readings
from jaxrl.ops.branching import call_if

_SMOOTH_STAGES = mjx.kinematics, mjx.com_pos, mjx.tendon, mjx.crb, mjx.transmission
# The share of a time step at which each stage of RK4 is evaluated, and the stage's weight.
_RK4_TIMES = 0, 1 / 2, 1 / 2, 1
_RK4_WEIGHTS = 1 / 6, 1 / 3, 1 / 3, 1 / 6


class _Solved(NamedTuple):
    """The readings of one evaluation of the dynamics, and the solver's start for the next."""

    readings: Readings
    is_slack: tuple[jax.Array, ...]

    def at(self, qpos: jax.Array, qvel: jax.Array) -> "_Solved":
        return self._replace(readings=self.readings._replace(qpos=qpos, qvel=qvel))


class Dynamics:
    """The physics of an `MjModel`. Methods take its `mjx.Model`, whose fields may be randomised.

    Attributes:
        is_plain: Whether `constraints.py` covers the model. Otherwise MJX takes the whole step.
    """

    def __init__(self, mj_model: Any) -> None:
        pairs = colliding_pairs(mj_model)
        # A humanoid would spend half of its time on the rows of contacts that it does not have.
        is_large = len(pairs.own) > pairs.slots
        self._solvers = [pairs, usual_pairs(mj_model, pairs)] if is_large else [pairs]
        self.is_plain = _is_plain(mj_model, pairs)
        self._mj_model = mj_model

    def rest(self, model: Any, qpos: jax.Array, qvel: jax.Array) -> Readings:
        """The readings at a reset, when no force has been computed yet."""
        data = self._data(qpos, qvel, jnp.zeros(model.nu))
        data = mjx.com_vel(model, mjx.com_pos(model, mjx.kinematics(model, data)))
        # MJX normalises the root's quaternion, and Gymnasium's first observation has it as drawn.
        return _readings(data.replace(qpos=qpos), jnp.zeros((model.nbody, 6)))

    def advance(
        self, model: Any, start: tuple[jax.Array, ...], ctrl: jax.Array, count: int
    ) -> Readings:
        """The readings after `count` time steps from `start`, which is `qpos, qvel, act`."""
        qpos, qvel, act = start
        data = self._data(qpos, qvel, ctrl).replace(act=act)
        if not self.is_plain:
            data = jax.lax.fori_loop(0, count, lambda _, data: mjx.step(model, data), data)
            return _readings(data, mjx.rne_postconstraint(model, data)._impl.cfrc_ext)  # noqa: SLF001
        is_euler = model.opt.integrator == mujoco.mjtIntegrator.mjINT_EULER
        step = self._euler if is_euler else self._rk4
        rows = [count_edges(model, pairs) + model.jnt_limited.sum() for pairs in self._solvers]
        none_slack = tuple(jnp.zeros(size, bool) for size in rows)
        first = _Solved(_readings(data, jnp.zeros((model.nbody, 6))), none_slack)
        last: _Solved = jax.lax.fori_loop(
            0, count, lambda index, solved: step(model, solved, ctrl, index == count - 1), first
        )
        return last.readings

    def _euler(self, model: Any, last: _Solved, ctrl: jax.Array, is_read: jax.Array) -> _Solved:
        """Semi-implicit, and implicit in the joints' damping."""
        solved, mass = self._forward(model, last, ctrl, is_read)
        now = solved.readings
        dt = model.opt.timestep
        damped = mass + jnp.diag(dt * model.dof_damping)
        qvel = now.qvel + dt * solve_symmetric(damped, mass @ now.qacc)
        return solved.at(_integrate(model, now.qpos, dt * qvel), qvel)

    def _rk4(self, model: Any, last: _Solved, ctrl: jax.Array, is_read: jax.Array) -> _Solved:
        """The stages are a loop, so that the dynamics are compiled once."""

        def moved(solved: _Solved, qvel: jax.Array, qacc: jax.Array, share: Any) -> _Solved:
            dt = share * model.opt.timestep
            qpos = _integrate(model, last.readings.qpos, dt * qvel)
            return solved.at(qpos, last.readings.qvel + dt * qacc)

        def stage(index: jax.Array, carried: tuple[Any, ...]) -> tuple[Any, ...]:
            solved, mean_qvel, mean_qacc = carried
            before = solved.readings
            solved = moved(solved, before.qvel, before.qacc, jnp.array(_RK4_TIMES)[index])
            solved, _ = self._forward(model, solved, ctrl, is_read & (index == len(_RK4_TIMES) - 1))
            now = solved.readings
            weight = jnp.array(_RK4_WEIGHTS)[index]
            return solved, mean_qvel + weight * now.qvel, mean_qacc + weight * now.qacc

        zeros = jnp.zeros(model.nv)
        solved, qvel, qacc = jax.lax.fori_loop(0, len(_RK4_TIMES), stage, (last, zeros, zeros))
        return moved(solved, qvel, qacc, 1)

    def _forward(
        self, model: Any, last: _Solved, ctrl: jax.Array, reads_forces: jax.Array
    ) -> tuple[_Solved, jax.Array]:
        """The solution at the position and velocity of `last`, and the mass matrix."""
        data = self._data(last.readings.qpos, last.readings.qvel, ctrl)
        for stage in *_SMOOTH_STAGES, mjx.fwd_velocity, mjx.fwd_actuation:
            data = stage(model, data)
        mass = mjx.full_m(model, data)

        def solve(index: int) -> tuple[Any, ...]:
            is_slack = list(last.is_slack)
            *solution, is_slack[index] = _constrained(
                model, data, mass, self._solvers[index], is_slack[index], reads_forces
            )
            return *solution, tuple(is_slack)

        choice = are_usual(model, data, self._solvers[0]) if len(self._solvers) > 1 else False
        branches = [functools.partial(solve, index) for index in range(len(self._solvers))]
        qacc, cfrc_ext, qfrc_constraint, is_slack = jax.lax.switch(jnp.int32(choice), branches)
        data = data.replace(qacc=qacc, qfrc_constraint=qfrc_constraint)
        return _Solved(_readings(data, cfrc_ext), is_slack), mass

    def _data(self, qpos: jax.Array, qvel: jax.Array, ctrl: jax.Array) -> Any:
        return mjx.make_data(self._mj_model, impl="jax").replace(qpos=qpos, qvel=qvel, ctrl=ctrl)


def _constrained(
    model: Any, data: Any, mass: jax.Array, pairs: Pairs, was_slack: jax.Array, reads_forces: Any
) -> tuple[jax.Array, ...]:
    """`qacc`, `cfrc_ext`, `qfrc_constraint` and the slack rows. Unread forces are 0."""
    all_contacts = []
    kinds = []
    if len(pairs.floor):
        all_contacts.append(floor_contacts(model, data, pairs.floor))
        kinds.append(constraints.floor_rows(model, data, all_contacts[-1]))
    if len(pairs.own):
        for contacts in self_contacts(model, data, pairs):
            all_contacts.append(contacts)
            kinds.append(constraints.self_rows(model, data, contacts))
    kinds.append(constraints.limit_rows(model, data))
    force = data.qfrc_passive - data.qfrc_bias + data.qfrc_actuator
    qacc, forces, is_slack = constraints.solve(mass, force, kinds, was_slack)

    @jax.jit
    def constraint_forces() -> tuple[jax.Array, jax.Array]:
        on_bodies = jnp.zeros((model.nbody, 6))
        for contacts, of_edges in zip(all_contacts, forces, strict=False):
            wrench = (of_edges[..., None] * contacts.wrenches).sum(axis=1)
            first, second = contacts.bodies.T
            on_bodies = on_bodies.at[first].add(-wrench).at[second].add(wrench)
        return on_bodies.at[0].set(0), constraints.generalized_force(kinds, forces, qacc)

    return qacc, *call_if(reads_forces, constraint_forces), is_slack


def _readings(data: Any, cfrc_ext: jax.Array) -> Readings:
    private = {"cinert": data._impl.cinert, "cfrc_ext": cfrc_ext}  # noqa: SLF001
    return Readings(
        **{x: getattr(data, x) for x in Readings._fields if x not in private}, **private
    )


def _integrate(model: Any, qpos: jax.Array, change: jax.Array) -> jax.Array:
    """Moves `[nq]` positions by `[dof]` changes. Only the first joint may be free."""
    if model.nq == model.nv:
        return qpos + change
    turn = change[3:6]
    angle = jnp.linalg.norm(turn)
    axis = turn * jnp.sinc(angle / (2 * jnp.pi)) / 2
    real, imaginary = qpos[3], qpos[4:7]
    cosine = jnp.cos(angle / 2)
    turned = real * axis + cosine * imaginary + jnp.cross(imaginary, axis)
    quaternion = jnp.append(real * cosine - imaginary @ axis, turned)
    quaternion /= jnp.linalg.norm(quaternion)
    return jnp.concatenate([qpos[:3] + change[:3], quaternion, qpos[7:] + change[6:]])


def _is_plain(model: Any, pairs: Pairs) -> bool:
    """Whether the model is one tree of spheres and capsules, with MuJoCo's usual options."""
    geom, joint, option = mujoco.mjtGeom, mujoco.mjtJoint, model.opt
    geoms = np.concatenate([pairs.floor[:, 1], pairs.own.ravel()])
    integrators = mujoco.mjtIntegrator.mjINT_EULER, mujoco.mjtIntegrator.mjINT_RK4
    is_scalar = np.isin(model.jnt_type, [int(joint.mjJNT_HINGE), int(joint.mjJNT_SLIDE)])
    needed = [
        is_scalar[1:],
        model.jnt_type != joint.mjJNT_BALL,
        np.isin(model.geom_type[geoms], [int(geom.mjGEOM_SPHERE), int(geom.mjGEOM_CAPSULE)]),
        model.body_rootid[model.geom_bodyid[geoms]] == 1,
        model.geom_bodyid[pairs.floor[:, 0]] == 0,
        model.geom_condim[pairs.floor].max(axis=1) == 3,
        model.geom_condim[pairs.own] == 1,
        option.integrator in integrators,
        option.cone == mujoco.mjtCone.mjCONE_PYRAMIDAL,
        *(solref > 0 for solref in (model.geom_solref, model.jnt_solref)),
    ]
    unsupported = [
        *(model.na, model.neq, model.npair, model.dof_frictionloss),
        *(model.geom_priority, model.geom_gap),
        *(model.tendon_limited, model.tendon_frictionloss, model.tendon_armature),
        option.disableflags & ~int(mujoco.mjtDisableBit.mjDSBL_CONTACT),
    ]
    return all(map(np.all, needed)) and not any(map(np.any, unsupported))
