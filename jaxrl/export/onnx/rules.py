"""Rules that translate primitives into ONNX. A rule returns None for a use it cannot express."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.export.graph import Step
from jaxrl.export.onnx import elementwise, matmul
from jaxrl.export.onnx.builder import Builder, Tensor, widened

_REDUCTIONS = {
    "reduce_and": "ReduceMin", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin",
    "reduce_or": "ReduceMax", "reduce_prod": "ReduceProd", "reduce_sum": "ReduceSum",
}  # fmt: skip
# Primitives that only move elements: of all inputs or, for lookups, of the first by given indices.
_MOVES = (
    "broadcast_in_dim", "concatenate", "pad", "reshape", "rev", "slice", "split", "squeeze",
    "stack", "tile", "unstack",
)  # fmt: skip
_LOOKUPS = ("dynamic_slice", "gather")
# Primitives that take a tensor in its stored dtype, without a cast.
_ANY_DTYPE = (*_MOVES, "convert_element_type", "transpose")
# Primitives whose integer results can overflow their dtype.
_OVERFLOWING = (
    "abs", "add", "convert_element_type", "dot_general", "integer_pow", "mul", "neg", "reduce_prod",
    "reduce_sum", "square", "sub",
)  # fmt: skip


def translate(builder: Builder, step: Step, inputs: list[Any]) -> list[Tensor]:
    """Adds the nodes of one step, whose inputs are tensors and constants."""
    dtypes = {widened(each.dtype).name for each in step.outputs}
    if others := dtypes - {"bool", "float32", "int32"}:
        raise InputError(f"ONNX export cannot express {others.pop()}, in which the policy computes")
    if step.name not in _ANY_DTYPE:
        inputs = [
            builder.cast(each, widened(traced.dtype)) if isinstance(each, Tensor) else each
            for each, traced in zip(inputs, step.inputs, strict=True)
        ]
    result = _RULES[step.name](builder, step, inputs) if step.name in _RULES else None
    if result is None:
        where = f" (in {step.within[0]})" if step.within else ""
        raise InputError(
            f"ONNX export cannot express the policy's operation {step.name}{where}; distil it "
            "with jaxrl.control.distill"
        )
    if isinstance(result, list):
        return result
    return [_wrapped(builder, step, result)]


def _wrapped(builder: Builder, step: Step, tensor: Tensor) -> Tensor:
    """Emulates JAX's overflow for integers of 8 and 16 bits, which are computed as int32."""
    dtype = np.dtype(step.outputs[0].dtype)
    if not (dtype.kind in "iu" and dtype.itemsize < 4 and step.name in _OVERFLOWING):
        return tensor
    lowest = np.int32(np.iinfo(dtype).min)
    if step.inputs[0].dtype.kind == "f":
        # A conversion from floats saturates, and all else wraps around.
        at_least = builder.node("Max", tensor.name, lowest)
        name = builder.node("Min", at_least, np.int32(np.iinfo(dtype).max))
        return dataclasses.replace(tensor, name=name)
    above_lowest = builder.node("Sub", tensor.name, lowest)
    remainder = builder.node("Mod", above_lowest, np.int32(256**dtype.itemsize))
    return dataclasses.replace(tensor, name=builder.node("Add", remainder, lowest))


def _result(step: Step, name: str, stored: Sequence[int] | None = None) -> Tensor:
    shape, dtype = step.outputs[0].shape, widened(step.outputs[0].dtype)
    return Tensor(name, dtype, shape if stored is None else tuple(stored), shape)


def _move(builder: Builder, step: Step, inputs: list[Any]) -> list[Tensor] | None:
    """Translates a data movement into a Gather, by running the primitive on element indices."""
    data, indices = (inputs[:1], inputs[1:]) if step.name in _LOOKUPS else (inputs, [])
    if any(isinstance(each, Tensor) for each in indices):
        return _embed(builder, step, *inputs) if step.name == "gather" else None
    ends = np.cumsum([math.prod(each.shape) for each in data])
    places = np.split(np.arange(ends[-1], dtype=np.int32), ends[:-1])
    moved = step.evaluate(
        *(x.reshape(y.shape) for x, y in zip(places, data, strict=True)), *indices
    )
    like = next(each for each in data if isinstance(each, Tensor))
    pool = like
    if len(data) > 1:
        parts = [x if isinstance(x, Tensor) else builder.repeated(x, like) for x in data]
        if len({part.dtype for part in parts}) > 1:
            parts = [builder.cast(part, widened(step.outputs[0].dtype)) for part in parts]
        name = builder.node("Concat", *map(builder.flat, parts), axis=1)
        pool = Tensor(name, parts[0].dtype, (int(ends[-1]),), (int(ends[-1]),))
    results = []
    for index, chosen in enumerate(np.asarray(each, np.int64).ravel() for each in moved):
        if (chosen < 0).any():
            return None
        if np.array_equal(chosen, np.arange(ends[-1])):
            results.append(pool.viewed(step.outputs[index].shape))
        else:
            name = builder.node("Gather", builder.flat(pool), chosen, axis=1)
            results.append(Tensor(name, pool.dtype, chosen.shape, step.outputs[index].shape))
    return results


