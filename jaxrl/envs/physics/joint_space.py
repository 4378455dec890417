"""The sparsity that a kinematic tree gives to Jacobians and to the mass matrix."""

from typing import Any

import jax
import numpy as np


def moves(model: Any) -> np.ndarray:
    """`[body, dof]`, with 1 where the degree of freedom moves the body."""
    flags: np.ndarray = np.eye(model.nbody, dtype=np.float32)[:, model.dof_bodyid]
    for body in range(1, model.nbody):
        flags[body] += flags[model.body_parentid[body]]
    return flags


def solve_symmetric(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """Solves by Cholesky's method, from the upper triangle.

    From the leaves to the root, a tree's zeros stay zeros.
    """
    factor = jax.lax.linalg.cholesky(matrix[::-1, ::-1], symmetrize_input=False)
    return jax.scipy.linalg.cho_solve((factor, True), vector[::-1])[::-1]
