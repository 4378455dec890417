"""Hashable descriptions of observations and actions, with Gymnasium's names."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxrl.core.errors import InputError
from jaxrl.core.types import PyTree
from jaxrl.core.values import SIZE, read_value

_LARGEST_EXACT = 2**63 - 1024


class ArraySpace:
    """A space whose values are one array each, between `low` and `high`.

    Attributes:
        exceeds_dtype: Whether it was declared with integers beyond those that JAX works in.
    """

    def __init__(
        self,
        low: ArrayLike,
        high: ArrayLike,
        shape: Sequence[int] | None = None,
        dtype: DTypeLike = np.float32,
    ) -> None:
        declared: Any = np.dtype(dtype)
        self.dtype = np.dtype(jax.dtypes.canonicalize_dtype(declared))
        kind = type(self).__name__
        try:
            beyond = _beyond(self.dtype, low, high)
            self.exceeds_dtype = bool(beyond.size)
            # The ends of the declared dtype stand for no bound; others are of values that occur.
            if beyond.size and (np.abs(beyond) < np.iinfo(declared).max).any():
                self.dtype = np.dtype(np.float32)
            if shape is None:
                shape = np.broadcast_shapes(np.shape(low), np.shape(high))
            self.low = np.broadcast_to(_saturate(low, self.dtype), shape)
            self.high = np.broadcast_to(_saturate(high, self.dtype), shape)
        except ValueError as error:
            raise InputError(
                f"a {kind}'s bounds must be numbers that fit its shape: {error}"
            ) from None
        if not np.all(self.low <= self.high):
            raise InputError(f"a {kind}'s low must not exceed its high")
        self.shape: tuple[int, ...] = self.low.shape
        self.size: int = self.low.size
        self._identity = (kind, self.shape, self.dtype, self.low.tobytes(), self.high.tobytes())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ArraySpace) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)


class Box(ArraySpace):
    """Arrays with elementwise bounds. Without `shape`, the bounds' own shape is taken."""

    def __repr__(self) -> str:
        low, high = (float(x) for x in (self.low.min(), self.high.max())) if self.size else (0, 0)
        return f"Box({low:g}, {high:g}, {self.shape}, {self.dtype})"


class Choices(ArraySpace):
    """A space of categorical integers, which have no order."""

    def __init__(
        self, low: ArrayLike, high: ArrayLike, shape: Sequence[int], dtype: DTypeLike
    ) -> None:
        super().__init__(low, high, shape, dtype)
        if self.exceeds_dtype:
            raise InputError(
                f"a {type(self).__name__} from {np.min(low)} to {np.max(high)} does not fit in "
                "32 bits; number its choices from 0"
            )

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of alternatives of each element, flattened."""
        return tuple((self.high - self.low + 1).ravel().tolist())


class Discrete(Choices):
    """The integers `start` to `start + n - 1`."""

    def __init__(self, n: int, start: int = 0) -> None:
        self.n: int = read_value("a Discrete's n", n, int, SIZE)
        self.start: int = read_value("a Discrete's start", start, int)
        super().__init__(self.start, self.start + self.n - 1, (), np.int32)

    def __repr__(self) -> str:
        return f"Discrete({self.n}{f', start={self.start}' if self.start else ''})"


class MultiDiscrete(Choices):
    """An array of independent discrete values, each from `start` to `start + nvec - 1`."""

    def __init__(self, nvec: ArrayLike, start: ArrayLike = 0) -> None:
        self.nvec = np.array(nvec)
        for count in self.nvec.flat:
            read_value("a MultiDiscrete's nvec", count, int, SIZE)
        super().__init__(start, np.add(start, self.nvec) - 1, self.nvec.shape, np.int32)

    def __repr__(self) -> str:
        start = f", start={self.low.tolist()}" if self.low.any() else ""
        return f"MultiDiscrete({self.nvec.tolist()}{start})"


class MultiBinary(Choices):
    """Arrays of 0 and 1, of the length or shape `n`."""

    def __init__(self, n: int | Sequence[int]) -> None:
        super().__init__(0, 1, read_value("a MultiBinary's n", n, tuple[int, ...], SIZE), np.int8)

    def __repr__(self) -> str:
        return f"MultiBinary({self.size if len(self.shape) == 1 else self.shape})"


@dataclasses.dataclass(frozen=True, init=False)
class Dict:
    """Observations or actions in named parts. The names' order has no meaning."""

    _parts: tuple[tuple[str, "Space"], ...]

    def __init__(self, spaces: Mapping[str, Any]) -> None:
        if not (spaces and all(isinstance(name, str) for name in spaces)):
            raise InputError(f"a Dict needs parts with string keys, not {list(spaces)}")
        parts = tuple((name, as_space(spaces[name])) for name in sorted(spaces))
        object.__setattr__(self, "_parts", parts)

    @property
    def spaces(self) -> dict[str, "Space"]:
        """The parts by name."""
        return dict(self._parts)

    def __repr__(self) -> str:
        return f"Dict({self.spaces})"


