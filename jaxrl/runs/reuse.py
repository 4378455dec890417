"""Builds a run's robot and its `Trainer`, or takes those of an earlier run in this process.

That skips tracing, so it is only for code that cannot have changed: jaxrl's agents on the IDs of
the libraries. All other code is traced again, and `_platform/compilation.py` then knows its
programs by what they lower to.
"""

import abc
import copy
import json
from collections.abc import Hashable
from typing import Any, Generic, Protocol

import jax

from jaxrl._platform.kept import Kept
from jaxrl.envs.adapters import brax_family, mjx, playground_family
from jaxrl.envs.adapters.brax_family import physics_of
from jaxrl.envs.families import AnyEnv, find_family, is_users_family
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.param_settings import is_randomization
from jaxrl.envs.physics.model_fields import may_be_field
from jaxrl.envs.registry import EnvLike, env_settings, make_env, traced_settings
from jaxrl.envs.user_code import is_own
from jaxrl.envs.wrappers import unwrapped
from jaxrl.kernels.dense import primitive as dense_kernel
from jaxrl.runs.config.settings import Config
from jaxrl.runs.config.stored import encode_value, has_objects
from jaxrl.runs.storage.checkpoint import what_is_saved
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.training import distributed
from jaxrl.training.footprint import check_fits, check_state_fits
from jaxrl.training.host.trainer import HostTrainer
from jaxrl.training.loop import Loop
from jaxrl.training.population import Population
from jaxrl.training.sharding import Layout
from jaxrl.training.trainer import Trainer

_ROBOTS: Kept[AnyEnv] = Kept("robots", 4)
_TRAINERS: Kept[Trainer] = Kept("trainers", 8)
_ROBOT_FAMILIES: dict[str, Any] = {"brax": brax_family, "mjx": mjx, "playground": playground_family}
# A class of the user's may stand behind an ID, once it is in Brax's or Playground's registry.
_LIBRARIES = {"brax", "jaxrl", "mujoco_playground"}
_PYTHONS_BASES = object, abc.ABC, Generic, Protocol


def shared_env(env: EnvLike, /, **settings: Any) -> Any:
    """`make_env`, for a caller that does not change the result or hand it to the user."""
    entry = (
        _registry_entry(env, settings) if isinstance(env, str) and not _has_code(settings) else None
    )
    if entry is None:
        return make_env(env, **settings)
    factors = {}
    if not any(map(is_randomization, settings)):
        others = settings.keys() - env_settings(env)
        factors = {name: settings[name] for name in others if may_be_field(name)}
    key = env, entry, _as_text(settings | dict.fromkeys(factors)), _as_text(jax.config.values)
    if (robot := _ROBOTS.get(key)) is None:
        robot = make_env(env, **settings)
        _ROBOTS.put(key, robot)
        return robot
    return make_env(robot, **factors) if factors else robot


def make_trainer(
    config: Config,
    env: AnyEnv,
    population: Population,
    layout: Layout,
    folder: RunFolder | None,
    *,
    is_watched: bool,
) -> Trainer:
    """A run's traced programs. Refuses a run that will not fit in memory."""
    settings = config.run
    is_host = isinstance(env, HostEnv)
    # An evaluation cannot be deferred if it may end the run, or if goals are plotted at each one.
    is_prompt = is_watched or settings.stop_at_return is not None or config.agent.chooses_goals
    eval_batch = 1 if is_host or is_prompt or settings.eval_every == 0 else settings.eval_batch
    saved_part = what_is_saved(config, folder)
    key = _programs_key(config, env, population, layout, eval_batch)
    if key and (earlier := _TRAINERS.get(key)):
        check_state_fits(config.agent, earlier.loop, layout, saved_part)
        trainer = copy.copy(earlier)
        trainer.set_population(population)
        return trainer

    dense_kernel.build_ahead(config.agent.matmul_precision, config.agent.dense_kernel)
    loop = Loop(config.agent, env, settings.num_envs, settings.train_episode_steps)
    check_fits(config.agent, loop, layout, saved_part, eval_batch * settings.eval_episodes)
    arguments = population, loop, layout, settings.eval_episodes
    if is_host:
        return HostTrainer(*arguments, evaluates_early=bool(settings.eval_every))
    trainer = Trainer(*arguments, eval_batch, config.eval_env(env))
    if key:
        _TRAINERS.put(key, trainer)
    return trainer


