"""Which rows of a model's fields the physics leaves unused, though its program reads the field."""

from typing import Any

import numpy as np

# A mask of the rows in use, and the reason why the other rows are unused.
Rule = tuple[Any, str]

# Maps a field to the field that enables each of its rows, and the reason to give where that is 0.
_SWITCHES = {
    "actuator_actrange": ("actuator_actlimited", "the activation has no limits"),
    "actuator_biasprm": ("actuator_biastype", "the actuator has no bias"),
    "actuator_ctrlrange": ("actuator_ctrllimited", "the control has no limits"),
    "actuator_dynprm": ("actuator_dyntype", "the actuator has no dynamics"),
    "actuator_forcerange": ("actuator_forcelimited", "the force has no limits"),
    "dof_solimp": ("dof_frictionloss", "the joint has no friction loss"),
    "dof_solref": ("dof_frictionloss", "the joint has no friction loss"),
    "jnt_actfrcrange": ("jnt_actfrclimited", "the actuators' force has no limits"),
    "jnt_margin": ("jnt_limited", "the joint has no limits"),
    "jnt_range": ("jnt_limited", "the joint has no limits"),
    "jnt_solimp": ("jnt_limited", "the joint has no limits"),
    "jnt_solref": ("jnt_limited", "the joint has no limits"),
    "tendon_actfrcrange": ("tendon_actfrclimited", "the actuators' force has no limits"),
    "tendon_lengthspring": ("tendon_stiffness", "the tendon has no stiffness"),
    "tendon_margin": ("tendon_limited", "the tendon has no limits"),
    "tendon_range": ("tendon_limited", "the tendon has no limits"),
    "tendon_solimp_fri": ("tendon_frictionloss", "the tendon has no friction loss"),
    "tendon_solimp_lim": ("tendon_limited", "the tendon has no limits"),
    "tendon_solref_fri": ("tendon_frictionloss", "the tendon has no friction loss"),
    "tendon_solref_lim": ("tendon_limited", "the tendon has no limits"),
}
_OF_CONTACTS = (
    "geom_friction",
    "geom_gap",
    "geom_margin",
    "geom_solimp",
    "geom_solmix",
    "geom_solref",
)
_OF_MOTION = ("body_gravcomp", "body_inertia", "body_ipos", "body_mass")
_DIRECTIONS = ("_quat", "_iquat", "jnt_axis", "light_dir")
# The smallest `condim` at which the sliding, torsional and rolling friction act.
_FRICTION_DIMENSIONS = (3, 4, 6)


def why_unused(
    model: Any, field: str, rows: np.ndarray, bounds: tuple[Any, Any], *, has_solver: bool
) -> str | None:
    """Why a factor on some rows of a field has no effect, or None if it may have one.

    Args:
        model: An `MjModel`.
        field: The field's name in MuJoCo.
        rows: A mask of the scaled rows.
        bounds: The smallest and the largest factor that each element of the field may get.
        has_solver: False for Brax's spring and positional, which have soft joints and no `condim`.
    """
    if field.endswith(_DIRECTIONS):
        return "it is a direction, which a factor cannot turn"
    if field in _SWITCHES:
        switch, reason = _SWITCHES[field]
        rules = [(getattr(model, switch) != 0, reason)]
    elif field in _OF_CONTACTS:
        rules = _contact_rules(model, field, rows, bounds, has_solver=has_solver)
    elif field in _OF_MOTION:
        rules = _motion_rules(model, field, has_solver=has_solver)
    else:
        rules = _other_rules(model, field)
    # A rule on contacts has a column for each other geom.
    used = rows.reshape(len(rows), 1)
    for flags, reason in rules:
        used = used & np.reshape(flags, (len(rows), -1))
        if not used.any():
            return reason
    return None


def takes_geom_size(model: Any) -> np.ndarray:
    """A mask of the geoms whose shape is given by `geom_size`."""
    import mujoco

    kinds = mujoco.mjtGeom
    others = kinds.mjGEOM_PLANE, kinds.mjGEOM_HFIELD, kinds.mjGEOM_MESH, kinds.mjGEOM_SDF
    return ~_is_any(model.geom_type, *others)