@dataclasses.dataclass(frozen=True, init=False)
class Tuple:
    """Observations or actions in numbered parts."""

    spaces: tuple["Space", ...]

    def __init__(self, spaces: Iterable[Any]) -> None:
        object.__setattr__(self, "spaces", tuple(map(as_space, spaces)))
        if not self.spaces:
            raise InputError("a Tuple needs at least one part")

    def __repr__(self) -> str:
        return f"Tuple({self.spaces})"


Space = ArraySpace | Dict | Tuple
PartPath = tuple[str | int, ...]

# Gymnasium and gymnax give their spaces these names and attributes.
_CONVERSIONS: dict[str, Callable[[Any], Space]] = {
    "Box": lambda space: Box(space.low, space.high, _as_shape(space.shape), space.dtype),
    "Discrete": lambda space: Discrete(space.n, getattr(space, "start", 0)),
    "MultiDiscrete": lambda space: MultiDiscrete(space.nvec, getattr(space, "start", 0)),
    "MultiBinary": lambda space: MultiBinary(space.shape),
    "Dict": lambda space: Dict(space.spaces),
    "Tuple": lambda space: Tuple(space.spaces),
    "dict": Dict,
    "tuple": Tuple,
}


def as_space(space: Any) -> Space:
    """Takes one of our spaces, of Gymnasium's or of gymnax's, or a dict or tuple of them."""
    if isinstance(space, Space):
        return space
    for base in type(space).__mro__:
        if base.__name__ in _CONVERSIONS:
            return _CONVERSIONS[base.__name__](space)
    raise InputError(
        f"a {type(space).__name__} is not a supported space; "
        "use Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple"
    )


def map_space(function: Callable[..., Any], space: Space, *values: Any) -> PyTree:
    """`function(part, *values of that part)` for each array, in plain dicts and tuples."""
    if isinstance(space, ArraySpace):
        return function(space, *values)
    parts = space.spaces if isinstance(space, Dict) else dict(enumerate(space.spaces))
    try:
        by_name = {name: [value[name] for value in values] for name in parts}
    except (LookupError, TypeError):
        given = list(values[0]) if isinstance(values[0], Mapping) else type(values[0]).__name__
        raise InputError(f"an observation needs the parts {list(parts)}, not {given}") from None
    mapped = {name: map_space(function, part, *by_name[name]) for name, part in parts.items()}
    return mapped if isinstance(space, Dict) else tuple(mapped.values())


def array_spaces(space: Space) -> dict[PartPath, ArraySpace]:
    """Each array of a space, by the keys and indices that lead to it."""
    if isinstance(space, ArraySpace):
        return {(): space}
    parts = space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces)
    return {
        (name, *path): leaf for name, part in parts for path, leaf in array_spaces(part).items()
    }


def zeros(space: Space, *leading: int) -> PyTree:
    """Zeros of the space's shapes and dtypes, behind the given leading axes."""
    return map_space(lambda part: jnp.zeros((*leading, *part.shape), part.dtype), space)


def _as_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(np.atleast_1d(shape).tolist())


def _beyond(dtype: np.dtype[Any], *bounds: ArrayLike) -> np.ndarray:
    """The bounds that an integer dtype cannot hold."""
    values = np.concatenate([np.array(bound, float).ravel() for bound in bounds])
    if dtype.kind not in "iu":
        return values[:0]
    return values[(values < np.iinfo(dtype).min) | (values > np.iinfo(dtype).max)]


def _saturate(bound: ArrayLike, dtype: np.dtype[Any]) -> np.ndarray:
    """Bounds of 64 bits, and infinite ones of integers, may not fit the dtype that JAX works in."""
    values = np.array(bound, float)
    if dtype.kind in "iu":
        # As a float, the largest integer of 64 bits rounds up, out of its dtype.
        values = values.clip(np.iinfo(dtype).min, min(np.iinfo(dtype).max, _LARGEST_EXACT))
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(dtype)
