"""Collects ONNX nodes on tensors that have a free batch axis before one observation's shape."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Tensor:
    """An array of `shape` for each observation, which ONNX holds as `[batch, *stored]`.

    Reshapes are deferred until a node needs them, so a dense network is only MatMul, Add and
    activations, which is all that most verifiers read. Casts are deferred too: `dtype` is the ONNX
    tensor's, which for a uint8 image is float32.
    """

    name: str
    dtype: np.dtype
    stored: Shape
    shape: Shape

    def viewed(self, shape: Sequence[int]) -> "Tensor":
        """A view of the tensor in another shape, which adds no node."""
        return dataclasses.replace(self, shape=tuple(shape))


def widened(dtype: Any) -> np.dtype:
    """`dtype`, with any integer type as int32, since runtimes lack many operators for others."""
    return np.dtype(np.int32 if np.dtype(dtype).kind in "iu" else dtype)


def element_type(dtype: Any) -> int:
    """ONNX's code for a dtype."""
    return int(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class Builder:
    """The nodes and constants of a graph."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node on names and constants, and returns its output's name."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = f"/{operator}_{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(operator, names, [output], output, **attributes))
        return output

    def shaped(self, tensor: Tensor, shape: Sequence[int] | None = None) -> str:
        """The name of the tensor as `[batch, *shape]`, by default in its own shape."""
        shape = tensor.shape if shape is None else tuple(shape)
        if tensor.stored == shape:
            return tensor.name
        return self.node("Reshape", tensor.name, np.array([-1, *shape], np.int64))

    def flat(self, tensor: Tensor) -> str:
        """The name of the tensor as `[batch, size]`."""
        return self.shaped(tensor, [math.prod(tensor.shape)])

    def cast(self, tensor: Tensor, dtype: Any) -> Tensor:
        """The tensor in another dtype."""
        if tensor.dtype == dtype:
            return tensor
        dtypes = {tensor.dtype, np.dtype(dtype)}
        if np.dtype(np.uint8) in dtypes and np.dtype(np.float32) not in dtypes:
            # TensorRT converts uint8 from and to floats only.
            tensor = self.cast(tensor, np.float32)
        name = self.node("Cast", tensor.name, to=element_type(dtype))
        return dataclasses.replace(tensor, name=name, dtype=np.dtype(dtype))

    def transposed(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        """The tensor with its axes in another order."""
        shape = tuple(tensor.shape[axis] for axis in order)
        long = [int(axis) for axis in order if tensor.shape[axis] != 1]
        if long == sorted(long):
            return tensor.viewed(shape)
        squeezed = self.shaped(tensor, [tensor.shape[axis] for axis in sorted(long)])
        name = self.node(
            "Transpose", squeezed, perm=[0, *(sorted(long).index(x) + 1 for x in long)]
        )
        return Tensor(name, tensor.dtype, tuple(tensor.shape[axis] for axis in long), shape)

    def repeated(self, array: np.ndarray, like: Tensor) -> Tensor:
        """A constant, once for each row of `like`."""
        dtype = widened(array.dtype)
        name = self.expanded(array.ravel().astype(dtype), array.size, like)
        return Tensor(name, dtype, (array.size,), array.shape)

    def expanded(self, rows: str | np.ndarray, size: int, like: Tensor) -> str:
        """The name of `rows` broadcast to `[batch, size]`, with the batch of `like`."""
        batch = self.node("Shape", like.name, end=1)
        sizes = self.node("Concat", batch, np.array([size], np.int64), axis=0)
        return self.node("Expand", rows, sizes)

    def _constant(self, array: Any) -> str:
        name = f"/constant_{len(self.constants)}"
        self.constants.append(onnx.numpy_helper.from_array(np.asarray(array), name))
        return name
