"""Sums, matmuls and decompositions of arrays of nodes. Constant zeros cost nothing."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl.kernels.simulator import indexing, maths
from jaxrl.kernels.simulator.graph import (
    BOOL,
    FLOAT,
    INT,
    Array,
    Graph,
    Node,
    array_of,
    equal,
    where,
)

# A matmul with this many multiplications is a loop, unless it is narrow or mostly zeros.
_LOOP_FROM = 1000
_NARROWEST_LOOP = 6
_SPARSEST_LOOP = 0.3


def total(terms: Sequence[Node], zero: Node) -> Node:
    """The sum of the terms. A long sum is split in halves, so that its additions can overlap."""
    terms = [term for term in terms if not term.is_zero]
    if len(terms) > 12:
        half = len(terms) // 2
        return total(terms[:half], zero) + total(terms[half:], zero)
    return functools.reduce(operator.add, terms) if terms else zero


def dot_general(left: Array, right: Array, dimension_numbers: Any, zero: Node) -> Array:
    """XLA's `dot_general`, with the result as `[batch, left's free axes, right's free axes]`."""
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    left = _as_rows(left, left_batch, left_summed)
    right = _as_rows(right, right_batch, right_summed)
    products = [_matmul(a, b.T, zero) for a, b in zip(left, right, strict=True)]
    return np.stack(products)


def cholesky(matrix: Array) -> Array:
    """The lower Cholesky factor, read from the lower triangle. NaN unless positive definite."""
    size = len(matrix)
    zero = matrix[0, 0].like(0)
    factor = np.full((size, size), zero)
    is_definite = zero.graph.constant(True, BOOL)
    for j in range(size):
        pivot = matrix[j, j] - _dot(factor[j, :j], factor[j, :j], zero)
        factor[j, j] = maths.sqrt(pivot)
        is_definite = is_definite & (pivot > 0)
        inverse = 1 / factor[j, j]
        for i in range(j + 1, size):
            factor[i, j] = (matrix[i, j] - _dot(factor[i, :j], factor[j, :j], zero)) * inverse
    for place in zip(*np.tril_indices(size), strict=True):
        # A constant zero stays constant, which keeps the solves sparse.
        if not factor[place].is_zero or is_definite.value is False:
            factor[place] = where(is_definite, factor[place], math.nan)
    return factor


def triangular_solve(
    matrix: Array,
    targets: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
    **_: Any,
) -> Array:
    """Solves `matrix @ x = targets`, or `x @ matrix = targets`, by substitution."""
    if transpose_a == left_side:
        matrix = matrix.T
        lower = not lower
    solution = targets.copy() if left_side else targets.T.copy()
    zero = matrix[0, 0].like(0)
    size = len(matrix)
    for i in range(size) if lower else reversed(range(size)):
        solved = slice(0, i) if lower else slice(size - 1, i, -1)
        inverse = zero.like(1) if unit_diagonal else 1 / matrix[i, i]
        for column in solution.T:
            column[i] = (column[i] - _dot(matrix[i, solved], column[solved], zero)) * inverse
    return solution if left_side else solution.T


def lu(matrix: Array) -> list[Array]:
    """LU with partial pivoting: both factors in one matrix, the pivots, and the permutation."""
    graph: Graph = matrix[0, 0].graph
    height, width = matrix.shape
    # The permutation is a last column, so that it is swapped with the rows.
    rows = np.column_stack([matrix, graph.constants(range(height), INT)])
    pivots = []
    for j in range(min(height, width)):
        pivot = indexing.arg_best(list(abs(rows[j:, j])), operator.gt) + j
        pivots.append(pivot)
        old = rows[j].copy()
        for i in range(j + 1, height):
            rows[j] = indexing.select(equal(pivot, i), rows[i], rows[j])
            rows[i] = indexing.select(equal(pivot, i), old, rows[i])
        rows[j + 1 :, j] *= where(equal(rows[j, j], 0), 1, 1 / rows[j, j])
        rows[j + 1 :, j + 1 : width] -= np.outer(rows[j + 1 :, j], rows[j, j + 1 : width])
    return [rows[:, :width], array_of(pivots, [len(pivots)]), rows[:, width]]


def _as_rows(array: Array, batch: Sequence[int], summed: Sequence[int]) -> Array:
    """The array transposed and reshaped to `[batch, other, summed]`."""
    other = [axis for axis in range(array.ndim) if axis not in (*batch, *summed)]
    shape = [math.prod(array.shape[axis] for axis in axes) for axes in (batch, other, summed)]
    return array.transpose([*batch, *other, *summed]).reshape(shape)


def _dot(left: Any, right: Any, zero: Node) -> Node:
    pairs = zip(left, right, strict=True)
    return total([a * b for a, b in pairs if not (a.is_zero or b.is_zero)], zero)


def _matmul(left: Array, right: Array, zero: Node) -> Array:
    if zero.dtype == FLOAT and _is_worth_a_loop(left, right):
        return zero.graph.matmul(left, right)
    columns = right.T.tolist()
    sums = [_dot(row, column, zero) for row in left.tolist() for column in columns]
    return array_of(sums, (len(left), len(columns)))


def _is_worth_a_loop(left: Array, right: Array) -> bool:
    dense = left.size * right.shape[1]
    if dense < _LOOP_FROM or min(*left.shape, *right.shape) < _NARROWEST_LOOP:
        return False
    is_used = np.vectorize(lambda node: not node.is_zero, otypes=[int])
    needed = int(is_used(left).sum(axis=0) @ is_used(right).sum(axis=1))
    return needed >= max(_LOOP_FROM, _SPARSEST_LOOP * dense)
