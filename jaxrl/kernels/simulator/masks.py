"""Multiplication by a boolean mask, which XLA rewrites as a select.

Programs rely on that: `log(x) * (x > 0)` is 0 for a negative `x`, and not NaN. XLA matches whole
arrays, so a broadcast, sliced or scaled mask multiplies as ordinary floats, in XLA and here.
"""

import operator

import numpy as np

from jaxrl.kernels.simulator.graph import BOOL, FLOAT, Array, Graph, each, where


def convert(graph: Graph, array: Array, dtype: str) -> Array:
    """Casts the array to `dtype`. A cast from booleans to floats is recorded as a mask."""
    if not array.size or array.flat[0].dtype == dtype:
        return array
    result = each(lambda x: x.to(dtype), array)
    if array.flat[0].dtype == BOOL and dtype == FLOAT:
        # The result is kept so that no other array gets its `id`.
        graph.masks[id(result)] = array, result
    return result


def multiply(graph: Graph, left: Array, right: Array) -> Array:
    """The elementwise product, which is 0 wherever a mask is false."""
    shape = np.broadcast_shapes(left.shape, right.shape)
    for values, mask in (left, right), (right, left):
        if id(mask) not in graph.masks or mask.shape != shape:
            continue
        if all(value.value == 1 for value in values.flat):
            return mask
        flags, _ = graph.masks[id(mask)]
        return each(lambda flag, value: where(flag, value, 0), flags, values)
    return each(operator.mul, left, right)
