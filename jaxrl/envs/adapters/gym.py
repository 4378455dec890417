"""Adapts a Gymnasium environment, given as an ID, a factory function or an instance."""

import contextlib
import functools
import io
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.envs.registration import load_env_creator

from jaxrl.core.errors import (
    InputError,
    blaming_the_environment,
    missing_extra,
    refuse_unknown,
    unknown_name,
)
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.host.creators import Arguments, build_first
from jaxrl.envs.host.options import HostOptions
from jaxrl.envs.host.singles import SingleEnvs
from jaxrl.envs.host.vectors import VectorEnvs
from jaxrl.envs.user_code import import_extra, import_module

IS_COMPILED = False
_ROBOTICS = ("Fetch", "PointMaze_", "AntMaze_", "HandReach", "HandManipulate", "Adroit", "Franka")


def is_gymnasium(env: Any) -> bool:
    """Whether `env` is a Gymnasium environment, single or vector."""
    return isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv)


def adapt_copies(first: Any, make: Callable[[], Any] | None, given: dict[str, Any]) -> HostEnv:
    """Adapts the instance `first`. Given a factory `make`, closes `first` and uses the factory."""
    with contextlib.nullcontext() if make is None else contextlib.closing(first):
        refuse_unknown("setting for an environment object", given, HostOptions.names())
        kind = SingleEnvs if isinstance(first, gymnasium.Env) else VectorEnvs
        return kind(first, make, HostOptions(**given))


def names() -> list[str]:
    """The IDs currently in Gymnasium's registry."""
    return sorted(gymnasium.registry)


def has(name: str) -> bool:
    """Whether an ID may exist. A "module:Name-v0" may, since the module registers it on import."""
    return ":" in name or is_registered(name)


def is_registered(name: str) -> bool:
    """Whether Gymnasium has the ID, after importing gymnasium-robotics if the ID suggests it."""
    if name not in gymnasium.registry and name.startswith(_ROBOTICS):
        # The import prints notices about unrelated tasks.
        with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
            import_extra("gymnasium_robotics", name, "robotics")
    return name in gymnasium.registry


def settings(name: str) -> list[str]:
    """The host settings, and the named arguments of the environment's class."""
    return [*dict.fromkeys([*HostOptions.names(), *_arguments(name, _find(name)).named])]


def make(name: str, given: dict[str, Any]) -> HostEnv:
    """Builds "Name-v0" or "module:Name-v0"."""
    registration = _find(name)
    ours, arguments = _arguments(name, registration).split(name, given, HostOptions.names())
    options = HostOptions(**ours)
    # Pass the registration, since a worker may lack an ID that only this process has registered.
    build = functools.partial(
        gymnasium.make, registration, max_episode_steps=options.max_episode_steps, **arguments
    )
    with contextlib.closing(build_first(name, build, arguments)) as first:
        return SingleEnvs(first, build, options)


def _find(name: str) -> Registration:
    module, _, env_id = name.rpartition(":")
    if module:
        import_module(module, "gym:my_module:MyEnv-v0")
    if not is_registered(env_id):
        raise unknown_name("Gymnasium environment", env_id, names())
    return gymnasium.registry[env_id]


def _arguments(name: str, registration: Registration) -> Arguments:
    creator: Any = registration.entry_point
    with blaming_the_environment():
        try:
            creator = load_env_creator(creator) if isinstance(creator, str) else creator
        except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
            if str(registration.entry_point).startswith("gymnasium.envs.mujoco"):
                raise missing_extra(name, "gym") from error
            raise InputError(f"{name} needs a package that is missing: {error}") from error
    if creator is None:
        raise InputError(f"{name} is registered as a vector environment only; pass one in Python")
    return Arguments.of(creator)
