"""Reads the list of values that a sweep or a robustness grid tries for one setting."""

import contextlib
import re
import typing
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl.core.errors import InputError


def read_choices(name: str, given: Any, kind: Any = None) -> list[Any]:
    """The values to try, from a list or comma-separated text with brackets around nested commas.

    Brackets around all the text make a list, unless they are the one value of a setting whose
    `kind` is a tuple.
    """
    if isinstance(given, str):
        return _split(name, given.strip(), is_sequence=tuple in types_in(kind))
    if isinstance(given, Mapping) or not np.iterable(given):
        raise InputError(f"give the values of {name} as a list, not as {given!r}")
    if not (values := list(given)):
        raise InputError(f"{name} has no values to try")
    return values


def _split(name: str, text: str, *, is_sequence: bool) -> list[str]:
    row = r"\[[^][()]*\]|\([^][()]*\)"
    value = rf"({row}|\[(?:{row}|[\s,])*+\]|[^][(),]+)"
    items = [item.strip() for item in re.findall(rf"\s*+{value}", text)]
    is_bracketed = text[:1] + text[-1:] in ("[]", "()")
    is_whole = "".join(",".join(items).split()) == "".join(text.split()).removesuffix(",")
    is_one_value = is_sequence and re.fullmatch(row, text)
    if is_bracketed and not (is_whole and (is_one_value or len(items) > 1)):
        with contextlib.suppress(InputError, RecursionError):
            return _split(name, text[1:-1].strip(), is_sequence=True)
    if not (is_whole and items):
        raise InputError(
            f"cannot read the values of {name} from {text!r}; write them as in "
            "gamma=0.98,0.99 or hidden=[64,64],[256,256]"
        )
    return items


def types_in(kind: Any) -> set[Any]:
    """All types that an annotation such as `tuple[int, ...] | None` mentions."""
    inner = [each for each in typing.get_args(kind) if not isinstance(each, list)]
    return {typing.get_origin(kind) or kind}.union(*map(types_in, inner))
