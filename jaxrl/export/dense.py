"""Dense controllers, as verifiers take them, with Lipschitz and interval bounds."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxrl.core.errors import InputError, unknown_name
from jaxrl.core.values import SIZE, read_value


class _Activation(NamedTuple):
    """A monotonically increasing activation. `function` takes `numpy` or `jax.numpy` first."""

    function: Callable[[Any, Any], Any]
    steepest: float = 1.0
    is_exact: bool = True


# Keyed by POLAR's names.
ACTIVATIONS = {
    "ReLU": _Activation(lambda xp, x: xp.maximum(x, 0)),
    "tanh": _Activation(lambda xp, x: xp.tanh(x), is_exact=False),
    "sigmoid": _Activation(lambda xp, x: (1 + xp.tanh(x / 2)) / 2, 0.25, is_exact=False),
    "Affine": _Activation(lambda xp, x: x),
}
_SPELLINGS = {name.lower(): name for name in ACTIVATIONS}
_SPELLINGS |= {"linear": "Affine", "identity": "Affine"}

_ROUNDING = float(np.finfo(np.float32).eps)
# Runtimes approximate tanh to within a few units in the last place.
_ACTIVATION_ERROR = 8 * _ROUNDING
_MAX_BOXES = 2**18
_BOXES_AT_ONCE = 4096


def read_activation(name: Any) -> str:
    """POLAR's spelling of an activation."""
    if (spelling := str(name).strip().lower()) not in _SPELLINGS:
        raise unknown_name("activation", name, ACTIVATIONS)
    return _SPELLINGS[spelling]


def read_activations(names: str | Sequence[str], layers: int) -> tuple[str, ...]:
    """Each layer's activation, from one name, a pair such as "ReLU_tanh", or a name per layer."""
    is_text = isinstance(names, str) or not isinstance(names, Sequence)
    each = [*map(read_activation, str(names).replace(",", "_").split("_") if is_text else names)]
    if len(each) in (1, 2):
        return (each[0],) * (layers - 1) + (each[-1],)
    if len(each) != layers:
        raise InputError(f"{len(each)} activations are given for {layers} layer(s)")
    return tuple(each)


