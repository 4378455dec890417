"""Lets the tests of one file share robots and traced programs.

Most of a test's time is tracing, and most tests open, resume or repeat a run. All that is traced
from is in the key, so a run that is resumed with anything else is traced again.
"""

import contextlib
import copy
from unittest import mock

import jax

from jaxrl.envs import registry
from jaxrl.envs.adapters.brax_family import physics_of
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.user_code import is_own
from jaxrl.runs import runner
from jaxrl.runs.config.stored import encode_config, has_objects
from jaxrl.studies.digests import digest

# A run's settings that no program depends on.
_OUTSIDE_PROGRAMS = ("steps", "seed", "log_every", "checkpoint_every", "max_seconds")


class Shared:
    def __init__(self):
        self.is_on = True
        self._robots = {}
        self._trainers = {}

    @contextlib.contextmanager
    def in_use(self):
        build_env = registry._from_id  # noqa: SLF001
        build_trainer = runner._make_trainer  # noqa: SLF001

        def from_id(env_id, settings):
            if not (self.is_on and env_id.startswith(("brax:", "playground:"))):
                return build_env(env_id, settings)
            key = _key(env_id, settings)
            if key not in self._robots:
                self._robots[key] = build_env(env_id, settings)
            return self._robots[key]

        def make_trainer(config, env, population, layout, folder, *, is_watched):
            def build():
                return build_trainer(config, env, population, layout, folder, is_watched=is_watched)

            stored = encode_config(config)
            is_named = config.env_id and not is_own(config.env_id)
            # A trainer keeps a Python environment, and a robot has too much to hash.
            is_plain = not (isinstance(env, HostEnv) or physics_of(env))
            has_code = config.algorithm_id or any(map(has_objects, stored.values()))
            if not self.is_on or has_code or not (is_named or is_plain):
                return build()
            # The agent's traced settings are arguments, and its static ones in the structure.
            outside = {*_OUTSIDE_PROGRAMS, *config.agent.names()}
            settings = {name: value for name, value in stored.items() if name not in outside}
            waits = config.run.eval_batch > 1 and not is_watched
            placement = layout.devices, layout.members, layout.data_parallel
            task = env.spec if is_named else digest(env)
            key = _key(settings, task, waits, placement), jax.tree.structure(population)
            if key not in self._trainers:
                self._trainers[key] = build()
            trainer = copy.copy(self._trainers[key])
            trainer.set_population(population)
            return trainer

        with (
            mock.patch.object(registry, "_from_id", from_id),
            mock.patch.object(runner, "_make_trainer", make_trainer),
        ):
            yield


def _key(*parts):
    return repr((parts, jax.config.values))