def _contact_rules(
    model: Any, field: str, rows: np.ndarray, bounds: tuple[Any, Any], *, has_solver: bool
) -> list[Rule]:
    """`[geom, geom]` rules: whether the first geom's row affects its contact with the second."""
    explicit = _explicit_pairs(model)
    rules = [
        (may_touch(model) | explicit, "the geom collides with nothing"),
        (~explicit, "an explicit pair sets that for each contact; scale its pair_ field"),
    ]
    if field in ("geom_gap", "geom_margin"):
        return rules
    priority = model.geom_priority
    leads = priority[:, None] > priority
    is_level = priority[:, None] == priority
    rules.append((leads | is_level, "each geom that it touches has a higher priority; scale those"))
    if field == "geom_solmix":
        rules.append(
            (is_level & ~rows, "only its ratio to that of a geom of equal priority counts")
        )
    if field == "geom_friction":
        condim = model.geom_condim[:, None]
        condim = np.where(leads, condim, np.maximum(condim, condim.T)) if has_solver else 3
        acts = np.greater_equal.outer(np.broadcast_to(condim, leads.shape), _FRICTION_DIMENSIONS)
        rules.append((acts.any(axis=2), "its contacts have no friction, with a condim of 1"))
        least, most = (model.geom_friction * bound for bound in bounds)
        counts = acts & ((leads | rows)[:, :, None] | (most[:, None] > least))
        reason = "a contact takes the larger friction of its two geoms; scale the other's too"
        rules.append((counts.any(axis=2), reason))
    return rules


def _motion_rules(model: Any, field: str, *, has_solver: bool) -> list[Rule]:
    import mujoco

    joints = model.jnt_bodyid
    rules = [(_with_descendants(model, joints), "no joint moves the body")]
    # The forces of a fluid take a body's shape from its inertia.
    if field == "body_inertia" and has_solver and not _has_fluid(model):
        turning = joints[~_is_any(model.jnt_type, mujoco.mjtJoint.mjJNT_SLIDE)]
        rules.append((_with_descendants(model, turning), "no joint turns the body"))
    return rules


def _other_rules(model: Any, field: str) -> list[Rule]:
    import mujoco

    if field == "geom_size":
        sensors, wraps = mujoco.mjtSensor, mujoco.mjtWrap
        measuring = sensors.mjSENS_GEOMDIST, sensors.mjSENS_GEOMNORMAL, sensors.mjSENS_GEOMFROMTO
        is_used = (may_touch(model) | _explicit_pairs(model)).any(axis=1)
        is_used |= _is_any(model.sensor_type, sensors.mjSENS_RANGEFINDER, *measuring).any()
        is_wrap = _is_any(model.wrap_type, wraps.mjWRAP_SPHERE, wraps.mjWRAP_CYLINDER)
        is_used[model.wrap_objid[is_wrap]] = True
        return [
            (takes_geom_size(model), "a mesh, a plane or a height field takes no shape from it"),
            (is_used, "the geom collides with nothing"),
        ]
    if field == "pair_friction":
        return [(model.pair_dim > 1, "the pair has no friction, with a condim of 1")]
    if field == "body_pos":
        free = model.jnt_bodyid[_is_any(model.jnt_type, mujoco.mjtJoint.mjJNT_FREE)]
        return [(~np.isin(np.arange(model.nbody), free), "a free body's place is in qpos")]
    if field in ("actuator_acc0", "actuator_lengthrange"):
        is_muscle = _is_any(model.actuator_gaintype, mujoco.mjtGain.mjGAIN_MUSCLE)
        is_muscle |= _is_any(model.actuator_biastype, mujoco.mjtBias.mjBIAS_MUSCLE)
        return [(is_muscle, "only a muscle uses it")]
    if field == "opt.wind":
        return [(np.full(3, _has_fluid(model)), "the air has neither density nor viscosity")]
    return []


def may_touch(model: Any) -> np.ndarray:
    """A `[geom, geom]` mask of the pairs that MuJoCo's filters let collide."""
    import mujoco

    body = model.geom_bodyid
    weld = model.body_weldid[body]
    matches = (model.geom_contype[:, None] & model.geom_conaffinity) != 0
    is_filtered = np.isin((body[:, None] << 16) + body, model.exclude_signature)
    is_filtered |= weld[:, None] == weld
    if not model.opt.disableflags & int(mujoco.mjtDisableBit.mjDSBL_FILTERPARENT):
        parent = model.body_weldid[model.body_parentid[weld]]
        is_filtered |= (parent[:, None] == weld) & (weld != 0)
    return np.asarray((matches | matches.T) & ~(is_filtered | is_filtered.T))


def _explicit_pairs(model: Any) -> np.ndarray:
    pairs = np.zeros((model.ngeom, model.ngeom), bool)
    pairs[model.pair_geom1, model.pair_geom2] = True
    return pairs | pairs.T


def _with_descendants(model: Any, bodies: np.ndarray) -> np.ndarray:
    flags = np.isin(np.arange(model.nbody), bodies)
    for body, parent in enumerate(model.body_parentid):
        flags[body] |= flags[parent]
    return flags


def _has_fluid(model: Any) -> bool:
    return bool(model.opt.density or model.opt.viscosity)


def _is_any(values: np.ndarray, *kinds: Any) -> np.ndarray:
    return np.isin(values, [int(kind) for kind in kinds])
