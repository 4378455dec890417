"""Finds the preset for an algorithm and a task: a tuned preset, or the general one."""

import contextlib
import itertools
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import Any

import jax

from jaxrl.core.errors import InputError, unknown_name
from jaxrl.core.values import read_value
from jaxrl.envs.adapters.playground_family import robot_kind
from jaxrl.envs.families import find_family, full_id, is_compiled
from jaxrl.runs.config.general_preset import GeneralPreset

ENV_PREFIX = "env."
ACCELERATOR = "accelerator"
GENERAL = "general"
_ROBOT_KINDS = "legged", "arms"
_INHERITS, _SHARED = "inherits", "shared"
# For each add-on, the preset setting that it does not support.
_REFUSED_BY = {"icm": "n_step", "her": "normalize_reward"}

Preset = dict[str, Any] | GeneralPreset


def all_presets() -> dict[str, dict[str, dict[str, Any]]]:
    """The presets by algorithm and task, with their inherited settings filled in."""
    text = resources.files(__package__).joinpath("presets.toml").read_text(encoding="utf-8")
    tables = tomllib.loads(text)
    return {
        algorithm: {task: _with_inherited(tables, algorithm, task) for task in tasks}
        for algorithm, tasks in tables.items()
        if algorithm != _SHARED
    }


def _with_inherited(tables: dict[str, Any], algorithm: str, task: str) -> dict[str, Any]:
    table = dict(tables[algorithm][task])
    settings: dict[str, Any] = {}
    for parent in table.pop(_INHERITS, []):
        other, _, name = parent.rpartition("/")
        settings |= _with_inherited(tables, other or algorithm, name)
    return settings | table


def preset(algorithm: str, env_id: str | None, settings: Mapping[str, Any] = {}) -> dict[str, Any]:
    """The tuned settings for a task, or else for its family, such as `brax:*`, or else for `*`.

    A variant, such as `Driving-v0,env.resolution=full`, comes first if the `settings` ask for it.
    Playground's robots have a kind between task and family: `legged` or `arms`.
    On a GPU or TPU, `TASK,accelerator` comes before `TASK`, for families too. The Gymnasium
    version of a built-in task uses the built-in's preset. An algorithm with add-ons falls back on
    the preset for the largest subset of its add-ons that has one.
    """
    task = full_id(env_id) if env_id else ""
    exact = [task, task.removeprefix("gym:")]
    asked = [
        f"{name}={value.strip().lower()}"
        for name, value in settings.items()
        if isinstance(value, str)
    ]
    variants = [f"{name},{setting}" for name in exact for setting in asked]
    by_task = _by_task(algorithm)
    family, _, own_name = task.partition(":")
    kind = robot_kind(own_name) if family == "playground" else None
    for name in *variants, *exact, kind or "", f"{family}:*", "*":
        if f"{name},{ACCELERATOR}" in by_task and _has_accelerator():
            return by_task[f"{name},{ACCELERATOR}"]
        if name in by_task:
            return by_task[name]
    return {}


def chosen_preset(
    choice: Any, algorithm: str, env_id: str | None, settings: Mapping[str, Any]
) -> Preset:
    """The preset that `choice` selects: the task's own, none, the general one, or another task's.

    Another task's preset comes without its `env.` settings; a family's, or a kind of robot's, is
    chosen for the device.
    """
    try:
        wants_own = read_value("preset", choice, bool)
    except InputError:
        return _named_preset(str(choice), algorithm, env_id, settings)
    if not wants_own:
        return {}
    if tuned := preset(algorithm, env_id, settings):
        return _for_head(tuned, settings)
    general = _general(_by_task(algorithm), env_id)
    if general is None or (env_id and not is_compiled(env_id)):
        return {}
    return GeneralPreset(_for_head(general, settings), _has_accelerator(), is_asked=False)


def _named_preset(
    name: str, algorithm: str, env_id: str | None, settings: Mapping[str, Any]
) -> Preset:
    by_task = _by_task(algorithm)
    task, _, variant = name.partition(",")
    if name.endswith(":*") and (of_family := preset(algorithm, name)):
        by_task[name] = of_family
    elif name in _ROBOT_KINDS and name in by_task and _has_accelerator():
        name = f"{name},{ACCELERATOR}"
    found = by_task.get(full_id(name), by_task.get(name))
    if found is not None and GENERAL not in (task, variant):
        is_own = env_id is not None and full_id(env_id) == full_id(task)
        lent = {key: x for key, x in found.items() if is_own or not key.startswith(ENV_PREFIX)}
        return _for_head(lent, settings)
    general = _general(by_task, env_id if task == GENERAL else task)
    if general is None or variant not in ("", ACCELERATOR, GENERAL) or not _has_general(task):
        raise unknown_name(f"{algorithm} preset", name, [*by_task, "true", "false"])
    on_accelerator = variant == ACCELERATOR or _has_accelerator()
    return GeneralPreset(_for_head(general, settings), on_accelerator, is_asked=True)


def _general(by_task: dict[str, dict[str, Any]], env_id: str | None) -> dict[str, Any] | None:
    """The general preset, in the version for the task's family if there is one."""
    prefix = (env_id or "").partition(":")[0]
    return by_task.get(f"{prefix}:*,{GENERAL}", by_task.get(GENERAL))


def _has_general(task: str) -> bool:
    """Whether `task` selects the general preset: by name, or as a compiled task or family."""
    if task == GENERAL or task.endswith(":*"):
        return task == GENERAL or is_compiled(task)
    with contextlib.suppress(InputError):
        return find_family(task)[0].is_compiled
    return False


def _for_head(found: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """The preset, without `head` and `entropy_coef` if the user's choice replaces its head."""
    head = found.get("head")
    if head is None or settings.get("head", None if settings.get("actor") else head) == head:
        return found
    return {name: x for name, x in found.items() if name not in ("head", "entropy_coef")}


def _by_task(algorithm: str) -> dict[str, dict[str, Any]]:
    """The algorithm's presets by task, each for the largest subset of its add-ons that has one."""
    found: dict[str, dict[str, Any]] = {}
    (base, *add_ons), presets = algorithm.split("+"), all_presets()
    for count in range(len(add_ons), -1, -1):
        for chosen in itertools.combinations(add_ons, count):
            found = presets.get("+".join((base, *chosen)), {}) | found
    for add_on, settings in itertools.product(add_ons, found.values()):
        settings.pop(_REFUSED_BY.get(add_on, ""), None)
    return found


def _has_accelerator() -> bool:
    return jax.default_backend() != "cpu"
