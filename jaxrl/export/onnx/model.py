"""A whole ONNX model of a policy."""

import functools
from typing import Any

import jax
import numpy as np
import onnx

from jaxrl.core.errors import InputError
from jaxrl.core.spaces import zeros
from jaxrl.export.dense import DenseController
from jaxrl.export.graph import Graph
from jaxrl.export.onnx.builder import Builder, Tensor, element_type, widened
from jaxrl.export.onnx.rules import translate
from jaxrl.export.policies import env_action, seen_space, single_policy

# The oldest that have all the operators in use, so that runtimes since 2023 load the file.
_OPSET, _IR_VERSION = 18, 8
_OUTPUT = "action"


def as_model(source: Any) -> onnx.ModelProto:
    """From a run, a policy or a `DenseController`.

    Its input is `obs`, or each part of a dict under its name. Its output is `action`. All have a
    free first axis, `batch`.
    """
    function: Any
    if isinstance(source, DenseController):
        function, example = source, np.zeros(source.shape[0], np.float32)
    else:
        policy = single_policy(source)
        function, example = (
            functools.partial(env_action, policy),
            zeros(seen_space(policy.state.spec)),
        )
    graph, builder = Graph(function, [example]), Builder()
    paths = (path for path, _ in jax.tree.leaves_with_path(example))
    names = [jax.tree_util.keystr(path, simple=True, separator=".") or "obs" for path in paths]
    if len({*names, _OUTPUT}) <= len(names):
        names = [f"obs.{index}.{name}" for index, name in enumerate(names)]
    inputs = [
        Tensor(name, np.dtype(value.dtype), value.shape, value.shape)
        for name, value in zip(names, graph.inputs, strict=True)
    ]
    result = graph.run(
        [builder.cast(each, widened(each.dtype)) for each in inputs],
        functools.partial(translate, builder),
    )
    if not isinstance(result, Tensor):
        raise InputError("the policy ignores its observations, so there is nothing to export")
    result = builder.cast(result, graph.output.dtype)
    if (last := builder.shaped(result)) != builder.nodes[-1].output[0]:
        builder.node("Identity", last)
    builder.nodes[-1].output[0] = _OUTPUT
    content = onnx.helper.make_graph(
        builder.nodes,
        "policy",
        [_declared(each.name, each) for each in inputs],
        [_declared(_OUTPUT, result)],
        builder.constants,
    )
    opsets = [onnx.helper.make_opsetid("", _OPSET)]
    model = onnx.helper.make_model(
        content, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="jaxrl"
    )
    onnx.checker.check_model(model, full_check=True)
    return model


def _declared(name: str, tensor: Tensor) -> onnx.ValueInfoProto:
    shape: list[str | int] = ["batch", *tensor.shape]
    return onnx.helper.make_tensor_value_info(name, element_type(tensor.dtype), shape)