def _embed(builder: Builder, step: Step, table: Any, rows: Tensor) -> list[Tensor] | None:
    """Translates a lookup of whole rows in a constant table, as in `nn.Embed`."""
    numbers, leading = step.params["dimension_numbers"], rows.shape[:-1]
    if isinstance(table, Tensor) or not (
        numbers.start_index_map == numbers.collapsed_slice_dims == (0,)
        and step.params["slice_sizes"][1:] == table.shape[1:]
        and numbers.offset_dims == tuple(range(len(leading), len(leading) + table.ndim - 1))
    ):
        return None
    table = table.astype(widened(table.dtype))
    return [_result(step, builder.node("Gather", table, builder.shaped(rows, leading), axis=0))]


def _convolve(builder: Builder, step: Step, inputs: list[Any]) -> Tensor | None:
    (image, kernel), params = inputs, step.params
    if isinstance(kernel, Tensor) or max(*params["lhs_dilation"], params["batch_group_count"]) > 1:
        return None
    image_order, kernel_order, order = params["dimension_numbers"]
    image = builder.transposed(image, image_order)
    # Reshaping to one image's shape folds the images of an observation into the batch.
    name = builder.node(
        "Conv",
        builder.shaped(image, image.shape[1:]),
        kernel.transpose(kernel_order),
        strides=params["window_strides"],
        pads=np.transpose(params["padding"]).ravel().tolist(),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    shape = tuple(step.outputs[0].shape[axis] for axis in order)
    result = Tensor(name, image.dtype, shape[1:], shape)
    if shape[0] > 1:
        result = Tensor(builder.shaped(result), image.dtype, shape, shape)
    return builder.transposed(result, np.argsort(order).tolist())


def _pool(builder: Builder, step: Step, inputs: list[Any]) -> Tensor | None:
    params, (image,) = step.params, inputs
    sizes, strides, pads = (
        np.array(params[x]) for x in ("window_dimensions", "window_strides", "padding")
    )
    is_side = (sizes > 1) | (strides > 1) | pads.any(axis=1)
    if max(*params["base_dilation"], *params["window_dilation"]) > 1 or not 0 < is_side.sum() < 4:
        return None
    order, others = np.argsort(is_side, kind="stable").tolist(), int((~is_side).sum())
    image = builder.transposed(image, order)
    planes = builder.shaped(image, [math.prod(image.shape[:others]), *image.shape[others:]])
    window = {
        "kernel_shape": sizes[is_side].tolist(),
        "strides": strides[is_side].tolist(),
        "pads": pads[is_side].T.ravel().tolist(),
    }
    if step.name == "reduce_window_max":
        name = builder.node("MaxPool", planes, **window)
    else:
        mean = builder.node("AveragePool", planes, count_include_pad=1, **window)
        name = builder.node("Mul", mean, np.float32(sizes.prod()))
    shape = tuple(step.outputs[0].shape[axis] for axis in order)
    pooled = Tensor(name, image.dtype, (math.prod(shape[:others]), *shape[others:]), shape)
    return builder.transposed(pooled, np.argsort(order).tolist())


def _reduce(builder: Builder, step: Step, inputs: list[Any]) -> Tensor | None:
    (tensor,), axes = inputs, np.int64(step.params["axes"]) + 1
    is_logical = step.name in ("reduce_and", "reduce_or")
    if is_logical and tensor.dtype != np.bool_:
        return None
    numbers = builder.cast(tensor, np.int32) if tensor.dtype == np.bool_ else tensor
    name = builder.node(
        _REDUCTIONS[step.name], builder.shaped(numbers), axes, keepdims=0, noop_with_empty_axes=1
    )
    shape = step.outputs[0].shape
    return builder.cast(Tensor(name, numbers.dtype, shape, shape), tensor.dtype)


def _choose(builder: Builder, step: Step, inputs: list[Any]) -> Tensor:
    (tensor,), (axis,), shape = inputs, step.params["axes"], step.outputs[0].shape
    numbers = builder.shaped(builder.cast(tensor, np.int32) if tensor.dtype == np.bool_ else tensor)
    operator = "ArgMax" if step.name == "argmax" else "ArgMin"
    name = builder.node(operator, numbers, axis=axis + 1, keepdims=0)
    return builder.cast(Tensor(name, np.dtype(np.int64), shape, shape), np.int32)


def _convert(builder: Builder, step: Step, inputs: list[Any]) -> Tensor:
    return builder.cast(inputs[0], widened(step.outputs[0].dtype))


def _transpose(builder: Builder, step: Step, inputs: list[Any]) -> Tensor:
    return builder.transposed(inputs[0], step.params["permutation"])


_RULES: dict[str, Callable[[Builder, Step, list[Any]], Tensor | list[Tensor] | None]] = {
    **dict.fromkeys(elementwise.NAMES, elementwise.translate),
    **dict.fromkeys((*_MOVES, *_LOOKUPS), _move),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(("argmax", "argmin"), _choose),
    **dict.fromkeys(("reduce_window_max", "reduce_window_sum"), _pool),
    "conv_general_dilated": _convolve,
    "convert_element_type": _convert,
    "dot_general": matmul.translate,
    "transpose": _transpose,
}
