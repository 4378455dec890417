"""Rewrites a dense controller, without changing its function, into what ReachNN* can analyse.

ReachNN* bounds ReLU, tanh and sigmoid layers only, with one activation for all hidden layers. It
multiplies its Lipschitz bound by the scale, sign included, so the scale must not be negative.
"""

from typing import NoReturn

import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.export.dense import DenseController

_RANGES = {"ReLU": (0, np.inf), "tanh": (-1, 1), "sigmoid": (0, 1), "Affine": (-np.inf, np.inf)}


def for_reachnn(controller: DenseController) -> DenseController:
    """An equivalent controller, without an Affine layer or a negative scale.

    Raises:
        InputError: If the controller has no such form.
    """
    controller = _without_hidden_affine(controller)
    if len(set(controller.activations[:-1])) > 1:
        _refuse(f"{', '.join(controller.activations)}: it has one activation for all hidden layers")
    if controller.scale < 0:
        controller = _with_positive_scale(controller)
    if controller.activations[-1] == "Affine":
        controller = _with_relu_output(controller)
    return controller


def _without_hidden_affine(controller: DenseController) -> DenseController:
    """Multiplies each hidden Affine layer into the next layer."""
    kernels = list(controller.kernels)
    biases = list(controller.biases)
    activations = list(controller.activations)
    while "Affine" in activations[:-1]:
        layer = activations.index("Affine")
        del activations[layer]
        kernel = kernels.pop(layer)
        bias = biases.pop(layer)
        biases[layer] = bias @ kernels[layer] + biases[layer]
        kernels[layer] = kernel @ kernels[layer]
    return DenseController(kernels, biases, activations, controller.offset, controller.scale)


def _with_positive_scale(controller: DenseController) -> DenseController:
    """Negates the last layer: f(z) = c - f(-z), with c = 1 for a sigmoid and 0 for an odd f."""
    activation = controller.activations[-1]
    if activation == "ReLU":
        _refuse("a ReLU output with a negative scale")
    constant = 1 if activation == "sigmoid" else 0
    return DenseController(
        [*controller.kernels[:-1], -controller.kernels[-1]],
        [*controller.biases[:-1], -controller.biases[-1]],
        controller.activations,
        constant - controller.offset,
        -controller.scale,
    )


def _with_relu_output(controller: DenseController) -> DenseController:
    """Uses z = ReLU(z + shift) - shift, which holds if z is never below -shift.

    The ReLU never clips, so the result is also right if its output is read as Affine.
    """
    *hidden, _ = controller.activations
    low, high = _RANGES[hidden[-1] if hidden else "Affine"]
    kernel = controller.kernels[-1]
    worst_inputs = np.select([kernel > 0, kernel < 0], [low, high], 0.0)
    lowest = (worst_inputs * kernel).sum(axis=0) + controller.biases[-1]
    if not np.isfinite(lowest).all():
        _refuse("an Affine output that has no lower bound")
    shift = max(0.0, -float(lowest.min()))
    return DenseController(
        controller.kernels,
        [*controller.biases[:-1], controller.biases[-1] + shift],
        [*hidden, "ReLU"],
        controller.offset + shift,
        controller.scale,
    )


def _refuse(what: str) -> NoReturn:
    raise InputError(f"reachnn cannot analyse {what}; export it as polar")
