"""Gets pictures from Gymnasium's environments, with or without a screen."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import gymnasium

from jaxrl.core.errors import InputError, missing_extra
from jaxrl.envs.rendering.opengl import BACKEND, Renderer, has_screen

_MODE = "rgb_array"


@contextlib.contextmanager
def prepare_rendering(env: Any) -> Iterator[None]:
    """Has an unwrapped environment return pictures for a while, whatever mode it was built with."""
    before = getattr(env, "render_mode", None)
    if before != _MODE and _MODE not in getattr(env, "metadata", {}).get("render_modes", ()):
        raise InputError(f"to be rendered, {type(env).__name__} needs the render mode {_MODE!r}")
    variables = _variables(env)
    users = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    env.render_mode = _MODE
    try:
        yield
    except gymnasium.error.DependencyNotInstalled as error:
        raise missing_extra(f"rendering {type(env).__name__}", "gym") from error
    finally:
        env.render_mode = before
        for name in variables:
            del os.environ[name]
        os.environ.update(users)


def _variables(env: Any) -> dict[str, str]:
    """The variables that keep MuJoCo from opening a window, and pygame quiet on a server."""
    if hasattr(env, "mujoco_renderer"):
        return {BACKEND: _mujoco_backend(os.environ.get(BACKEND))}
    quiet = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}
    return {} if has_screen() else {name: os.environ.get(name, x) for name, x in quiet.items()}


@functools.cache
def _mujoco_backend(wanted: str | None) -> str:
    """Gymnasium draws in this process, so it gets only a backend that has worked in another."""
    with contextlib.closing(Renderer()) as renderer:
        if renderer.backend:
            return renderer.backend
    if wanted:
        raise InputError(f"MuJoCo cannot render here under {BACKEND}={wanted}; unset or change it")
    raise InputError("MuJoCo found no OpenGL that works here; on Linux, install libosmesa6")
