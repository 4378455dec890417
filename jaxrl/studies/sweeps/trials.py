"""A sweep's trials, the groups of them that share a compilation, and the waves of a group."""

import json
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.agents.base import Agent
from jaxrl.agents.registry import make_agent
from jaxrl.envs.families import AnyEnv
from jaxrl.envs.registry import EnvLike, make_env, traced_settings
from jaxrl.ops.trees import named_leaves
from jaxrl.runs.config.presets import ENV_PREFIX
from jaxrl.runs.config.resolve import resolve
from jaxrl.runs.config.settings import Config, RunSettings
from jaxrl.runs.config.stored import encode_config, has_objects
from jaxrl.studies.digests import digest

_WHOLE_OF_ANY_ENV = ("env.max_episode_steps", "env.action_repeat", "env.history", "env.workers")


class Trial(NamedTuple):
    """One choice of the swept settings, with all its seeds."""

    number: int
    config: Config
    env: AnyEnv


class Part(NamedTuple):
    """The seeds of a trial that train in one wave as one run: all, unless they do not fit."""

    trial: int
    seed: int
    num_seeds: int


def setting_kinds(algorithm: str | Agent[Any]) -> dict[str, Any]:
    """The settings' type annotations by name, without environment-specific settings."""
    agent = make_agent(algorithm) if isinstance(algorithm, str) else algorithm
    of_agent = typing.get_type_hints(type(agent))
    return typing.get_type_hints(RunSettings) | of_agent | dict.fromkeys(_WHOLE_OF_ANY_ENV, int)


def resolve_trials(
    algorithm: str | Agent[Any],
    env: EnvLike,
    shared: dict[str, Any],
    by_trial: list[dict[str, Any]],
) -> list[Trial]:
    """A trial for each of the `by_trial` settings, unless it repeats an earlier one."""
    build = building_once(lambda settings: make_env(env, **settings))
    trials: dict[Any, Trial] = {}
    for settings in by_trial:
        config, built = resolve(algorithm, env, shared | settings, lambda _, **x: build(x))
        encoded = encode_config(config)
        objects = [id(x) for name, x in settings.items() if has_objects(encoded.get(name))]
        trials.setdefault((json.dumps(encoded), *objects), Trial(len(trials), config, built))
    return list(trials.values())


def building_once(build: Callable[[dict[str, Any]], AnyEnv]) -> Callable[[dict[str, Any]], AnyEnv]:
    """Caches `build` by settings: an environment can take seconds, and most trials share one."""
    built: dict[str, AnyEnv] = {}

    def build_once(settings: dict[str, Any]) -> AnyEnv:
        if (name := digest(settings)) not in built:
            built[name] = build(settings)
        return built[name]

    return build_once


def group_trials(trials: Sequence[Trial]) -> list[list[Trial]]:
    """Groups of trials that differ only in traced settings, in the order of their first trials."""
    programs: list[Any] = []
    groups: list[list[Trial]] = []
    for trial in trials:
        if (program := _static_part(trial)) not in programs:
            programs.append(program)
            groups.append([])
        groups[programs.index(program)].append(trial)
    return groups


def swept_settings(group: Sequence[Trial]) -> set[str]:
    """The traced settings in which a group's trials differ."""
    first, *others = map(_traced_part, group)
    return {name for other in others for name in other if other[name] != first[name]}


def plan_waves(pending: Sequence[Part], most_members: int) -> list[list[Part]]:
    """The fewest waves, as equal in size as possible, since each new size compiles again."""
    parts = [
        Part(whole.trial, seeds[0], len(seeds))
        for whole in pending
        for seeds in _even_pieces(range(whole.seed, whole.seed + whole.num_seeds), most_members)
    ]
    largest = max(part.num_seeds for part in parts)
    return _even_pieces(parts, most_members // largest)


def _even_pieces(items: Any, longest: int) -> list[Any]:
    count = -(-len(items) // longest)
    return [items[piece[0] : piece[-1] + 1] for piece in np.array_split(range(len(items)), count)]


def _traced_part(trial: Trial) -> dict[str, Any]:
    of_env = traced_settings(trial.config.env_id, trial.env)
    numbers = {ENV_PREFIX + name: value for name, value in of_env.items()}
    return named_leaves(trial.config.agent) | numbers


def _static_part(trial: Trial) -> tuple[Any, ...]:
    config, traced = trial.config, _traced_part(trial)
    of_env = {name: x for name, x in config.env_settings.items() if ENV_PREFIX + name not in traced}
    structure = jax.tree.structure((config.agent, getattr(trial.env, "params", None)))
    return structure, config.run.as_dict(), digest(of_env), trial.env.spec
