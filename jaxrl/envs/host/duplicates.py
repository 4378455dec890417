"""Copies the user's own environment object, for evaluations in the middle of training."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from gymnasium.utils import EzPickle

from jaxrl.core.errors import InputError

Env = TypeVar("Env")


def copy_whole(env: Env, singles: Iterable[Any]) -> Env:
    """`copy.deepcopy` of an environment that holds `singles`, with the changes made to them.

    An `EzPickle`, such as a MuJoCo task, is only built anew from its arguments.
    """
    copies: dict[int, Any] = {}
    twin = copy.deepcopy(env, copies)
    for inner in (single.unwrapped for single in singles):
        if not isinstance(inner, EzPickle):
            continue
        for name, value in vars(inner).items():
            # A native handle, such as Box2D's world, stays as the constructor has made it.
            with contextlib.suppress(Exception):
                attempt = dict(copies)
                vars(copies[id(inner)])[name] = copy.deepcopy(value, attempt)
                copies = attempt
    return twin


@contextlib.contextmanager
def copying() -> Iterator[None]:
    """Explains why the user's object is copied, where that fails."""
    try:
        yield
    except Exception as error:
        raise InputError(
            f"eval_every needs a second environment, and this one cannot be copied ({error}); "
            "pass a function that builds it"
        ) from error
