"""Lets the tests of one file share more than a process does: all robots, and plain objects' traces.

Most of a test's time is tracing, and most tests open, resume or repeat a run. All that is traced
from is in the key, so a run that is resumed with anything else is traced again.
"""

import contextlib
from unittest import mock

import jax

from jaxrl._platform.kept import Kept
from jaxrl.envs import registry
from jaxrl.envs.adapters.brax_family import physics_of
from jaxrl.envs.host.base import HostEnv
from jaxrl.runs import reuse
from jaxrl.studies.digests import digest

_BUILD_ENV = registry._from_id  # noqa: SLF001
_DESCRIBE_ENV = reuse._describe_env  # noqa: SLF001


def _describe_env(config, env, population):
    # A trainer keeps a Python environment, and a robot has too much to hash.
    is_plain = not (isinstance(env, HostEnv) or physics_of(env))
    return _DESCRIBE_ENV(config, env, population) or (digest(env) if is_plain else None)


@contextlib.contextmanager
def sharing():
    robots = {}

    def from_id(env_id, settings):
        if not env_id.startswith(("brax:", "playground:")):
            return _BUILD_ENV(env_id, settings)
        key = repr((env_id, settings, jax.config.values))
        if key not in robots:
            robots[key] = _BUILD_ENV(env_id, settings)
        return robots[key]

    with _patched(from_id, _describe_env, Kept("trainers", 100)):
        yield


def as_for_users():
    """With nothing kept from earlier tests."""
    return _patched(_BUILD_ENV, _DESCRIBE_ENV, Kept("trainers", 8))


@contextlib.contextmanager
def _patched(from_id, describe_env, trainers):
    kept = {"_TRAINERS": trainers, "_ROBOTS": Kept("robots", 4)}
    with (
        mock.patch.object(registry, "_from_id", from_id),
        mock.patch.multiple(reuse, _describe_env=describe_env, **kept),
    ):
        yield
