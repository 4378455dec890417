"""Patches Brax and Playground for the versions of JAX and MuJoCo that jaxrl needs."""

import importlib
from typing import Any

import jax
import jax.numpy as jnp

# The modules that pass `clip` the `a_min` or `a_max` that JAX 0.10 removed.
_BRAX_WITH_OLD_CLIP = ("brax.fluid",)
_PLAYGROUND_WITH_OLD_CLIP = (
    "mujoco_playground._src.manipulation.leap_hand.reorient",
    "mujoco_playground._src.manipulation.franka_emika_panda_robotiq.push_cube",
)


class _NumpyWithOldClip:
    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)

    def clip(self, array: jax.Array, *bounds: Any, **named: Any) -> jax.Array:
        return jnp.clip(array, *bounds, **{key.removeprefix("a_"): named[key] for key in named})


class _MujocoOfVersion33:
    """Playground's reacher compares versions as text, by which "3.11" comes before "3.3"."""

    __version__ = "3.3.0"

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("mujoco"), name)


def patch_brax() -> None:
    """Patches Brax's calls of `clip`. Needed up to Brax 0.14.2 at least."""
    _patch_clip(_BRAX_WITH_OLD_CLIP)


def patch_playground() -> None:
    """Patches `clip` calls and reacher's version check. Needed up to Playground 0.2.0 at least."""
    _patch_clip(_PLAYGROUND_WITH_OLD_CLIP)
    reacher = importlib.import_module("mujoco_playground._src.dm_control_suite.reacher")
    vars(reacher)["mujoco"] = _MujocoOfVersion33()


def _patch_clip(modules: tuple[str, ...]) -> None:
    for name in modules:
        vars(importlib.import_module(name))["jp"] = _NumpyWithOldClip()
