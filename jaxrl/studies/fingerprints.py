"""Tells whether a later command has the same objects and code, which a config only names."""

import contextlib
import functools
import random
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from jaxrl.agents.base import Agent
from jaxrl.core.spec import EnvSpec
from jaxrl.envs.adapters import gym, pettingzoo
from jaxrl.envs.host.base import HostEnv, keeping_global_generators
from jaxrl.envs.user_code import import_object, is_own
from jaxrl.runs.config.stored import encode_value, has_objects
from jaxrl.runs.progress import this_machine
from jaxrl.studies.digests import digest

# Digests of objects, by software version and then by setting. Bytecode and libraries' attributes
# change with versions, so only digests from the same software can be compared.
Fingerprints = dict[str, dict[str, str]]

# Maps a Python environment's digest after training, which changes it, to its original fingerprint.
_BEFORE_USE: dict[str, str] = {}


def objects_among(agent: Agent[Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """The agent's class, and the agent's and other settings that are objects or `py:` names."""
    objects = {
        name: import_object(value) if is_own(value) else value
        for name, value in (dict(settings) | agent.as_dict()).items()
        if is_own(value) or has_objects(encode_value(value))
    }
    return objects | {"algorithm": type(agent)}


def take_fingerprints(objects: Mapping[str, Any]) -> Fingerprints:
    """The objects' fingerprints under this software. Resets Gymnasium and PettingZoo objects."""
    return {_software(): {name: _fingerprint(each) for name, each in objects.items()}}


def changed_object(stored: Fingerprints, current: Fingerprints) -> str | None:
    """The name of an object whose fingerprints under the same software differ, or `None`."""
    for software in stored.keys() & current.keys():
        for name in sorted(stored[software].keys() & current[software].keys()):
            if stored[software][name] != current[software][name]:
                return name
    return None


@contextlib.contextmanager
def keeping_fingerprints(objects: list[Any]) -> Iterator[None]:
    """A context whose changes to these objects, as by training, leave their fingerprints alone."""
    distinct = list({id(each): each for each in objects}.values())
    before = [_fingerprint(each) for each in distinct]
    try:
        yield
    finally:
        _BEFORE_USE.update(zip(map(digest, distinct), before, strict=True))


def _fingerprint(value: Any) -> str:
    found = digest(value)
    env = value.recipe[0] if isinstance(value, HostEnv) else value
    if found in _BEFORE_USE or not _is_stepped_in_python(env):
        return _BEFORE_USE.get(found, found)
    # An unseeded episode differs in each process. So may a reset, as when it reads the clock.
    first, second = (_digest_after_reset(value, env) for _ in range(2))
    return _BEFORE_USE.setdefault(second, first if first == second else found)


def _digest_after_reset(value: Any, env: Any) -> str:
    # Training reports a reset that fails.
    with keeping_global_generators(), contextlib.suppress(Exception):
        np.random.seed(0)
        random.seed(0)
        env.reset(seed=0)
    return digest(value)


def _is_stepped_in_python(value: Any) -> bool:
    if isinstance(value, type) or isinstance(getattr(value, "spec", None), EnvSpec):
        return False
    return gym.is_gymnasium(value) or pettingzoo.is_pettingzoo(value)


@functools.cache
def _software() -> str:
    """A digest of the package versions, and of jaxrl's source, which a checkout may change."""
    sources = {path.read_bytes() for path in Path(__file__).parents[1].rglob("*.py")}
    return digest([this_machine(1)["versions"], gymnasium.__version__, sources])
