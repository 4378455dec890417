"""How a check fails. It does not use `assert`, which `python -O` would drop."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxrl.core.types import PyTree


def require(holds: Any, fault: str) -> None:
    """Fails unless all of `holds` is true."""
    if not np.all(holds):
        raise AssertionError(fault)


@contextlib.contextmanager
def failing_on(errors: type[Exception], fault: str = "", *, saying: str = "") -> Iterator[None]:
    """Takes those `errors` whose text has `saying` for a broken contract."""
    try:
        yield
    except errors as error:
        if saying not in str(error):
            raise
        raise AssertionError(fault or str(error)) from error


def are_equal(first: PyTree, second: PyTree, *, tolerance: float = 0.0) -> bool:
    """Compares all leaves, to within a tolerance that is both absolute and relative."""
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return all(np.allclose(left, right, tolerance, tolerance) for left, right in pairs)


def require_pure(name: str, function: Callable[..., Any], *arguments: PyTree) -> None:
    """Fails if two traces differ, as they do when Python draws a random number or counts."""
    programs = {jax.jit(lambda *x: function(*x)).lower(*arguments).as_text() for _ in range(2)}
    require(
        len(programs) == 1,
        f"{name} is not pure: it reads a Python random number or variable, which a compiled "
        "run would do only once; use the key, and keep what changes in the state",
    )
