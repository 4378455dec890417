"""Any `dot_general` as one MatMul, since verifiers such as Marabou read no Einsum."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl.export.graph import Step
from jaxrl.export.onnx.builder import Builder, Shape, Tensor, widened


class _Operand(NamedTuple):
    """A tensor or a constant, and its axes by their role in the matmul."""

    array: Any
    shared: Sequence[int]
    free: Sequence[int]
    summed: Sequence[int]

    def shape(self, axes: Sequence[int]) -> Shape:
        return tuple(self.array.shape[axis] for axis in axes)

    def size(self, axes: Sequence[int]) -> int:
        return math.prod(self.shape(axes))


def translate(builder: Builder, step: Step, inputs: list[Any]) -> Tensor | None:
    """Translates a `dot_general`, or returns None for booleans, which MatMul does not take."""
    dtype = widened(step.outputs[0].dtype)
    if dtype == np.bool_:
        return None
    operands = []
    for array, summed, shared in zip(inputs, *step.params["dimension_numbers"], strict=True):
        free = [axis for axis in range(len(array.shape)) if axis not in (*summed, *shared)]
        cast = builder.cast(array, dtype) if isinstance(array, Tensor) else array.astype(dtype)
        operands.append(_Operand(cast, shared, free, summed))
    left, right = operands
    if left.shared or all(isinstance(each, Tensor) for each in inputs):
        first = _merged(builder, left, left.shared, left.free, left.summed)
        second = _merged(builder, right, right.shared, right.summed, right.free)
        stored = (left.size(left.shared), left.size(left.free), right.size(right.free))
        return Tensor(builder.node("MatMul", first, second), dtype, stored, step.outputs[0].shape)
    if isinstance(left.array, Tensor):
        return _dense(builder, left, right)
    # With the kernel on the right, its free axes come last, and must move to the front.
    swapped = _dense(builder, right, left)
    order = np.roll(np.arange(len(swapped.shape)), len(left.free))
    return builder.transposed(swapped, order.tolist())


def _dense(builder: Builder, x: _Operand, kernel: _Operand) -> Tensor:
    """Computes x @ kernel. A vector stays `[batch, features]`, so that it needs no Reshape."""
    groups = [x.free, x.summed] if x.size(x.free) > 1 else [[*x.free, *x.summed]]
    first = _merged(builder, x, *groups)
    second = _merged(builder, kernel, kernel.summed, kernel.free)
    stored = (*map(x.size, groups[:-1]), kernel.size(kernel.free))
    shape = (*x.shape(x.free), *kernel.shape(kernel.free))
    return Tensor(builder.node("MatMul", first, second), x.array.dtype, stored, shape)


def _merged(builder: Builder, operand: _Operand, *groups: Sequence[int]) -> Any:
    """A node's input that has one axis for each group of the operand's axes."""
    order = [axis for group in groups for axis in group]
    shape = [operand.size(group) for group in groups]
    if isinstance(operand.array, Tensor):
        return builder.shaped(builder.transposed(operand.array, order), shape)
    return operand.array.transpose(order).reshape(shape)