@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class DenseController:
    """u = (layers(state) - offset) * scale, where each layer is activation(x @ kernel + bias).

    Args:
        kernels: The `[in, out]` weights of each layer.
        biases: The `[out]` bias of each layer.
        activations: "ReLU", "tanh", "sigmoid" or "Affine": one for all layers, the last included; a
            pair such as "ReLU_tanh" for the hidden layers and the last; or one per layer.
        offset: A scalar that is subtracted from the last layer's output.
        scale: A scalar that multiplies the result.
    """

    kernels: tuple[np.ndarray, ...]
    biases: tuple[np.ndarray, ...]
    activations: tuple[str, ...]
    offset: float
    scale: float

    def __init__(
        self,
        kernels: Sequence[ArrayLike],
        biases: Sequence[ArrayLike],
        activations: str | Sequence[str],
        offset: float = 0.0,
        scale: float = 1.0,
    ) -> None:
        vars(self).update(
            kernels=tuple(np.array(kernel, float) for kernel in kernels),
            biases=tuple(np.array(bias, float) for bias in biases),
            activations=read_activations(activations, len(kernels)),
            offset=read_value("offset", offset, float),
            scale=read_value("scale", scale, float),
        )
        self._check_layers()

    def __repr__(self) -> str:
        return f"<DenseController {'-'.join(map(str, self.shape))}: {', '.join(self.activations)}>"

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of inputs, and then each layer's width."""
        return (len(self.kernels[0]), *map(len, self.biases))

    def __call__(self, state: Any) -> Any:
        """Maps `[..., in]` to `[..., out]`, in float32 for JAX arrays, else in NumPy's float64."""
        xp, dtype = (jnp, jnp.float32) if isinstance(state, jax.Array) else (np, float)
        x = self._checked(xp.asarray(state, dtype))
        # An accelerator's default precision would keep only three digits.
        with jax.default_matmul_precision("highest"):
            for kernel, bias, activation in self._layers():
                bias = xp.broadcast_to(bias.astype(dtype), (*x.shape[:-1], len(bias)))
                x = activation.function(xp, x @ kernel.astype(dtype) + bias)
        return (x - self.offset) * self.scale

    def lipschitz(self) -> float:
        """Lipschitz bound in the 2-norm, from the layers' spectral norms, activations and scale."""
        gains = (np.linalg.norm(kernel, 2) * each.steepest for kernel, _, each in self._layers())
        return float(abs(self.scale) * math.prod(gains))

    def bounds(
        self, low: ArrayLike, high: ArrayLike, *, splits: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """`[out]` bounds that hold for every state in a box, by interval bound propagation.

        They leave room for rounding, so they hold for the float32 network too.

        Args:
            low: The lower corner of the box: `[in]`, or a scalar for all inputs.
            high: The upper corner, in the same form.
            splits: Number of parts into which each axis is split, which tightens the bounds.
        """
        low, high = (self._corner(corner) for corner in (low, high))
        if not (np.isfinite([low, high]).all() and (low <= high).all()):
            raise InputError("bounds needs a finite box, whose low does not exceed its high")
        parts = np.where(low < high, read_value("splits", splits, int, SIZE), 1).tolist()
        if math.prod(parts) > _MAX_BOXES:
            raise InputError(f"splits={splits} makes over {_MAX_BOXES:,} boxes; lower it")
        sides = map(itertools.pairwise, map(np.linspace, low, high, np.add(parts, 1)))
        boxes = np.array(list(itertools.product(*sides)))
        groups = np.array_split(boxes, -(-len(boxes) // _BOXES_AT_ONCE))
        ends = np.concatenate([self._propagate(group[..., 0], group[..., 1]) for group in groups])
        return ends.min(axis=0), ends.max(axis=0)

    def _propagate(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """The lower and upper output bounds of `[box, in]` boxes, stacked as `[2 * box, out]`."""
        for kernel, bias, activation in self._layers():
            centre = (high + low) / 2 @ kernel + bias
            largest = np.maximum(-low, high) @ np.abs(kernel) + np.abs(bias)
            # The error of a sum in any order (Higham 2002, §3.1), with its terms' own rounding.
            radius = (high - low) / 2 @ np.abs(kernel) + (len(kernel) + 4) * _ROUNDING * largest
            error = 0.0 if activation.is_exact else _ACTIVATION_ERROR
            low = activation.function(np, centre - radius) - error
            high = activation.function(np, centre + radius) + error
        error = 2 * _ROUNDING * (np.maximum(-low, high) + abs(self.offset))
        ends: np.ndarray = (np.concatenate([low - error, high + error]) - self.offset) * self.scale
        return ends

    def _layers(self) -> list[tuple[np.ndarray, np.ndarray, _Activation]]:
        activations = (ACTIVATIONS[name] for name in self.activations)
        return list(zip(self.kernels, self.biases, activations, strict=True))

    def _corner(self, corner: ArrayLike) -> np.ndarray:
        array = np.asarray(corner, float)
        if array.ndim > 1:
            raise InputError(f"bounds takes one box, not corners of the shape {array.shape}")
        return np.array(self._checked(array) if array.ndim else [array] * self.shape[0])

    def _checked(self, state: Any) -> Any:
        if state.shape[-1:] != self.shape[:1]:
            raise InputError(
                f"the controller takes {self.shape[0]} number(s) per state, not the shape "
                f"{state.shape}"
            )
        return state

    def _check_layers(self) -> None:
        if not self.kernels or len(self.kernels) != len(self.biases):
            raise InputError("a controller needs one or more kernels, and as many biases")
        inputs = self.kernels[0].shape[:1]
        for number, (kernel, bias, _) in enumerate(self._layers(), 1):
            if not kernel.size or bias.ndim != 1 or kernel.shape != inputs + bias.shape:
                raise InputError(
                    f"layer {number} needs a kernel [in, out] that fits the layer before, and a "
                    f"bias [out], not {list(kernel.shape)} and {list(bias.shape)}"
                )
            if not (np.isfinite(kernel).all() and np.isfinite(bias).all()):
                raise InputError(f"layer {number} has a weight that is not finite")
            inputs = bias.shape
