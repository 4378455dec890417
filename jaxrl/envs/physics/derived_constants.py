"""How the constants that `mj_setConst` derives change with the fields that they come from.

They set how soft contacts and limits are, how strong a muscle is, and where a loop closes. Without
updating them, a heavier robot would sink deeper into the floor than in MuJoCo. A factor moves
bodies but rotates none, so every orientation at `qpos0` is the nominal one.
"""

from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.ops.tracing import used_inputs

_GEOMETRY = ("body_pos", "geom_pos", "geom_size", "jnt_pos", "qpos0", "site_pos")
SOURCES = (
    *_GEOMETRY,
    "actuator_gear",
    "body_inertia",
    "body_ipos",
    "body_mass",
    "cam_pos",
    "dof_armature",
    "eq_data",
    "geom_rbound",
    "light_pos",
    "tendon_armature",
)
SOLVER_CONSTANTS = (
    "body_invweight0",
    "body_subtreemass",
    "dof_invweight0",
    "stat.meaninertia",
    "tendon_invweight0",
)
# MuJoCo's `body_simple` of a body that only slides, and whose weights are its inverse mass.
_SLIDES = 2
# MuJoCo's `jnt_type` of a free joint.
_FREE = 0
_SMALLEST_BODY = 1e-5

Arrays = dict[str, Any]


