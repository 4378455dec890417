"""The fields of a Brax or MJX model that differ between episodes.

A factor scales a field, or the rows of one named element, as in `body_mass.torso`. A
`randomization_fn` is one written for Brax's or Playground's trainers.
"""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.errors import InputError, unknown_name
from jaxrl.core.types import Key, PyTree
from jaxrl.envs.inertia import INERTIAL_FIELDS, ConstantFactors
from jaxrl.envs.quiet import quiet_mujoco
from jaxrl.ops.trees import named_floats, named_leaves, replace_leaves

# A setting; and among a simulator's parameters, the flag that switches that function on.
RANDOMIZATION_FN = "randomization_fn"
USUAL_FIELDS = (
    "actuator_gainprm",
    "actuator_gear",
    "body_inertia",
    "body_mass",
    "dof_armature",
    "dof_damping",
    "dof_frictionloss",
    "geom_friction",
    "jnt_stiffness",
    "opt.gravity",
)
# Where Brax's own backends keep their copies of MuJoCo's fields.
_IN_BRAX = {
    "actuator_gainprm": "actuator.gain",
    "actuator_gear": "actuator.gear",
    "body_inertia": "link.inertia.i",
    "body_invweight0": "link.invweight",
    "body_ipos": "link.inertia.transform.pos",
    "body_mass": "link.inertia.mass",
    "dof_armature": "dof.armature",
    "dof_damping": "dof.damping",
    "dof_invweight0": "dof.invweight",
    "jnt_stiffness": "dof.stiffness",
    "opt.gravity": "gravity",
}
# Spring and positional raise these to the power of 1 - scale. The ant's scales are 1.
_SCALES = {"link.inertia.mass": "spring_mass_scale", "link.inertia.i": "spring_inertia_scale"}
# By the prefix of a field, the method of `MjModel` that finds its elements by name.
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
    """Says whether a name starts as one of Brax's or MJX's fields does."""
    with quiet_mujoco():
        from brax.base import System

    return name.partition(".")[0] in {field.name for field in dataclasses.fields(System)}


class ModelFields:
    """Computes an episode's fields, and puts them into the model.

    Args:
        model: A `brax.System` or an `mjx.Model`.
        mj_model: The `MjModel` that it was made from.
        backend: Brax's name for the physics.
        names: Those of the factors.
        function: Maps the model and `[env]` keys to a batched model and its `in_axes`.

    Attributes:
        paths: By a factor's name, the model's leaf that it scales.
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
        self.function = function
        self._targets = {name: self._find(name) for name in names}
        self.paths = {name: self._path(field) for name, (field, _) in self._targets.items()}
        is_inertial = any(field in INERTIAL_FIELDS for field, _ in self._targets.values())
        has_solver = backend in ("mjx", "generalized")
        self._constants = ConstantFactors(mj_model) if is_inertial and has_solver else None
        for name, (field, rows) in self._targets.items():
            leaf = self._leaves[self.paths[name]]
            if not np.any(leaf * self._fitted(field, rows, leaf)):
                raise InputError(f"the model's {name} is 0, so a factor would not change it")

    @property
    def params(self) -> dict[str, Any]:
        """Those that give the nominal model."""
        switch = {RANDOMIZATION_FN: False} if self.function else {}
        return dict.fromkeys(self._targets, 1.0) | switch

    def draw(self, key: Key, params: PyTree) -> dict[str, jax.Array]:
        """The leaves that differ from the model's, by path."""
        fields = {}
        if self.function:
            for path, drawn in self._call_function(self.function, key).items():
                nominal = named_leaves(self._model)[path]
                fields[path] = jnp.where(params[RANDOMIZATION_FN], drawn, nominal)
        factors: dict[str, Any] = {}
        for name, (field, rows) in self._targets.items():
            factors[field] = factors.get(field, 1.0) * jnp.where(rows, params[name], 1.0)
        if self._constants:
            factors |= self._constants(factors)
        for field, factor in factors.items():
            path = self._path(field)
            if path not in self._leaves or (field.startswith("stat.") and self._backend != "mjx"):
                continue
            leaf = fields.get(path, self._leaves[path])
            if path in self._unscaled:
                leaf = jnp.where(leaf == 0, 0, leaf ** (1 - self._leaves[_SCALES[path]]))
            fields[path] = (leaf * self._fitted(field, factor, leaf)).astype(leaf.dtype)
        return fields

    def model_with(self, fields: dict[str, jax.Array]) -> Any:
        """The model, with the leaves from `draw`."""
        return replace_leaves(self._model, fields | {_SCALES[path]: 0.0 for path in self._unscaled})

    @property
    def _unscaled(self) -> set[str]:
        """The leaves to hold what the backend computes with, so that a factor acts on that."""
        is_scaled = self._backend in ("spring", "positional")
        return _SCALES.keys() & self.paths.values() if is_scaled else set()

    def _path(self, field: str) -> str:
        return field if self._backend == "mjx" else _IN_BRAX.get(field, field)

    def _find(self, name: str) -> tuple[str, np.ndarray]:
        """The field that a factor scales, and flags of its rows, or one flag for all."""
        if self._backend != "mjx":
            name = {path: field for field, path in _IN_BRAX.items()}.get(name, name)
        if name in self._leaves:
            return name, np.array(True)
        field, _, element = name.partition(".")
        prefix = field.partition("_")[0]
        if field not in self._leaves or prefix not in _ELEMENTS:
            raise unknown_name("field of the model", name, self._leaves, usual=USUAL_FIELDS)
        find = getattr(self._mj_model, _ELEMENTS[prefix])
        count = self._mj_model.njnt if prefix == "dof" else len(self._leaves[field])
        # The command line turns the dashes in a setting's name into underscores.
        elements = [find(index).name.replace("-", "_") for index in range(count)]
        if element.replace("-", "_") not in filter(None, elements):
            raise unknown_name(f"{_ELEMENTS[prefix]} in {field}", element, filter(None, elements))
        rows = np.array(elements) == element.replace("-", "_")
        return field, rows[self._mj_model.dof_jntid] if prefix == "dof" else rows

    def _fitted(self, field: str, factor: Any, leaf: Any) -> Any:
        """A factor for the rows of a MuJoCo field, in a shape that multiplies the model's leaf."""
        if factor.ndim and self._path(field) != field:
            if field.startswith("body_"):
                # Brax has no link for the world, and no weight for rotations.
                factor = factor[1:] if factor.ndim == 1 else factor[1:, 0]
            if field.startswith("jnt_"):
                factor = factor[self._mj_model.dof_jntid]
        return factor.reshape(factor.shape + (1,) * (leaf.ndim - factor.ndim))

    def _call_function(self, function: Callable[..., Any], key: Key) -> dict[str, jax.Array]:
        """The leaves that it changes, for a batch of one."""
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
