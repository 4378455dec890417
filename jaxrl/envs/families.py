"""The families of environments, by the prefixes of their IDs."""

from collections.abc import Callable
from importlib import metadata
from typing import Any, NamedTuple

from jaxrl.core.errors import EnvError, InputError, unknown_name
from jaxrl.core.protocols import Environment
from jaxrl.envs import user_code
from jaxrl.envs.adapters import (
    atari,
    brax_family,
    craftax,
    gym,
    gymnax,
    jaxmarl,
    jumanji,
    mjx,
    pettingzoo,
    playground_family,
)
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.tasks import family as built_in
from jaxrl.envs.tasks.family import BUILT_INS
from jaxrl.envs.tasks.plants import built_in as plants

AnyEnv = Environment | HostEnv

_ENTRY_POINTS = "jaxrl.families"


class Family(NamedTuple):
    """What `register_family` was given, with defaults for the rest. Names lack the prefix."""

    names: Callable[[], list[str]]
    make: Callable[[str, dict[str, Any]], AnyEnv]
    settings: Callable[[str], list[str]]
    adapt: Callable[..., Environment | None]
    has: Callable[[str], bool]
    is_compiled: bool


_FAMILIES: dict[str, Family] = {}
# The prefixes that cannot be registered again.
_RESERVED = {user_code.PREFIX.removesuffix(":")}


def register_family(prefix: str, family: Any) -> None:
    """Makes `PREFIX:NAME` an ID, and lets `make_env` recognise another library's objects.

    A package does the same with an entry point in the group `jaxrl.families`. Its name is the
    prefix, and its object the family, which is imported on first use.

    Args:
        prefix: A Python name. A second call with it replaces the first, as in a notebook.
        family: A module or object with `names()`, which lists the names, and
            `make(name, settings)`, which builds a pure-JAX environment from a dict. It may have
            `settings(name)`, the names of the settings for `make`; `adapt(env)`, which turns one of
            its library's objects into an environment, and gives `None` for any other; and
            `has(name)`, if it takes more names than it lists.
    """
    if prefix in _RESERVED:
        raise InputError(f"the prefix {prefix!r} is jaxrl's; choose another")
    if not (isinstance(prefix, str) and (prefix.isidentifier() or family is built_in)):
        raise InputError(f"a prefix must be a Python name without the colon, not {prefix!r}")
    if isinstance(family, type):
        raise InputError(f"a family must be an object, not its class: pass {family.__name__}()")
    for method in ("names", "make"):
        if not callable(getattr(family, method, None)):
            raise InputError(f"the family {prefix}: needs a function {method}")
    _FAMILIES[prefix] = Family(
        names=family.names,
        make=family.make,
        settings=getattr(family, "settings", lambda name: []),
        adapt=getattr(family, "adapt", lambda env: None),
        has=getattr(family, "has", lambda name: name in family.names()),
        is_compiled=getattr(family, "IS_COMPILED", True),
    )


register_family("", built_in)
register_family("plant", plants)
register_family("brax", brax_family)
register_family("playground", playground_family)
register_family("mjx", mjx)
# Before gymnax, whose adapter would claim a pair of a Craftax environment and its parameters.
register_family("craftax", craftax)
register_family("gymnax", gymnax)
register_family("jumanji", jumanji)
register_family("jaxmarl", jaxmarl)
register_family("gym", gym)
register_family("atari", atari)
register_family("pettingzoo", pettingzoo)
_RESERVED.update(_FAMILIES)


def prefixes() -> list[str]:
    """The prefixes of all families, without importing those of other packages."""
    installed = sorted(metadata.entry_points(group=_ENTRY_POINTS).names)
    return list(dict.fromkeys([*_FAMILIES, *installed]))


def family_named(prefix: str) -> Family:
    """The family of a prefix. The first call imports another package's."""
    if prefix in _FAMILIES:
        return _FAMILIES[prefix]
    installed = metadata.entry_points(group=_ENTRY_POINTS)
    if prefix not in installed.names:
        raise _unknown_prefix(prefix)
    try:
        family = installed[prefix].load()
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise EnvError(
            f"loading {installed[prefix].value} for {prefix}: failed: {cause}"
        ) from error
    register_family(prefix, family)
    return _FAMILIES[prefix]


def full_id(env_id: str) -> str:
    """An ID with its prefix. A bare name that is no built-in's is Gymnasium's."""
    return env_id if env_id in BUILT_INS or ":" in env_id else f"gym:{env_id}"


def is_compiled(env_id: str) -> bool:
    """Whether an ID is of a pure-JAX environment. It imports nothing, which might start JAX."""
    prefix, _ = _split(env_id)
    if prefix in _FAMILIES:
        return _FAMILIES[prefix].is_compiled
    return user_code.is_own(env_id) or prefix in prefixes()


def env_ids(prefix: str) -> list[str]:
    """Every ID of a family."""
    return [f"{prefix}:{name}" if prefix else name for name in family_named(prefix).names()]


def family_of(env: AnyEnv) -> str:
    """The prefix whose presets suit an environment, or "" if none does."""
    return getattr(env, "preset_family", "")


def is_users_family(env_id: str) -> bool:
    """Whether an ID is of a registered family, whose `make` may do anything with its settings."""
    return _split(env_id)[0] not in _RESERVED


def find_family(env_id: str) -> tuple[Family, str]:
    """The family of an ID, and the name within it."""
    if env_id.startswith(":"):
        raise _unknown_prefix("")
    prefix, name = _split(env_id)
    family = family_named(prefix)
    if not family.has(name):
        bare = [*BUILT_INS, *gym.names(), *env_ids("brax")]
        raise unknown_name("environment", env_id, env_ids(prefix) if ":" in env_id else bare)
    return family, name


def _split(env_id: str) -> tuple[str, str]:
    if env_id in BUILT_INS:
        return "", env_id
    prefix, _, name = full_id(env_id).partition(":")
    return prefix, name


def _unknown_prefix(prefix: str) -> InputError:
    known = [*(f"{each}:" for each in prefixes() if each), user_code.PREFIX]
    return unknown_name("prefix", f"{prefix}:", known)
