"""ONNX translations of the elementwise primitives."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrl.export.graph import Step
from jaxrl.export.onnx.builder import Builder, Shape, Tensor, widened

_ONE = np.float32(1)
_OPERATORS = {
    "abs": "Abs", "add": "Add", "add_any": "Add", "and": "And", "ceil": "Ceil", "cos": "Cos",
    "div": "Div", "eq": "Equal", "erf": "Erf", "exp": "Exp", "floor": "Floor",
    "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "log": "Log",
    "logistic": "Sigmoid", "lt": "Less", "max": "Max", "min": "Min", "mul": "Mul", "neg": "Neg",
    "not": "Not", "or": "Or", "pow": "Pow", "sign": "Sign", "sin": "Sin", "sqrt": "Sqrt",
    "sub": "Sub", "tanh": "Tanh",
}  # fmt: skip
# Primitives built from several nodes. Each rule takes `Builder.node`, and then the inputs.
_COMPOSED: dict[str, Callable[..., str]] = {
    "clamp": lambda node, low, x, high: node("Min", node("Max", x, low), high),
    "erfc": lambda node, x: node("Sub", _ONE, node("Erf", x)),
    "expm1": lambda node, x: node("Sub", node("Exp", x), _ONE),
    "is_finite": lambda node, x: node("Less", node("Abs", x), np.float32(np.inf)),
    "log1p": lambda node, x: node("Log", node("Add", x, _ONE)),
    "log2": lambda node, x: node("Div", node("Log", x), np.float32(np.log(2))),
    "ne": lambda node, x, y: node("Not", node("Equal", x, y)),
    "rem": lambda node, x, y: node("Mod", x, y, fmod=1),
    "rsqrt": lambda node, x: node("Reciprocal", node("Sqrt", x)),
    "square": lambda node, x: node("Mul", x, x),
}
NAMES = (*_OPERATORS, *_COMPOSED, "integer_pow", "select_n")


def translate(builder: Builder, step: Step, inputs: list[Any]) -> Tensor | None:
    """Translates an elementwise step, or returns None if ONNX cannot, as for `and` on integers."""
    shape, dtype = step.outputs[0].shape, widened(step.outputs[0].dtype)
    whole = [each for each in inputs if isinstance(each, Tensor) and each.shape == shape]
    is_aligned = len(whole) == sum(isinstance(each, Tensor) for each in inputs)
    stored = whole[0].stored if is_aligned else shape

    def operand(each: Any) -> Any:
        if isinstance(each, Tensor):
            padded = (1,) * (len(shape) - len(each.shape)) + each.shape
            return builder.shaped(each, stored if is_aligned else padded)
        array = np.broadcast_to(each, shape).reshape(stored).astype(widened(each.dtype))
        return _compact(array) if whole else array

    name = _node(builder, step, [*map(operand, inputs)], inputs[0].dtype, dtype)
    return None if name is None else Tensor(name, dtype, stored, shape)


def _node(builder: Builder, step: Step, operands: list[Any], first: Any, dtype: Any) -> str | None:
    node, name = builder.node, step.name
    if name in ("and", "not", "or", "select_n") and first != np.bool_:
        return None
    if name == "select_n":
        flag, no, yes = operands
        if dtype != np.bool_:
            return node("Where", flag, yes, no)
        return node("Or", node("And", flag, yes), node("And", node("Not", flag), no))
    if name == "integer_pow":
        return node("Pow", *operands, dtype.type(step.params["y"]))
    if name == "max" and dtype.kind == "f" and _is_zero(operands[1]):
        return node("Relu", operands[0])
    if name in _COMPOSED:
        return _COMPOSED[name](node, *operands)
    return node(_OPERATORS[name], *operands)


def _is_zero(operand: Any) -> bool:
    return isinstance(operand, np.ndarray) and operand.size == 1 and not operand.any()


def _compact(array: np.ndarray) -> np.ndarray:
    """The array without repeats that broadcasting restores, such as a bias's over an image."""
    for axis in range(array.ndim):
        if array.size and (array == (first := array.take([0], axis))).all():
            array = first
    shape: Shape = array.shape
    while shape[:1] == (1,):
        shape = shape[1:]
    return array.reshape(shape)
