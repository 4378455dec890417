"""Gets pictures from Gymnasium's environments."""

import contextlib
from collections.abc import Iterator
from typing import Any

import gymnasium

from jaxrl.core.errors import InputError, missing_extra

_MODE = "rgb_array"


@contextlib.contextmanager
def prepare_rendering(env: Any) -> Iterator[None]:
    """Has an unwrapped environment return pictures for a while, whatever mode it was built with."""
    before = env.render_mode
    if before != _MODE and _MODE not in env.metadata.get("render_modes", ()):
        raise InputError(f"to be drawn, {type(env).__name__} needs the render mode {_MODE!r}")
    env.render_mode = _MODE
    try:
        yield
    except gymnasium.error.DependencyNotInstalled as error:
        raise missing_extra(f"drawing {type(env).__name__}", "gym") from error
    finally:
        env.render_mode = before
