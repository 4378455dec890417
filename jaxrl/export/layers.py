"""Extracts dense layers from a policy's traced program, so that custom modules work too."""

import dataclasses
import math
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from jaxrl.agents.parts.normalizer import OBS_CLIP, Normalizer
from jaxrl.core.errors import InputError
from jaxrl.core.spaces import ArraySpace, Box, array_spaces, zeros
from jaxrl.export.dense import DenseController
from jaxrl.export.graph import Graph, Step
from jaxrl.export.policies import agent_action, seen_space, single_policy
from jaxrl.networks.inputs import part_at
from jaxrl.runs.policy import Policy

# Primitives that are linear in all their inputs jointly.
_ADDITIVE = {
    "add", "add_any", "broadcast_in_dim", "concatenate", "neg", "reduce_sum", "reshape", "rev",
    "slice", "split", "squeeze", "stack", "sub", "transpose", "unstack",
}  # fmt: skip
# Primitives that are linear in one of the listed inputs, if the others are constant.
_MULTIPLICATIVE = {"div": (0,), "dot_general": (0, 1), "mul": (0, 1)}
_ACTIVATIONS = {"logistic": "sigmoid", "max": "ReLU", "tanh": "tanh"}
_DESCRIPTIONS = {
    "clip": "a clip, as of PPO's Gaussian actions",
    "conv_general_dilated": "a CNN",
    "reduce_window_max": "a CNN",
    "softplus": "a softplus, as of PPO's beta head",
}
_CURE = "distil it with jaxrl.control.distill, or export it as onnx"


class _Layer(NamedTuple):
    """A dense layer, whose `weights` are `[in + 1, out]`, with the bias last."""

    weights: np.ndarray
    activation: str


@dataclasses.dataclass(frozen=True)
class _Affine:
    """An array that is affine in the output of `layers`: `terms` is `[in + 1, *shape]`."""

    layers: tuple[_Layer, ...]
    terms: np.ndarray

    def as_layer(self, activation: str) -> _Layer:
        return _Layer(self.terms.reshape(len(self.terms), -1).astype(float), activation)


def as_dense(source: Any) -> DenseController:
    """A `Policy`, or a run's first, as dense layers with normalisation and action scaling included.

    Its input is the flattened observation, with a dict's parts in the order of their names.

    Raises:
        InputError: If dense layers cannot express the policy exactly, as with a clip or a CNN.
    """
    if isinstance(source, DenseController):
        return source
    policy = single_policy(source)
    spec = policy.state.spec
    parts = array_spaces(seen_space(spec))
    if not (isinstance(spec.action_space, Box) and spec.action_space.dtype.kind == "f"):
        raise InputError(
            f"dense layers cannot express the choice of an action in {spec.action_space}; export "
            "it as onnx"
        )
    raw = Policy(policy.agent, policy.state.replace(normalizer=Normalizer(None, None)))
    graph = Graph(lambda obs: agent_action(raw, obs), [_example(policy)])
    # Refuse a CNN early, before `_inputs` builds an identity matrix of the image's size.
    for step in graph.steps:
        if _DESCRIPTIONS.get(step.name) == "a CNN":
            _refuse(step)
    result = graph.run(_inputs([each.shape for each in graph.inputs], ()), _apply)
    if not isinstance(result, _Affine):
        raise InputError("the policy ignores its observations, so it has no layers")
    first, *rest = _closed(result)
    mean, std = map(
        np.concatenate, zip(*(_moments(policy, *x) for x in parts.items()), strict=True)
    )
    kernel = first.weights[:-1] / std[:, None]
    first = first._replace(weights=np.vstack([kernel, first.weights[-1] - mean @ kernel]))
    return _scaled([first, *rest], spec.action_space)


def _example(policy: Policy) -> Any:
    """An example of the network's input, in which the normaliser has turned uint8 into floats."""
    spec = policy.state.spec
    seen = jax.eval_shape(policy.state.normalizer.normalize_obs, zeros(spec.observation_space))
    return {x: seen[x] for x in zeros(seen_space(spec))} if isinstance(seen, dict) else seen


def _inputs(shapes: list[tuple[int, ...]], layers: tuple[_Layer, ...]) -> list[_Affine]:
    """Symbolic arrays of these shapes, as consecutive slices of the output of `layers`."""
    ends = np.cumsum([*map(math.prod, shapes)])
    columns = np.split(np.eye(ends[-1] + 1, ends[-1], dtype=np.float32), ends[:-1], axis=1)
    pairs = zip(columns, shapes, strict=True)
    return [_Affine(layers, part.reshape(len(part), *shape)) for part, shape in pairs]


