"""Tells a function that builds an environment from one that hands out the user's own object."""

import gc
from collections.abc import Callable
from typing import Any

from jaxrl.envs.host.base import blaming_the_environment


def first_copy(make: Callable[[], Any], is_host: Callable[[Any], bool]) -> tuple[Any, bool]:
    """What `make` gives, and whether that is a host environment which it gives every time.

    `lambda: env` builds nothing, and its object must not be closed. A function that does build may
    start a simulator that exists only once, so it never has two copies open here.
    """
    older = gc.get_objects()
    with blaming_the_environment():
        first = make()
        if not is_host(first):
            return first, False
        inner = _unwrapped(first)
        is_new = not any(each is inner for each in older)
        if is_new:
            first.close()
        second = make()
        if _unwrapped(second) is inner:
            return second, True
        if not is_new:
            first.close()
        return second, False


def _unwrapped(env: Any) -> Any:
    return getattr(env, "unwrapped", env)
