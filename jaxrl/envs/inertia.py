"""How the constants that MuJoCo derives from masses change with them, as in `mj_setConst`.

They set how soft contacts and limits are. Left as they were, a heavier robot would sink deeper
into the floor than it does in MuJoCo.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

INERTIAL_FIELDS = ("body_mass", "body_inertia", "body_ipos", "dof_armature")


class ConstantFactors:
    """Maps factors on the rows of the `INERTIAL_FIELDS` to factors on the derived fields."""

    def __init__(self, mj_model: Any) -> None:
        import mujoco

        self._model = mj_model
        data = mujoco.MjData(mj_model)
        mujoco.mj_fwdPosition(mj_model, data)
        # The Jacobians of each body's origin at `qpos0`, `[body, 3, dof]`.
        self._linear, self._angular = np.zeros((2, mj_model.nbody, 3, mj_model.nv))
        for body in range(mj_model.nbody):
            mujoco.mj_jacBody(mj_model, data, self._linear[body], self._angular[body], body)
        self._frames = data.xmat.reshape(-1, 3, 3).copy()
        self._principal = np.einsum("bxa,bxd->bad", data.ximat.reshape(-1, 3, 3), self._angular)
        self._tendons = np.zeros((mj_model.ntendon, mj_model.nv))
        if mj_model.ntendon:
            layout = mj_model.ten_J_rownnz, mj_model.ten_J_rowadr, mj_model.ten_J_colind
            mujoco.mju_sparse2dense(self._tendons, data.ten_J, *layout)
        self._subtrees = _subtrees(mj_model.body_parentid)
        self._averaging = _averaging(mj_model)
        self._nominal = self._constants({}, np)

    def __call__(self, factors: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """Ratios, so that MuJoCo's special cases carry over from the model's own constants."""
        return {
            name: jnp.where(nominal > 0, value / np.where(nominal > 0, nominal, 1), 1.0)
            for name, value in self._constants(factors, jnp).items()
            if (nominal := self._nominal[name]).size
        }

    def _constants(self, factors: Mapping[str, Any], xp: Any) -> dict[str, Any]:
        mass, inertia, centre, armature = (
            (getattr(self._model, name).T * factors.get(name, 1.0)).T for name in INERTIAL_FIELDS
        )
        offset = xp.einsum("bxa,ba->bx", self._frames, centre)
        linear = self._linear + xp.cross(self._angular, offset[:, :, None], axis=1)
        matrix = (
            xp.einsum("b,bxd,bxe->de", mass, linear, linear)
            + xp.einsum("ba,bad,bae->de", inertia, self._principal, self._principal)
            + xp.diag(armature)
        )
        inverse = xp.linalg.inv(matrix)

        def weight(jacobian: Any) -> Any:
            return ((jacobian @ inverse) * jacobian).sum(axis=-1)

        of_bodies = [weight(jacobian).mean(axis=1) for jacobian in (linear, self._angular)]
        return {
            "body_subtreemass": self._subtrees @ mass,
            "body_invweight0": xp.stack(of_bodies, axis=1),
            "dof_invweight0": self._averaging @ xp.diagonal(inverse),
            "tendon_invweight0": weight(self._tendons),
            "stat.meaninertia": xp.diagonal(matrix).mean(),
        }


def _subtrees(parents: np.ndarray) -> np.ndarray:
    """`[body, body]`: whether the second is the first or lies below it."""
    below = np.eye(len(parents))
    for body in range(len(parents) - 1, 0, -1):
        below[parents[body]] += below[body]
    return below


def _averaging(mj_model: Any) -> np.ndarray:
    """`[dof, dof]`: averages over a ball joint, and over each half of a free joint."""
    joint = mj_model.dof_jntid
    half = (np.arange(mj_model.nv) - mj_model.jnt_dofadr[joint]) // 3
    together = (joint[:, None] == joint) & (half[:, None] == half)
    return np.asarray(together / together.sum(axis=1, keepdims=True))
