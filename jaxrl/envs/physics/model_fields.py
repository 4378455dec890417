"""Domain randomisation: the fields of a Brax or MJX model that differ between episodes.

A factor scales a field, or the rows of one named element, as in `body_mass.torso`. A
`randomization_fn` is one written for Brax's or Playground's trainers.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._platform.quiet import quiet_mujoco
from jaxrl.core.errors import InputError, unknown_name
from jaxrl.core.types import Key, PyTree
from jaxrl.envs.physics.derived_constants import SOLVER_CONSTANTS, SOURCES, DerivedConstants
from jaxrl.envs.physics.unused_rows import takes_geom_size, why_unused
from jaxrl.ops.trees import named_floats, named_leaves, replace_leaves

# The name of a setting, and of the flag in `params` that enables the function.
RANDOMIZATION_FN = "randomization_fn"
STIFFNESS, DENSITY = "actuator_stiffness", "body_density"
USUAL_FIELDS = (
    "actuator_gainprm",
    "actuator_gear",
    STIFFNESS,
    DENSITY,
    "body_inertia",
    "body_mass",
    "dof_armature",
    "dof_damping",
    "dof_frictionloss",
    "geom_friction",
    "jnt_stiffness",
    "opt.gravity",
)
# Each of these quantities spans two fields.
_PAIRS = {
    STIFFNESS: ("actuator_gainprm", "actuator_biasprm"),
    DENSITY: ("body_mass", "body_inertia"),
}
# The spring and positional backends raise these to the power 1 - scale. The ant's scales are 1.
_SCALES = {"link.inertia.mass": "spring_mass_scale", "link.inertia.i": "spring_inertia_scale"}
# A factor of 0 on a field that starts with one of these would give a singular mass matrix.
MASSES = tuple(f"{field}." for field in (DENSITY, *_PAIRS[DENSITY], *_SCALES))
# Maps a field's prefix to the `MjModel` method that finds its elements by name.
_ELEMENTS = {
    "actuator": "actuator",
    "body": "body",
    "dof": "joint",
    "geom": "geom",
    "jnt": "joint",
    "pair": "pair",
    "tendon": "tendon",
}


def may_be_field(name: str) -> bool:
    """Whether the first part of a dotted name is a field of a Brax or MJX model."""
    with quiet_mujoco():
        from brax.base import System

    return name.partition(".")[0] in {*_PAIRS, *(x.name for x in dataclasses.fields(System))}


def _copies_in_brax(mj_model: Any) -> dict[str, tuple[str, Any]]:
    """Maps each leaf that Brax's own backends read to the MuJoCo field and index that it copies."""
    joints = mj_model.dof_jntid
    return {
        "actuator.bias_q": ("actuator_biasprm", np.s_[:, 1]),
        "actuator.bias_qd": ("actuator_biasprm", np.s_[:, 2]),
        "actuator.ctrl_range": ("actuator_ctrlrange", ...),
        "actuator.force_range": ("actuator_forcerange", ...),
        "actuator.gain": ("actuator_gainprm", np.s_[:, 0]),
        "actuator.gear": ("actuator_gear", np.s_[:, 0]),
        "density": ("opt.density", ...),
        "dof.armature": ("dof_armature", ...),
        "dof.damping": ("dof_damping", ...),
        "dof.invweight": ("dof_invweight0", ...),
        "dof.limit.0": ("jnt_range", np.s_[joints, 0]),
        "dof.limit.1": ("jnt_range", np.s_[joints, 1]),
        "dof.stiffness": ("jnt_stiffness", joints),
        "gravity": ("opt.gravity", ...),
        "link.inertia.i": ("body_inertia", np.s_[1:, :, None]),
        "link.inertia.mass": ("body_mass", np.s_[1:]),
        "link.inertia.transform.pos": ("body_ipos", np.s_[1:]),
        "link.invweight": ("body_invweight0", np.s_[1:, 0]),
        "link.joint.pos": ("jnt_pos", mj_model.body_jntadr[1:]),
        "link.transform.pos": ("body_pos", np.s_[1:]),
        "viscosity": ("opt.viscosity", ...),
    }


