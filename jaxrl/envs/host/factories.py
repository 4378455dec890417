"""Tells a function that builds an environment from one that hands out the user's own object."""

import contextlib
import gc
from collections.abc import Callable
from types import FrameType, MethodType
from typing import Any

from jaxrl.envs.host.base import blaming_the_environment


def first_copy(make: Callable[[], Any], is_host: Callable[[Any], bool]) -> tuple[Any, bool]:
    """What `make` gives, and whether that is a host environment which it gives every time.

    `lambda: env` builds nothing, and its object must not be closed. A function that does build may
    start a simulator that exists only once, so a copy that nothing else holds is closed before
    the next is built.
    """
    with blaming_the_environment():
        first = make()
        if not is_host(first) or isinstance(make, type):
            return first, False
        if _is_held_elsewhere(first):
            # If a second cannot be built, the first was no object that is handed out.
            with contextlib.suppress(Exception):
                second = make()
                if _layers(second)[-1] is _layers(first)[-1]:
                    return first, True
                second.close()
            return first, False
        first.close()
        second = make()
        return second, _layers(second)[-1] is _layers(first)[-1]


def _is_held_elsewhere(env: Any) -> bool:
    """Says whether anything but its own wrappers refers to it, and so could hand it out again."""
    layers = _layers(env)
    holders = [holder for layer in layers for holder in gc.get_referrers(layer)]
    own = [layers, *layers, *(getattr(layer, "__dict__", None) for layer in layers)]
    own_ids = set(map(id, own))
    return any(
        id(holder) not in own_ids and not isinstance(holder, FrameType | MethodType)
        for holder in holders
    )


def _layers(env: Any) -> list[Any]:
    """From the outermost wrapper to the environment itself."""
    inner = getattr(env, "unwrapped", env)
    layers = [env]
    while layers[-1] is not inner:
        layers.append(getattr(layers[-1], "env", inner))
    return layers