class DerivedConstants:
    """Maps factors on some of the `SOURCES` to the changes of the constants that depend on them.

    The changes are relative, so that factors of 1 leave the model's own constants as they are.
    """

    def __init__(self, mj_model: Any, sources: Collection[str]) -> None:
        import mujoco

        self._model = model = mj_model
        self._data = data = mujoco.MjData(model)
        mujoco.mj_fwdPosition(model, data)
        # The Jacobians of each body's origin at `qpos0`, `[body, 3, dof]`.
        self._linear, self._angular = np.zeros((2, model.nbody, 3, model.nv))
        for body in range(model.nbody):
            mujoco.mj_jacBody(model, data, self._linear[body], self._angular[body], body)
        self._subtrees = _subtrees(model.body_parentid)
        # The geometry changes no transmission where every actuator drives a joint.
        is_direct = _driven(model)[0].any(axis=0).all() and not model.ntendon
        is_moved = not set(sources).isdisjoint(_GEOMETRY)
        self._mjx_model = _as_mjx(model) if is_moved and not is_direct else None

        self._nominal = self._constants({}, np)
        self._jitted = jax.jit(lambda factors: self._constants(factors, jnp))
        ones = {name: np.ones(getattr(model, name).shape, np.float32) for name in sources}
        self._dependent = [
            [name for name, x in group.items() if np.size(x) and self._depends(index, name, ones)]
            for index, group in enumerate(self._nominal)
        ]

    @property
    def names(self) -> list[str]:
        """The names of the constants that depend on the scaled fields."""
        return [name for group in self._dependent for name in group]

    def __call__(self, factors: Mapping[str, jax.Array]) -> tuple[Arrays, Arrays]:
        """The factors on the constants that are magnitudes, and the shifts of the positions."""
        magnitudes, positions = self._jitted({x: factors[x] for x in SOURCES if x in factors})
        ratios = {}
        for name in self._dependent[0]:
            nominal = self._nominal[0][name]
            ratio = magnitudes[name] / np.where(nominal > 0, nominal, 1)
            ratios[name] = jnp.where(nominal > 0, ratio, 1.0)
        shifts = {name: positions[name] - self._nominal[1][name] for name in self._dependent[1]}
        return ratios, shifts

    def _depends(self, group: int, name: str, factors: Arrays) -> bool:
        (used,) = used_inputs(lambda factors: self._jitted(factors)[group][name], factors)
        return any(used.values())

    def _constants(self, factors: Mapping[str, Any], xp: Any) -> tuple[Arrays, Arrays]:
        """The magnitudes and the positions, computed with NumPy or with JAX."""
        model = self._model
        scaled = {name: getattr(model, name) * factors.get(name, 1.0) for name in SOURCES}
        fields = SimpleNamespace(**scaled)
        points = self._points(fields, xp)
        lengths, tendons, moments = self._transmissions(fields, factors)
        subtree_mass = self._subtrees @ fields.body_mass
        weighted = self._subtrees @ (fields.body_mass[:, None] * points.centres)
        has_mass = (self._subtrees @ model.body_mass > 0)[:, None]
        divisor = xp.where(has_mass, subtree_mass[:, None], 1)
        subtree_centres = xp.where(has_mass, weighted / divisor, points.centres)
        centre, extent, mean_size = self._sizes(fields, points, xp)

        magnitudes = self._weights(fields, points, tendons, moments, xp) | {
            "body_subtreemass": subtree_mass,
            "stat.meanmass": fields.body_mass[1:].mean(),
            "stat.meansize": mean_size,
            "stat.extent": extent,
        }
        positions = {
            "eq_data": self._anchor_corrections(fields, points, xp),
            "stat.center": centre,
            "tendon_length0": lengths,
        }
        for kind in ("cam", "light"):
            body = getattr(model, f"{kind}_bodyid")
            target = getattr(model, f"{kind}_targetbodyid")
            offset = self._rotated(body, scaled[f"{kind}_pos"], xp)
            followed = subtree_centres[np.where(target < 0, body, target)]
            positions[f"{kind}_pos0"] = offset
            positions[f"{kind}_poscom0"] = points.origins[body] + offset - followed
        return magnitudes, positions

    def _rotated(self, bodies: Any, vectors: Any, xp: Any) -> Any:
        """Rotates vectors from the frames of `bodies` into the world frame."""
        return xp.einsum("bxa,ba->bx", self._data.xmat.reshape(-1, 3, 3)[bodies], vectors)

    def _points(self, fields: Any, xp: Any) -> Any:
        """The world positions of bodies, centres of mass, joints, geoms and sites at `qpos0`."""
        model = self._model
        free = model.jnt_type == _FREE
        is_free = np.isin(np.arange(model.nbody), model.jnt_bodyid[free])[:, None]
        addresses = np.zeros((model.nbody, 3), int)
        addresses[model.jnt_bodyid[free]] = model.jnt_qposadr[free, None] + np.arange(3)
        steps = self._rotated(model.body_parentid, fields.body_pos, xp)
        origins = self._subtrees.T @ xp.where(is_free, fields.qpos0[addresses], steps)

        def placed(bodies: Any, local: Any) -> Any:
            return origins[bodies] + self._rotated(bodies, local, xp)

        return SimpleNamespace(
            origins=origins,
            centres=placed(np.arange(model.nbody), fields.body_ipos),
            anchors=placed(model.jnt_bodyid, fields.jnt_pos),
            geoms=placed(model.geom_bodyid, fields.geom_pos),
            sites=placed(model.site_bodyid, fields.site_pos),
        )

    def _transmissions(self, fields: Any, factors: Mapping[str, Any]) -> tuple[Any, Any, Any]:
        """The tendons' lengths and Jacobians, and the actuators' moments, at `qpos0`."""
        from mujoco import mjx

        model, data = self._model, self._data
        if factors and self._mjx_model is not None:
            changes = {x: jnp.asarray(getattr(fields, x)) for x in (*_GEOMETRY, "actuator_gear")}
            changed = self._mjx_model.replace(**changes)
            mocap = changed.body_pos[model.body_mocapid >= 0]
            posed = mjx.make_data(model, impl="jax").replace(qpos=changed.qpos0, mocap_pos=mocap)
            for stage in (mjx.kinematics, mjx.com_pos, mjx.tendon, mjx.transmission):
                posed = stage(changed, posed)
            return posed.ten_length, posed._impl.ten_J, posed._impl.actuator_moment  # noqa: SLF001
        layout = model.ten_J_rownnz, model.ten_J_rowadr, model.ten_J_colind
        tendons = _dense(data.ten_J, *layout, model.nv)
        layout = data.moment_rownnz, data.moment_rowadr, data.moment_colind
        moments = _dense(data.actuator_moment, *layout, model.nv)
        if "actuator_gear" in factors:
            moments = moments * factors["actuator_gear"][:, :1]
        return data.ten_length, tendons, moments

    def _weights(self, fields: Any, points: Any, tendons: Any, moments: Any, xp: Any) -> Arrays:
        """The constants that come from the mass matrix."""
        model, data = self._model, self._data
        joint_shifts = (points.anchors - data.xanchor)[model.dof_jntid].T
        arms = (points.centres - data.xpos)[:, :, None] - joint_shifts
        linear = self._linear + xp.cross(self._angular, arms, axis=1)
        principal = np.einsum("bxa,bxd->bad", data.ximat.reshape(-1, 3, 3), self._angular)
        on_dofs, on_tendons = _driven(model)
        reflected = model.actuator_armature * fields.actuator_gear[:, 0] ** 2
        of_bodies = (
            xp.einsum("b,bxd,bxe->de", fields.body_mass, linear, linear)
            + xp.einsum("ba,bad,bae->de", fields.body_inertia, principal, principal)
            + xp.diag(fields.dof_armature + on_dofs @ reflected)
        )
        armature = fields.tendon_armature + on_tendons @ reflected
        # MuJoCo drops the tendon armature that falls outside the mass matrix's stored entries.
        layout = model.M_rownnz, model.M_rowadr, model.M_colind
        stored = _dense(np.ones(len(model.M_colind)), *layout, model.nv)
        of_tendons = xp.einsum("t,td,te->de", armature, tendons, tendons)
        matrix = of_bodies + np.maximum(stored, stored.T) * of_tendons
        inverse = xp.linalg.inv(matrix)

        def weight(jacobian: Any) -> Any:
            return ((jacobian @ inverse) * jacobian).sum(axis=-1)

        slides = model.body_simple == _SLIDES
        of_sliders = 1 / xp.where(slides, fields.body_mass, 1)
        translation = xp.where(slides, of_sliders, weight(linear).mean(axis=1))
        of_dofs = _averaging(model) @ xp.diagonal(inverse)
        body = model.dof_bodyid
        return {
            "actuator_acc0": xp.linalg.norm(moments @ inverse, axis=1),
            "body_invweight0": xp.stack([translation, weight(self._angular).mean(axis=1)], axis=1),
            "dof_invweight0": xp.where(slides[body], of_sliders[body], of_dofs),
            "dof_M0": xp.diagonal(of_bodies),
            "stat.meaninertia": xp.diagonal(matrix).mean(),
            "tendon_invweight0": weight(tendons),
        }

    def _anchor_corrections(self, fields: Any, points: Any, xp: Any) -> Any:
        """What to add to `eq_data`, so that the two anchors of an equality meet at `qpos0`."""
        import mujoco

        model = self._model
        connects = model.eq_type == int(mujoco.mjtEq.mjEQ_CONNECT)
        # Later versions of MuJoCo have a twelfth column, which marks a weld without a `relpose`.
        welds = (model.eq_type == int(mujoco.mjtEq.mjEQ_WELD)) & model.eq_data[:, 11:].any(axis=1)
        follows = (connects | welds) & (model.eq_objtype == int(mujoco.mjtObj.mjOBJ_BODY))
        if not follows.any():
            return np.zeros_like(model.eq_data)
        bodies = np.where(follows, [model.eq_obj1id, model.eq_obj2id], 0)
        # A weld's first anchor lies in its second body.
        first, second = np.where(welds, bodies[::-1], bodies)
        anchors = points.origins[first] + self._rotated(first, fields.eq_data[:, :3], xp)
        frames = self._data.xmat.reshape(-1, 3, 3)[second]
        local = xp.einsum("exa,ex->ea", frames, anchors - points.origins[second])
        corrections = follows[:, None] * (local - fields.eq_data[:, 3:6])
        return xp.pad(corrections, [(0, 0), (3, model.eq_data.shape[1] - 6)])

    def _sizes(self, fields: Any, points: Any, xp: Any) -> tuple[Any, Any, Any]:
        """The model's centre and extent, and the mean size of a body."""
        model = self._model
        is_bounded = model.geom_rbound > 0
        widths = fields.geom_size[:, :2].max(axis=1)
        of_planes = xp.where(widths > 0, widths / 10, 0.01)
        radii = xp.where(is_bounded, fields.geom_rbound, of_planes)[:, None]
        corners = points.geoms - radii, points.geoms + radii
        others = points.origins[1:], points.centres[1:], points.anchors, points.sites
        cloud = xp.concatenate([*corners, *others])
        low, high = cloud.min(axis=0), cloud.max(axis=0)

        # A body's size spans its joints, its children's joints and its geoms.
        owners = [model.jnt_bodyid, model.body_parentid[model.jnt_bodyid]]
        owner = np.concatenate([*owners, model.geom_bodyid[is_bounded]])
        ends = xp.concatenate([points.anchors, points.anchors, points.geoms[is_bounded]])
        reach = xp.linalg.norm(ends - points.centres[owner], axis=1)
        reach += xp.concatenate([np.zeros(2 * model.njnt), fields.geom_rbound[is_bounded]])
        is_own = owner == np.arange(1, model.nbody)[:, None]
        mean_size = xp.maximum(is_own * reach, _SMALLEST_BODY).max(axis=1).mean()
        return (low + high) / 2, xp.maximum((high - low).max(), 2 * mean_size), mean_size


