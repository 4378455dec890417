"""A whole ONNX model of a policy."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx

from jaxrl.core.errors import InputError
from jaxrl.core.spaces import zeros
from jaxrl.core.types import PyTree
from jaxrl.export.dense import DenseController
from jaxrl.export.graph import Graph
from jaxrl.export.onnx.builder import Builder, Tensor, element_type, widened
from jaxrl.export.onnx.rules import translate
from jaxrl.export.policies import RecurrentStep, env_action, exported_policy, remembers, seen_space
from jaxrl.ops.trees import named_leaves

# The oldest versions with all the operators in use, so that runtimes since 2023 load the file.
_OPSET, _IR_VERSION = 18, 8
_OUTPUT = "action"
_ACTING = "acting"
_HIDDEN, _NEXT_HIDDEN = "hidden_state", "next_hidden_state"
_ACTIVATIONS = {"ReLU": jax.nn.relu, "tanh": jnp.tanh, "sigmoid": jax.nn.sigmoid}


def as_model(source: Any) -> onnx.ModelProto:
    """Builds the ONNX model of a run, a policy or a `DenseController`.

    Its input is `obs`, or each part of a dict under its name. Its output is `action`, or for
    several agents `action.NAME`. All have a dynamic first axis, `batch`. Agents who see each
    other's observations also have the optional input `acting`. A recurrent policy also takes
    `hidden_state`, which is zeros at an episode's start, and returns `next_hidden_state`.
    """
    graph, example, is_recurrent = _trace(source)
    builder = Builder()
    wanted = named_leaves(graph.shapes)
    names = [name or "obs" for name in _paths(example)]
    further = [_HIDDEN] if is_recurrent else []
    if len({*names, *further, *wanted}) < len(names) + len(further) + len(wanted):
        names = [f"obs.{index}.{name}" for index, name in enumerate(names)]
    names += further
    inputs = [
        Tensor(name, np.dtype(value.dtype), value.shape, value.shape)
        for name, value in zip(names, graph.inputs[: len(names)], strict=True)
    ]
    declared = [_declared(each.name, each) for each in inputs]
    held = [builder.cast(each, _held_as(each.dtype)) for each in inputs]
    if len(graph.inputs) > len(inputs):
        acting, declaration = _acting_input(builder, graph.inputs[-1].shape[0], inputs[0])
        held.append(acting)
        declared.append(declaration)
    results = jax.tree.leaves(graph.run(held, functools.partial(translate, builder)))
    if not any(isinstance(result, Tensor) for result in results):
        raise InputError("the policy ignores its observations, so there is nothing to export")
    outputs = []
    for (name, like), result in zip(wanted.items(), results, strict=True):
        tensor = result if isinstance(result, Tensor) else builder.repeated(result, inputs[0])
        tensor = builder.cast(tensor, like.dtype)
        last = builder.shaped(tensor)
        # If other nodes may read the last node's output, an Identity takes the output name instead.
        if len(wanted) > 1 or last != builder.nodes[-1].output[0]:
            builder.node("Identity", last)
        builder.nodes[-1].output[0] = name
        outputs.append(_declared(name, tensor))
    content = onnx.helper.make_graph(builder.nodes, "policy", declared, outputs, builder.constants)
    opsets = [onnx.helper.make_opsetid("", _OPSET)]
    model = onnx.helper.make_model(
        content, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="jaxrl"
    )
    onnx.checker.check_model(model, full_check=True)
    return model


def _trace(source: Any) -> tuple[Graph, PyTree, bool]:
    """The graph with named outputs, an example observation, and whether the policy is recurrent."""
    if isinstance(source, DenseController):
        example = np.zeros(source.shape[0], np.float32)
        return Graph(lambda obs: {_OUTPUT: _dense_action(source, obs)}, [example]), example, False
    policy = exported_policy(source)
    examples = [zeros(seen_space(policy.state.spec))]
    step = RecurrentStep(policy) if remembers(policy) else None
    if step is not None:
        examples.append(np.zeros(step.size, np.float32))
    elif getattr(policy.agent, "joint_observations", False):
        examples.append(np.ones(len(policy.state.spec.agents), bool))

    def outputs(*inputs: PyTree) -> dict[str, PyTree]:
        if step is None:
            return {_OUTPUT: env_action(policy, *inputs)}
        return dict(zip((_OUTPUT, _NEXT_HIDDEN), step(*inputs), strict=True))

    graph = Graph(outputs, examples)
    if any(each.name == "scan" for each in graph.steps):
        # Without jit, loops such as an LSTM's unroll. The `partial` avoids JAX's cached trace.
        with jax.disable_jit():
            graph = Graph(functools.partial(outputs), examples)
    return graph, examples[0], step is not None


def _held_as(dtype: np.dtype) -> np.dtype:
    """The dtype that an input is cast to before any other node."""
    if dtype == np.uint8:
        # TensorRT takes uint8 only to cast it to floats, which hold every byte exactly.
        return np.dtype(np.float32)
    # int32 does not hold every uint32.
    return dtype if dtype == np.uint32 else widened(dtype)


def _acting_input(
    builder: Builder, agents: int, like: Tensor
) -> tuple[Tensor, onnx.ValueInfoProto]:
    """Declares the `[batch, agent]` input `acting`, whose default is that all agents act."""
    builder.constants.append(onnx.numpy_helper.from_array(np.ones((1, agents), bool), _ACTING))
    declared = onnx.helper.make_tensor_value_info(_ACTING, element_type(bool), [None, agents])
    name = builder.expanded(_ACTING, agents, like)
    return Tensor(name, np.dtype(bool), (agents,), (agents,)), declared


def _dense_action(controller: DenseController, x: jax.Array) -> jax.Array:
    """The controller's function, in the operators that Marabou reads correctly."""
    layers = zip(controller.kernels, controller.biases, controller.activations, strict=True)
    for kernel, bias, activation in layers:
        x = x @ kernel.astype(np.float32) + bias.astype(np.float32)
        if activation != "Affine":
            x = _ACTIVATIONS[activation](x)
    # Marabou 2.0 gets the sign of Sub wrong, and keeps the bounds of a Tanh after an Add to it.
    return x * controller.scale + -controller.offset * controller.scale


def _paths(tree: PyTree) -> list[str]:
    paths = (path for path, _ in jax.tree.leaves_with_path(tree))
    return [jax.tree_util.keystr(path, simple=True, separator=".") for path in paths]


def _declared(name: str, tensor: Tensor) -> onnx.ValueInfoProto:
    shape: list[str | int] = ["batch", *tensor.shape]
    return onnx.helper.make_tensor_value_info(name, element_type(tensor.dtype), shape)