class ModelFields:
    """Computes an episode's randomised fields, and puts them into the model.

    Args:
        model: A `brax.System` or an `mjx.Model`.
        mj_model: The `MjModel` that `model` was made from.
        backend: The backend's name in Brax.
        names: The factors' names.
        function: Maps the model and `[env]` keys to a batched model and its `in_axes`.

    Attributes:
        paths: Maps a factor's name to the paths of the model's leaves that it scales.
    """

    def __init__(
        self,
        model: Any,
        mj_model: Any,
        backend: str,
        names: Sequence[str],
        function: Callable[..., Any] | None,
    ) -> None:
        self._model = model
        self._mj_model = mj_model
        self._backend = backend
        self._leaves = named_floats(jax.tree.map(jnp.asarray, model))
        copies = {} if backend == "mjx" else _copies_in_brax(mj_model)
        self._copies = {path: copy for path, copy in copies.items() if path in self._leaves}
        self._has_solver = backend in ("mjx", "generalized")
        self.function = function
        self._targets = {name: self._find(name) for name in names}
        self.paths = {}
        for name, targets in self._targets.items():
            scaled = {path: x for path, x in self._by_path(targets).items() if x.any()}
            if not any(np.any(np.where(x, self._leaves[path], 0)) for path, x in scaled.items()):
                raise InputError(f"the model's {name} is 0, so a factor would not change it")
            self.paths[name] = list(scaled)
        sources = [field for field in self._factors(self.params, np) if field in SOURCES]
        has_constants = sources and self._has_solver
        self._constants = DerivedConstants(mj_model, sources) if has_constants else None

    @property
    def params(self) -> dict[str, Any]:
        """The parameters that give the nominal model."""
        switch = {RANDOMIZATION_FN: False} if self.function else {}
        return dict.fromkeys(self._targets, 1.0) | switch

    @property
    def rarely_read(self) -> list[str]:
        """The paths of the derived constants that serve only muscles, loops, cameras or viewers."""
        constants = self._constants.names if self._constants else []
        scaled = self._factors(self.params, np)
        others = [x for x in constants if x not in SOLVER_CONSTANTS and x not in scaled]
        return [path for path in others if path in self._leaves]

    def partner(self, name: str) -> str | None:
        """The factor on the same rows of the other field of a pair, such as mass and inertia."""
        for other, targets in self._targets.items():
            fields = sorted([*targets, *self._targets[name]])
            if fields in map(sorted, _PAIRS.values()):
                (indices,), (others,) = self._targets[name].values(), targets.values()
                # The world has no mass, and Brax's own names leave it out.
                first = 1 if fields[0].startswith("body_") else 0
                if np.array_equal(_rows(indices)[first:], _rows(others)[first:]):
                    return other
        return None

    def why_unused(self, name: str, ranges: Mapping[str, tuple[float, float]]) -> str | None:
        """Why the physics uses nothing that a factor scales, given the ranges of all factors."""
        targets = self._targets[name] | self._targets.get(self.partner(name) or name, {})
        lows = {x: low for x, (low, _) in ranges.items()}
        # A smaller value counts if the nominal one did. A factor of 1 is the baseline of others.
        highs = {x: max(high, 1.0) for x, (_, high) in ranges.items()}
        is_open = self.function is not None or ranges[name] == (1, 1)
        least, most = self._factors(lows, np), self._factors(highs, np)
        reasons = []
        for field, flags in targets.items():
            bounds = (-1.0, 1.0) if is_open else (least[field], most[field])
            rows = _rows(np.logical_and(flags, np.asarray(self._leaves[field]) != 0))
            if rows.any():
                reasons.append(
                    why_unused(self._mj_model, field, rows, bounds, has_solver=self._has_solver)
                )
        return reasons[0] if reasons and all(reasons) else None

    def draw(self, key: Key, params: PyTree) -> dict[str, jax.Array]:
        """Samples an episode's randomised leaves, keyed by path."""
        fields = {}
        if self.function:
            for path, drawn in self._call_function(self.function, key).items():
                nominal = named_leaves(self._model)[path]
                fields[path] = jnp.where(params[RANDOMIZATION_FN], drawn, nominal)
        factors = self._factors(params)
        ratios, shifts = self._constants(factors) if self._constants else ({}, {})
        for field, ratio in ratios.items():
            factors[field] = factors.get(field, 1.0) * ratio
        for path, factor in self._by_path(factors).items():
            leaf = fields.get(path, self._leaves[path])
            if path in self._unscaled:
                leaf = jnp.where(leaf == 0, 0, leaf ** (1 - self._leaves[_SCALES[path]]))
            scaled = leaf * factor
            # An absent limit is infinite, and stays so under a factor of 0.
            if (is_absent := np.isinf(np.asarray(self._leaves[path]))).any():
                scaled = jnp.where(is_absent, leaf, scaled)
            fields[path] = scaled.astype(leaf.dtype)
        for path, shift in self._by_path(shifts).items():
            leaf = fields.get(path, self._leaves[path])
            fields[path] = (leaf + shift).astype(leaf.dtype)
        return fields

    def model_with(self, fields: dict[str, jax.Array]) -> Any:
        """The model, with the leaves from `draw`."""
        return replace_leaves(self._model, fields | {_SCALES[path]: 0.0 for path in self._unscaled})

    @property
    def _unscaled(self) -> set[str]:
        """The paths of leaves stored with their exponent applied, so that factors act linearly."""
        paths = {path for paths in self.paths.values() for path in paths}
        return set() if self._has_solver else _SCALES.keys() & paths

    def _factors(self, params: Mapping[str, Any], xp: Any = jnp) -> dict[str, Any]:
        """Maps each scaled MuJoCo field to its elementwise factors."""
        factors: dict[str, Any] = {}
        for name, targets in self._targets.items():
            for field, flags in targets.items():
                factors[field] = factors.get(field, 1.0) * xp.where(flags, params[name], 1.0)
        if "geom_size" in factors and self._backend == "mjx":
            # The broad phase would miss the contacts of a geom that outgrew its bounds.
            growth = xp.where(takes_geom_size(self._mj_model), factors["geom_size"][:, 0], 1.0)
            for field in ("geom_rbound", "geom_aabb"):
                factors[field] = factors.get(field, 1.0) * self._spread(growth, field)
        return factors

    def _by_path(self, by_field: Mapping[str, Any]) -> dict[str, Any]:
        """Maps arrays keyed by MuJoCo field to arrays keyed by the leaves the backend reads."""
        copied = {field for field, _ in self._copies.values()}
        arrays = {x: by_field[x] for x in by_field if x in self._leaves and x not in copied}
        for path, (field, index) in self._copies.items():
            if field in by_field:
                arrays[path] = by_field[field][index]
        return arrays

    def _find(self, name: str) -> dict[str, np.ndarray]:
        """Maps each MuJoCo field that a factor scales to a mask of the scaled elements."""
        if name in self._copies:
            field, index = self._copies[name]
            flags = np.zeros(self._leaves[field].shape, bool)
            flags[index] = True
            return {field: flags}
        if name in self._leaves:
            return {name: np.ones(self._leaves[name].shape, bool)}
        quantity, _, element = name.partition(".")
        fields = _PAIRS.get(quantity, (quantity,))
        if fields[0] not in self._leaves or quantity.partition("_")[0] not in _ELEMENTS:
            choices = [*self._leaves, *_PAIRS]
            raise unknown_name("field of the model", name, choices, usual=USUAL_FIELDS)
        rows = np.ones(len(self._leaves[fields[0]]), bool)
        if name != quantity:
            rows = self._named_rows(quantity, element, len(rows))
        if quantity == STIFFNESS:
            return self._stiffness(name, rows)
        return {x: np.broadcast_to(self._spread(rows, x), self._leaves[x].shape) for x in fields}

    def _named_rows(self, field: str, element: str, count: int) -> np.ndarray:
        prefix = field.partition("_")[0]
        find = getattr(self._mj_model, _ELEMENTS[prefix])
        count = self._mj_model.njnt if prefix == "dof" else count
        # The command line turns the dashes in a setting's name into underscores.
        elements = [find(index).name.replace("-", "_") for index in range(count)]
        if element.replace("-", "_") not in filter(None, elements):
            raise unknown_name(f"{_ELEMENTS[prefix]} in {field}", element, filter(None, elements))
        rows: np.ndarray = np.array(elements) == element.replace("-", "_")
        return rows[self._mj_model.dof_jntid] if prefix == "dof" else rows

    def _stiffness(self, name: str, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Masks the stiffness in `gain[0]*ctrl + bias[0] + bias[1]*length + bias[2]*speed`."""
        import mujoco

        model = self._mj_model
        is_affine = model.actuator_biastype == int(mujoco.mjtBias.mjBIAS_AFFINE)
        servos = (rows & is_affine & (model.actuator_biasprm[:, 1] != 0))[:, None]
        if not servos.any():
            raise InputError(f"{name} needs a position servo; for a motor, scale actuator_gear")
        return {
            "actuator_gainprm": servos & (np.arange(mujoco.mjNGAIN) < 1),
            "actuator_biasprm": servos & (np.arange(mujoco.mjNBIAS) < 2),
        }

    def _spread(self, by_row: Any, field: str) -> Any:
        """Reshapes one value per row so that it broadcasts against the field."""
        return by_row.reshape(-1, *[1] * (self._leaves[field].ndim - 1))

    def _call_function(self, function: Callable[..., Any], key: Key) -> dict[str, jax.Array]:
        """Calls a `randomization_fn` on a batch of one key, and returns the changed leaves."""
        keys = jax.random.key_data(key)[None]
        try:
            if "rng" in inspect.signature(function).parameters:
                model, in_axes = function(self._model, rng=keys)
            else:
                model, in_axes = function(self._model, keys)
        except Exception as error:
            raise InputError(
                f"{RANDOMIZATION_FN} must map (model, keys) to (model, in_axes) under jit, but it "
                f"failed with {type(error).__name__}: {error}"
            ) from error
        before = named_leaves(self._model)
        axes = named_leaves(in_axes)
        changed = {}
        for path, leaf in named_leaves(model).items():
            if leaf is before.get(path):
                continue
            leaf = jnp.asarray(leaf)
            if path in axes:
                leaf = jnp.moveaxis(leaf, axes[path], 0)
            wanted = ((1,) if path in axes else ()) + jnp.shape(before[path])
            if leaf.shape != wanted:
                raise InputError(
                    f"for one key, {RANDOMIZATION_FN} must give {path} the shape {wanted} that its "
                    f"in_axes imply, not {leaf.shape}"
                )
            changed[path] = leaf[0] if path in axes else leaf
        return changed


def _rows(flags: np.ndarray) -> np.ndarray:
    """Whether any element of each row is flagged."""
    flags = np.atleast_1d(flags)
    return np.asarray(flags.reshape(len(flags), -1).any(axis=1))