def _apply(step: Step, inputs: list[Any]) -> list[_Affine]:
    places = [index for index, each in enumerate(inputs) if isinstance(each, _Affine)]
    first = inputs[places[0]]
    if any(inputs[index].layers is not first.layers for index in places):
        _refuse(step, "layers that branch or skip")
    if step.name == "convert_element_type" and step.outputs[0].dtype == np.float32:
        return [first]
    if step.name in _ACTIVATIONS and len(places) == 1 and "clip" not in step.within:
        if any(each.any() for each in inputs if each is not first):
            _refuse(step)
        layers = (*first.layers, first.as_layer(_ACTIVATIONS[step.name]))
        return _inputs([first.terms.shape[1:]], layers)
    if step.name in _ADDITIVE:
        inputs = [x if isinstance(x, _Affine) else _constant(x, first) for x in inputs]
    elif not (len(places) == 1 and places[0] in _MULTIPLICATIVE.get(step.name, ())):
        _refuse(step)
    axes = [0 if isinstance(each, _Affine) else None for each in inputs]
    results = jax.vmap(step.evaluate, axes)(*(getattr(each, "terms", each) for each in inputs))
    return [_Affine(first.layers, np.asarray(terms)) for terms in results]


def _constant(array: np.ndarray, like: _Affine) -> _Affine:
    terms = np.zeros((len(like.terms), *array.shape), np.float32)
    terms[-1] = array
    return _Affine(like.layers, terms)


def _refuse(step: Step, what: str | None = None) -> NoReturn:
    names = [*(name for name in step.within if not name.startswith("_")), step.name]
    if step.within or what is None:
        what = _DESCRIPTIONS.get(names[0], f"the operation {names[0]}")
    if step.name == "eq":
        what = "the one-hot encoding of a discrete observation"
    raise InputError(f"dense layers cannot express {what}, which the policy has; {_CURE}")


def _closed(result: _Affine) -> list[_Layer]:
    """All layers up to `result`. If it only selects neurons, as in SAC, the last is pruned."""
    last = result.as_layer("Affine")
    picked = last.weights[:-1].argmax(axis=0)
    if not (result.layers and (last.weights == np.eye(len(last.weights))[:, picked]).all()):
        return [*result.layers, last]
    *others, (weights, activation) = result.layers
    return [*others, _Layer(weights[:, picked], activation)]


def _moments(policy: Policy, path: Any, space: ArraySpace) -> tuple[np.ndarray, np.ndarray]:
    """The flat mean and standard deviation of an observation part. Refuses one that may clip."""
    normalizer = policy.state.normalizer
    moments: Any = None if normalizer.obs is None else part_at(normalizer.obs, path)
    if moments is None:
        return np.zeros(space.size), np.ones(space.size)
    mean, std = (np.asarray(x, float).ravel() for x in normalizer.mean_and_std(moments))
    if (np.abs(np.reshape([space.low, space.high], (2, -1)) - mean) > OBS_CLIP * std).any():
        raise InputError(
            f"dense layers cannot express normalize_obs' clip at ±{OBS_CLIP:g} standard "
            f"deviations, which {space} reaches; train without it, {_CURE}"
        )
    return mean, std


def _scaled(layers: list[_Layer], actions: ArraySpace) -> DenseController:
    """The controller, with actions rescaled from [-1, 1] by one offset and scale, or by a layer."""
    if layers[-1].activation not in ("tanh", "sigmoid"):
        raise InputError(f"dense layers cannot express the clip of unbounded actions; {_CURE}")
    low, high = (bound.astype(float).ravel() for bound in (actions.low, actions.high))
    middle, half = (high + low) / 2, (high - low) / 2
    if np.ptp(middle) == np.ptp(half) == 0 < half[0]:
        offset, scale = 0.0 - middle[0] / half[0], half[0]
    else:
        layers = [*layers, _Layer(np.vstack([np.diag(half), middle]), "Affine")]
        offset, scale = 0, 1
    weights, activations = zip(*layers, strict=True)
    kernels, biases = [each[:-1] for each in weights], [each[-1] for each in weights]
    return DenseController(kernels, biases, activations, offset, scale)
