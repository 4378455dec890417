"""Adapts a PettingZoo parallel environment, given as a name, a factory function or an instance."""

import contextlib
import functools
import importlib.util
import pkgutil
import re
from collections.abc import Callable
from typing import Any

from jaxrl.core.errors import InputError, missing_extra, refuse_unknown, unknown_name
from jaxrl.core.multi_agent import WORLD_STATE
from jaxrl.core.values import read_value
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.host.copies import ParallelEnv
from jaxrl.envs.host.creators import Arguments, build_first
from jaxrl.envs.host.options import HostOptions
from jaxrl.envs.host.parallel import ParallelEnvs
from jaxrl.envs.user_code import import_extra, import_module

IS_COMPILED = False
OPTIONS = ["max_episode_steps", "action_repeat", "workers", "action_mask", WORLD_STATE]
_EXAMPLE = "pettingzoo:mpe2.simple_spread_v4"
_TURN_BASED = "is turn-based, but jaxrl takes parallel environments only"


def is_pettingzoo(env: Any) -> bool:
    """Whether `env` has PettingZoo's interface, parallel or turn-based."""
    is_theirs = any(base.__module__.startswith("pettingzoo.") for base in type(env).__mro__)
    return is_theirs or hasattr(env, "possible_agents")


def adapt_copies(first: Any, make: Callable[[], Any] | None, given: dict[str, Any]) -> ParallelEnvs:
    """Adapts the instance `first`. Given a factory `make`, closes `first` and uses the factory."""
    with contextlib.nullcontext() if make is None else contextlib.closing(first):
        refuse_unknown("setting for an environment object", given, OPTIONS)
        if hasattr(first, "agent_iter"):
            raise InputError(f"{first} {_TURN_BASED}, as from parallel_env()")
        if not hasattr(first, "possible_agents"):
            raise InputError(f"{first} must list all agents that it may have as possible_agents")
        options, reads_state = _read_options(given)
        build = None if make is None else functools.partial(ParallelEnv, make, reads_state)
        return ParallelEnvs(ParallelEnv(lambda: first, reads_state), build, options)


def names() -> list[str]:
    """The modules of `mpe2`, and PettingZoo's registry. Any module with a `parallel_env` works."""
    if (found := importlib.util.find_spec("mpe2")) is None:
        raise missing_extra("mpe2", "pettingzoo")
    modules = pkgutil.iter_modules(found.submodule_search_locations)
    in_mpe2 = [f"mpe2.{x.name}" for x in modules if not x.ispkg and "_v" in x.name]
    return [*in_mpe2, *sorted(_pettingzoo().parallel_registry)]


def has(name: str) -> bool:
    """Always true: any module may have a `parallel_env`, so only `make` can refuse a name."""
    return True


def settings(name: str) -> list[str]:
    """The host settings, and the named arguments of the environment's constructor."""
    return [*dict.fromkeys([*OPTIONS, *_arguments(_creators(name)).named])]


def make(name: str, given: dict[str, Any]) -> HostEnv:
    """Builds a module's `parallel_env`, or an ID of the registry."""
    creators = _creators(name)
    taken = _arguments(creators)
    ours, arguments = taken.split(name, given, OPTIONS)
    # Otherwise the environment's own time limit would cut a longer `max_episode_steps` short.
    options, reads_state = _read_options(ours)
    if "max_cycles" in taken.named and (limit := options.max_episode_steps):
        arguments.setdefault("max_cycles", limit)
    build = functools.partial(creators[0], **arguments)
    env = adapt_copies(build_first(name, build, arguments), build, ours)
    if taken.takes_more or "render_mode" in taken.named:
        drawn = functools.partial(build, render_mode="rgb_array")
        env.make_to_render = functools.partial(ParallelEnv, drawn, reads_state)
    return env


def _read_options(given: dict[str, Any]) -> tuple[HostOptions, bool]:
    """The options of every Python environment, and the setting `world_state`."""
    others = dict(given)
    reads_state = read_value(WORLD_STATE, others.pop(WORLD_STATE, False), bool)
    return HostOptions(**others), reads_state


def _pettingzoo() -> Any:
    return import_extra("pettingzoo", "PettingZoo", "pettingzoo")


def _creators(name: str) -> list[Any]:
    """The environment's constructor, then any `raw_env` that it passes its arguments on to."""
    if {"/", "-"} & set(name):
        return [_registered(name)]
    package = name.partition(".")[0]
    if package in ("mpe2", "pettingzoo") and importlib.util.find_spec(package) is None:
        raise missing_extra(name, "pettingzoo")
    module = import_module(name, _EXAMPLE)
    if not hasattr(module, "parallel_env"):
        fault = _TURN_BASED if hasattr(module, "env") else "has no parallel_env()"
        raise InputError(f"{name} {fault}")
    return [module.parallel_env, getattr(module, "raw_env", module.parallel_env)]


def _registered(name: str) -> Any:
    zoo, env_id = _pettingzoo(), re.sub(r"_v(?=\d+$)", "-v", name)
    if env_id not in zoo.parallel_registry:
        if env_id in zoo.aec_registry:
            raise InputError(f"{name} {_TURN_BASED}")
        raise unknown_name("PettingZoo environment", name, zoo.parallel_registry)
    registration = zoo.parallel_registry[env_id]
    if isinstance(registration.entry_point, str):
        import_module(registration.entry_point.partition(":")[0], _EXAMPLE)
    return registration.make


def _arguments(creators: list[Any]) -> Arguments:
    """The arguments of the first constructor that names any, or else of the last."""
    each = [*map(Arguments.of, creators)]
    return next((arguments for arguments in each if arguments.named), each[-1])