def has_library_env(config: Config, env: AnyEnv) -> bool:
    """Whether a run's ID and settings say all there is to know of its pure-JAX environment."""
    env_id = config.env_id
    if env_id is None or is_own(env_id) or is_users_family(env_id) or isinstance(env, HostEnv):
        return False
    return not _has_code(config.env_settings) and _is_library_code(type(_task_of(env)))


def _programs_key(
    config: Config, env: AnyEnv, population: Population, layout: Layout, eval_batch: int
) -> Hashable:
    """All that a run's programs are traced from, or `None` if that includes code of the user's."""
    agent = config.agent
    is_ours = _is_library_code(type(agent)) and not _has_code(agent.as_dict())
    # A process that skipped its tracing could go on without the others.
    if not is_ours or distributed.are_several():
        return None
    if (task := _describe_env(config, env, population)) is None:
        return None
    run = config.run
    return (
        task,
        (run.num_envs, run.train_episode_steps, run.eval_episodes, run.eval_randomized, eval_batch),
        (*layout.devices, layout.members, layout.data_parallel),
        # The structure has the agent's class and its static settings.
        jax.tree.structure(population),
        tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(population)),
        # A notebook may have replaced a method.
        (*_methods(type(agent)), *_methods(type(_task_of(env)))),
        _as_text(jax.config.values),
    )


def _describe_env(config: Config, env: AnyEnv, population: Population) -> Hashable:
    """The ID with those of its settings that are no inputs of the programs, or `None`."""
    if config.is_env_given or not has_library_env(config, env):
        return None
    inputs = traced_settings(config.env_id, env) if population.env_params is not None else {}
    fixed = {name: x for name, x in config.env_settings.items() if name not in inputs}
    # The same robot, which `shared_env` gives only while its registry has the same entry.
    robot = _task_of(env) if physics_of(env) else None
    return config.env_id, robot, env.spec, _as_text(fixed)


def _registry_entry(env_id: str, settings: dict[str, Any]) -> Hashable:
    """What a family of robots builds an ID from, or `None` unless that is a class of its own."""
    family = _ROBOT_FAMILIES.get(env_id.partition(":")[0])
    # A model file of the user's may have changed.
    if family is None or "xml_file" in settings:
        return None
    build, defaults = family.registry_entry(find_family(env_id)[1])
    kind = getattr(build, "func", build)
    is_librarys = isinstance(kind, type) and _is_library_code(kind)
    return (build, defaults, *_methods(kind)) if is_librarys else None


def _task_of(env: Any) -> object:
    """The innermost object, which has the task's code."""
    physics = physics_of(env)
    return physics.task_object if physics else unwrapped(env)


def _is_library_code(kind: type) -> bool:
    bases = (base for base in kind.__mro__ if base not in _PYTHONS_BASES)
    return all(base.__module__.partition(".")[0] in _LIBRARIES for base in bases)


def _methods(kind: type) -> list[Any]:
    return [x for base in kind.__mro__[:-1] for x in vars(base).values() if callable(x)]


def _has_code(settings: dict[str, Any]) -> bool:
    return any(is_own(x) or has_objects(encode_value(x)) for x in settings.values())


def _as_text(settings: dict[str, Any]) -> str:
    return json.dumps(settings, sort_keys=True, default=_exactly)


def _exactly(value: Any) -> Any:
    """NumPy's `repr` would round an array."""
    return value.tolist() if hasattr(value, "tolist") else repr(value)
