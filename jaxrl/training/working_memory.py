"""Estimates the memory that a traced function needs beside its arguments, without compiling it."""

import math
from typing import Any

import jax
from jax.extend.core import Jaxpr, Var, jaxprs_in_params

from jaxrl.core.types import PyTree

# XLA stores the operands and results of these. It may fuse any other array away, so those do not
# count: the estimate errs low, since a run that would fit must not be refused.
_UNFUSED = ("dot_general", "conv_general_dilated", "sort", "scan")
# Of these, only the results.
_LOOKUPS = ("gather",)


def tree_bytes(tree: PyTree) -> int:
    """Those of all arrays, or of their shapes."""
    return sum(_bytes(leaf) for leaf in jax.tree.leaves(tree))


def peak_bytes(jaxpr: Jaxpr) -> int:
    """The most bytes that are stored and still needed at any one equation."""
    stored: set[Var] = set()
    last_use: dict[Var, int] = {}
    for index, equation in enumerate(jaxpr.eqns):
        operands = [var for var in equation.invars if isinstance(var, Var)]
        last_use |= dict.fromkeys([*operands, *equation.outvars], index)
        if equation.primitive.name in _UNFUSED:
            stored.update(operands, equation.outvars)
        elif equation.primitive.name in _LOOKUPS:
            stored.update(equation.outvars)

    peak = 0
    live: dict[Var, int] = {}
    for index, equation in enumerate(jaxpr.eqns):
        inner = max(map(peak_bytes, jaxprs_in_params(equation.params)), default=0)
        results = {var: _bytes(var.aval) for var in equation.outvars if var in stored}
        peak = max(peak, sum(live.values()) + max(inner, sum(results.values())))
        live = {var: size for var, size in (live | results).items() if last_use[var] > index}
    return peak


def _bytes(array: Any) -> int:
    return int(math.prod(array.shape) * array.dtype.itemsize)
