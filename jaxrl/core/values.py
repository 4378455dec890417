"""Reads one setting's value, from Python or as typed on a command line, and checks its range."""

import dataclasses
import itertools
import math
import numbers
import os
import re
import types
import typing
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from jaxrl.core.errors import InputError, unknown_name


class Range(NamedTuple):
    """The numbers that a setting may take."""

    low: float
    high: float
    description: str
    includes_low: bool = True

    def admits(self, number: float) -> bool:
        """Whether the number lies in the range."""
        return self.low <= number <= self.high and (self.includes_low or number > self.low)


ANY_NUMBER = Range(-math.inf, math.inf, "a number")
POSITIVE = Range(0, math.inf, "above 0", includes_low=False)
NON_NEGATIVE = Range(0, math.inf, "0 or more")
FRACTION = Range(0, 1, "between 0 and 1")
POSITIVE_FRACTION = Range(0, 1, "above 0 and at most 1", includes_low=False)
# XLA indexes and counts loops in 32 bits.
SIZE = Range(1, 2**31 - 1, "between 1 and 2147483647")
# The count of things that Python builds one by one, before a run's memory can be estimated.
COUNT = Range(1, 1000, "between 1 and 1000")
SIZE_OR_ZERO = SEED = Range(0, 2**31 - 1, "between 0 and 2147483647")

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "0"), False)
# 20.000 is twenty thousand to some people and twenty to others.
_DOTTED_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000")
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_SUFFIXES = {"k": 1000, "K": 1000, "M": 1_000_000}
_LARGEST_INTEGER = 2**63 - 1
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def read_value(name: str, value: Any, kind: Any, within: Range = ANY_NUMBER) -> Any:
    """Returns `value` as the annotation `kind` describes it, or raises `InputError`.

    Numbers, booleans, `Literal`s, tuples of numbers and their optional forms are converted. Any
    other kind, such as a Flax module, must be an instance already.
    """
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        is_word = isinstance(value, str) and value.strip().lower() in ("none", "null")
        if (value is None or is_word) and type(None) in arguments:
            return None
        is_object = callable(value) or dataclasses.is_dataclass(value)
        if is_object and any(isinstance(x, type) and isinstance(value, x) for x in arguments):
            return value
        return read_value(name, value, arguments[0], within)
    if origin is Literal:
        choice = value.strip().lower() if isinstance(value, str) else None
        if choice not in arguments:
            raise unknown_name(name, value, arguments)
        return choice
    if origin is tuple:
        if isinstance(value, str) and typing.get_origin(arguments[0]) is tuple:
            value = _rows_in(name, value)
        return tuple(read_value(name, item, arguments[0], within) for item in _split(name, value))
    if kind is bool:
        word = str(value).strip().lower()
        if word not in _BOOLEANS:
            raise InputError(f"{name} must be true or false, not {value!r}")
        return _BOOLEANS[word]
    if kind in (int, float):
        number = _read_number(name, value, kind)
        if not within.admits(number):
            raise InputError(f"{name} must be {within.description}, not {number}")
        return number
    if kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, origin or kind):
        expected = (origin or kind).__name__
        raise InputError(f"{name} must be a {expected}, not the {type(value).__name__} given")
    return value


def not_traceable(name: str) -> InputError:
    """The error for a tracer in place of a setting that shapes a program."""
    return InputError(f"{name} is fixed before compiling, so it cannot be traced")


def read_like(name: str, value: Any, default: Any) -> Any:
    """Returns `value` in the type of a setting's default, which may be a list or a tuple."""
    if not isinstance(default, list | tuple):
        return value if default is None else read_value(name, value, type(default))
    kinds = {type(item) for item in default}
    kind: Any = kinds.pop() if kinds in ({int}, {str}) else float
    return type(default)(read_value(name, value, tuple[kind, ...]))


def read_amplitudes(name: str, value: Any, size: int) -> np.ndarray:
    """`[size]` floats of 0 or more, from as many or from one for all."""
    given = read_value(name, value, tuple[float, ...], NON_NEGATIVE)
    if len(given) not in (1, size):
        raise InputError(f"{name} takes one number or {size}, not {len(given)}")
    return np.broadcast_to(np.array(given, np.float32), size)


def read_literal(text: str) -> Any:
    """Parses unquoted text as a literal. The rest stays text, for its setting to read or refuse."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if len(text) > 100 or _DOTTED_THOUSANDS.fullmatch(text) or re.fullmatch(r"0\d\d", text):
        return text
    if re.fullmatch(r"[-+]?\d+(_\d+)*", text):
        return int(text)
    is_float = re.fullmatch(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", text)
    return float(text) if is_float else text


def read_path(path: str | Path) -> Path:
    """Expands `~`. Unlike `Path.expanduser`, it leaves `~runs` alone if that is no user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _rows_in(name: str, text: str) -> list[str] | str:
    """The rows of a matrix, written as `[[1,2],[3,4]]` or `1,2;3,4`. Other text stays."""
    if max(itertools.accumulate((x in "[(") - (x in "])") for x in text), default=0) > 2:
        raise InputError(f"{name} takes rows of single numbers, as in [[1,2],[3,4]], not {text}")
    rows = re.split(r";|(?<=[])])[\s,]*(?=[\[(])", text.strip().removesuffix(";"))
    return rows if len(rows) > 1 or ";" in text or re.match(r"\s*[\[(]\s*[\[(]", text) else text


def _split(name: str, value: Any) -> list[Any]:
    if isinstance(value, str):
        text = value.lstrip("([ \t\n").rstrip(")], \t\n")
        value = text.split(",") if text else []
    items = list(value) if isinstance(value, list | tuple) or np.ndim(value) > 0 else [value]
    if any(isinstance(item, str) and re.fullmatch(r"0\d\d", item) for item in items[1:]):
        raise InputError(f"{name} takes commas between numbers only, not within one as in 1,024")
    return items


def _read_number(name: str, value: Any, kind: type) -> int | float:
    wanted = "a whole number" if kind is int else "a finite number"
    error = InputError(f"{name} must be {wanted}, not {value!r}")
    if getattr(value, "shape", None) == ():
        try:
            value = value.item()
        except TypeError:
            raise not_traceable(name) from None
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise error
    text = str(value).strip()
    if kind is int and _DOTTED_THOUSANDS.fullmatch(text):
        raise InputError(f"{name} is ambiguous as {text}: write {text[:-4]} or {text[:-4]}_000")
    factor = _SUFFIXES.get(text[-1:], 1)
    try:
        # Decimal reads "1e6" and "1_000" exactly, however many digits they have.
        number = Decimal(text[:-1] if factor > 1 else text)
    except InvalidOperation:
        raise error from None
    largest = _LARGEST_INTEGER if kind is int else _LARGEST_FLOAT
    if not number.is_finite() or number.copy_abs() > largest / factor:
        raise error
    number *= factor
    if kind is int and number != number.to_integral_value():
        raise error
    return int(number) if kind is int else float(number)


_Value = TypeVar("_Value")


def or_default(value: _Value | None, default: _Value) -> _Value:
    """Like `value or default`, but safe for tracers, zeros and empty tuples."""
    return default if value is None else value
