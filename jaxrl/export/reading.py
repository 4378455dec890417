"""Reads dense controllers from the text of ReachNN (Huang et al. 2019) and POLAR (2022)."""

import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.text import read_text
from jaxrl.core.values import SIZE, read_path, read_value
from jaxrl.export.dense import DenseController, read_activation, read_activations

_MAX_MEGABYTES = 64
# The most lines that a file of that size can hold.
_MAX_NUMBERS = _MAX_MEGABYTES * 10**6 // 2
_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_QUOTED = 30


class _Item(NamedTuple):
    line: int
    text: str


def read_controller(
    path: str | Path,
    activations: str | Sequence[str] | None = None,
    *,
    shape: Sequence[int] | None = None,
) -> DenseController:
    """Reads a ReachNN, POLAR or bare file into a controller, which maps a state to a plant input.

    Args:
        path: The file.
        activations: Needed if the file names none: one for all layers, the last included,
            a pair such as "ReLU_tanh" for the hidden layers and the last, or one per layer.
        shape: For a bare file, which holds weights and biases only: the number of inputs, and
            then each layer's width.

    Raises:
        InputError: Names the first line that cannot be parsed.
    """
    path, shape = read_path(path), read_value("shape", shape, tuple[int, ...] | None, SIZE)
    if shape is not None and len(shape) < 2:
        raise InputError(f"shape needs the inputs and one or more layers, not {shape}")
    try:
        items = _Items(read_text(path, _MAX_MEGABYTES))
        return _read_bare(items, shape, activations) if shape else _read_headed(items, activations)
    except OSError as error:
        raise InputError(f"cannot read the controller {path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"cannot read the controller {path}: {error}") from None


class _Items:
    """A cursor over a file's lines, without blank lines and comments."""

    def __init__(self, text: str) -> None:
        # DOS ends a file with Ctrl-Z.
        lines = (line.partition("#")[0].strip() for line in text.rstrip("\x1a").split("\n"))
        self._items = [_Item(number, line) for number, line in enumerate(lines, 1) if line]
        self._taken = 0
        if not self._items:
            raise ValueError("it is empty")

    @property
    def left(self) -> int:
        return len(self._items) - self._taken

    def fault(self, cause: str) -> ValueError:
        """An error that cites the line read last."""
        return ValueError(f"line {self._items[max(self._taken - 1, 0)].line}: {cause}")

    def text(self, what: str) -> str:
        if not self.left:
            raise self.fault(f"the file ends here, before {what}")
        self._taken += 1
        return self._items[self._taken - 1].text

    def next_is_name(self) -> bool:
        text = self._items[self._taken].text.lower() if self.left else ""
        return text[:1].isalpha() and text not in ("nan", "inf", "infinity")

    def number(self, what: str) -> float:
        text = self.text(what)
        if not (_NUMBER.fullmatch(text) and math.isfinite(number := float(text))):
            hint = "; a line holds one number, with a point for decimals" * bool(
                {*text} & {*", \t;"}
            )
            raise self.fault(f"{what} must be a finite number, not {text[:_QUOTED]!r}{hint}")
        return number

    def count(self, what: str, least: int = 1) -> int:
        number = self.number(what)
        if not number.is_integer() or number < least:
            raise self.fault(f"{what} must be a whole number of at least {least}, not {number:g}")
        if number > _MAX_NUMBERS:
            raise self.fault(f"{what} is {number:g}, which is too large")
        return int(number)

    def activation(self) -> str:
        text = self.text("an activation")
        try:
            return read_activation(text[:_QUOTED])
        except InputError as error:
            raise self.fault(str(error)) from None

    def rest(self, count: int, promise: str) -> np.ndarray:
        """Reads exactly `count` remaining numbers, allocating only for those in the file."""
        if count > _MAX_NUMBERS:
            raise self.fault(f"{promise} needs {count:,} numbers, which is too large")
        numbers = [self.number("a weight") for _ in range(min(count, self.left))]
        if len(numbers) < count:
            raise self.fault(
                f"the file ends here, with {len(numbers):,} of the {count:,} numbers that "
                f"{promise} needs"
            )
        if extra := self.left:
            self.text("the rest")
            raise self.fault(f"{extra:,} line(s) follow the {count:,} numbers that {promise} needs")
        return np.array(numbers)


def _read_headed(items: _Items, activations: str | Sequence[str] | None) -> DenseController:
    inputs, outputs = items.count("the count of inputs"), items.count("the count of outputs")
    depth = items.count("the count of hidden layers", least=0)
    shape = (inputs, *(items.count("a hidden layer's width") for _ in range(depth)), outputs)
    named = tuple(items.activation() for _ in shape[1:]) if items.next_is_name() else None
    numbers = items.rest(_parameters(shape) + 2, f"its header ({_describe(shape)})")
    chosen = _activations(named, activations, depth + 1)
    return DenseController(*_layers(numbers[:-2], shape), chosen, *numbers[-2:].tolist())


def _read_bare(
    items: _Items, shape: Sequence[int], activations: str | Sequence[str] | None
) -> DenseController:
    numbers = items.rest(_parameters(shape), f"a bare file of the shape {_describe(shape)}")
    return DenseController(
        *_layers(numbers, shape), _activations(None, activations, len(shape) - 1)
    )


def _activations(
    named: tuple[str, ...] | None, given: str | Sequence[str] | None, layers: int
) -> tuple[str, ...]:
    if given is None:
        if named is None:
            raise ValueError("it does not name its activations; give them, such as ReLU_tanh")
        return named
    chosen = read_activations(given, layers)
    if named not in (None, chosen):
        raise ValueError(f"it names the activations {named}, but {chosen} are given")
    return chosen


def _describe(shape: Sequence[int]) -> str:
    return "-".join(map(str, shape))[: 2 * _QUOTED]


def _parameters(shape: Sequence[int]) -> int:
    return sum((inputs + 1) * outputs for inputs, outputs in itertools.pairwise(shape))


def _layers(numbers: np.ndarray, shape: Sequence[int]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Kernels and biases. The file has each neuron's incoming weights, and then its bias."""
    ends = np.cumsum([*map(_parameters, itertools.pairwise(shape))])
    pairs = zip(np.split(numbers, ends[:-1]), shape[1:], strict=True)
    neurons = [part.reshape(width, -1) for part, width in pairs]
    return [each[:, :-1].T for each in neurons], [each[:, -1] for each in neurons]
