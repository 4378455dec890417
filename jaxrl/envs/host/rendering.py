"""Gets pictures from Gymnasium's environments, with or without a screen."""

import contextlib
import ctypes.util
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

import gymnasium

from jaxrl.core.errors import InputError, missing_extra

_MODE = "rgb_array"


@contextlib.contextmanager
def prepare_rendering(env: Any) -> Iterator[None]:
    """Has an unwrapped environment return pictures for a while, whatever mode it was built with."""
    before = getattr(env, "render_mode", None)
    if before != _MODE and _MODE not in getattr(env, "metadata", {}).get("render_modes", ()):
        raise InputError(f"to be rendered, {type(env).__name__} needs the render mode {_MODE!r}")
    unset = {name: x for name, x in _without_a_screen(env).items() if name not in os.environ}
    os.environ.update(unset)
    env.render_mode = _MODE
    try:
        yield
    except gymnasium.error.DependencyNotInstalled as error:
        raise missing_extra(f"rendering {type(env).__name__}", "gym") from error
    finally:
        env.render_mode = before
        for name in unset:
            del os.environ[name]


def _without_a_screen(env: Any) -> dict[str, str]:
    """The variables that keep pygame quiet, and MuJoCo from opening a window, on a server."""
    if sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        return {}
    if not hasattr(env, "mujoco_renderer") or "MUJOCO_GL" in os.environ:
        return {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}
    if (backend := _offscreen_backend()) is None:
        raise InputError("without a screen, MuJoCo renders with OSMesa or EGL; install libosmesa6")
    return {"MUJOCO_GL": backend}


@functools.cache
def _offscreen_backend() -> str | None:
    """OSMesa comes first, since EGL's library may be there without a driver."""
    return next((x.lower() for x in ("OSMesa", "EGL") if ctypes.util.find_library(x)), None)