def _as_mjx(mj_model: Any) -> Any:
    from mujoco import mjx

    try:
        return mjx.put_model(mj_model, impl="jax")
    except NotImplementedError as error:
        raise InputError(
            f"a factor on the geometry needs a model that MJX's JAX implementation takes: {error}"
        ) from error


def _dense(values: Any, counts: Any, addresses: Any, columns: Any, width: int) -> np.ndarray:
    """Converts one of MuJoCo's sparse matrices to a dense array."""
    import mujoco

    dense = np.zeros((len(counts), width))
    if dense.size:
        mujoco.mju_sparse2dense(dense, values, counts, addresses, columns)
    return dense


def _driven(mj_model: Any) -> tuple[np.ndarray, np.ndarray]:
    """`[dof, actuator]` and `[tendon, actuator]` flags of what each actuator drives."""
    import mujoco

    kinds = mujoco.mjtTrn
    kind, target = mj_model.actuator_trntype, mj_model.actuator_trnid[:, 0]
    on_joint = np.isin(kind, [int(kinds.mjTRN_JOINT), int(kinds.mjTRN_JOINTINPARENT)])
    on_tendon = kind == int(kinds.mjTRN_TENDON)
    on_dofs = on_joint & (mj_model.dof_jntid[:, None] == target)
    return on_dofs, on_tendon & (np.arange(mj_model.ntendon)[:, None] == target)


def _subtrees(parents: np.ndarray) -> np.ndarray:
    """The `[body, body]` matrix that is 1 where the column's body is in the row's subtree."""
    below = np.eye(len(parents))
    for body in range(len(parents) - 1, 0, -1):
        below[parents[body]] += below[body]
    return below


def _averaging(mj_model: Any) -> np.ndarray:
    """The `[dof, dof]` matrix that averages over a ball joint and each half of a free joint."""
    joint = mj_model.dof_jntid
    half = (np.arange(mj_model.nv) - mj_model.jnt_dofadr[joint]) // 3
    together = (joint[:, None] == joint) & (half[:, None] == half)
    return np.asarray(together / together.sum(axis=1, keepdims=True))
