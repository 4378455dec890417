"""Finds the tuned settings for an algorithm and a task."""

import itertools
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import Any

import jax

from jaxrl.core.errors import InputError, unknown_name
from jaxrl.core.values import read_value
from jaxrl.envs.families import full_id

ENV_PREFIX = "env."
ACCELERATOR = "accelerator"
_INHERITS, _SHARED = "inherits", "shared"


def all_presets() -> dict[str, dict[str, dict[str, Any]]]:
    """The tuned settings by algorithm and task, with all that they inherit."""
    text = resources.files(__package__).joinpath("presets.toml").read_text(encoding="utf-8")
    tables = tomllib.loads(text)
    return {
        algorithm: {task: _with_inherited(tables, algorithm, task) for task in tasks}
        for algorithm, tasks in tables.items()
        if algorithm != _SHARED
    }


def _with_inherited(tables: dict[str, Any], algorithm: str, task: str) -> dict[str, Any]:
    own = dict(tables[algorithm][task])
    settings: dict[str, Any] = {}
    for parent in own.pop(_INHERITS, []):
        other, _, name = parent.rpartition("/")
        settings |= _with_inherited(tables, other or algorithm, name)
    return settings | own


def preset(algorithm: str, env_id: str | None, settings: Mapping[str, Any] = {}) -> dict[str, Any]:
    """The tuned settings for a task, or else those for its family, such as `brax:*`, or for `*`.

    A variant, such as `Driving-v0,env.resolution=full`, comes first if the `settings` ask for it.
    On a GPU or TPU, so does `brax:ant,accelerator` before `brax:ant`, and likewise for a family.
    Gymnasium's twin of a built-in task has that task's. Where there are none, an algorithm with
    add-ons has those of the most of its parts that have any.
    """
    task = full_id(env_id) if env_id else ""
    own = [task, task.removeprefix("gym:")]
    asked = [
        f"{name}={value.strip().lower()}"
        for name, value in settings.items()
        if isinstance(value, str)
    ]
    variants = [f"{name},{setting}" for name in own for setting in asked]
    by_task = _by_task(algorithm)
    for name in *variants, *own, f"{task.partition(':')[0]}:*", "*":
        if f"{name},{ACCELERATOR}" in by_task and jax.default_backend() != "cpu":
            return by_task[f"{name},{ACCELERATOR}"]
        if name in by_task:
            return by_task[name]
    return {}


def chosen_preset(
    choice: Any, algorithm: str, env_id: str | None, settings: Mapping[str, Any]
) -> dict[str, Any]:
    """By the setting `preset`: the task's own, none, or that of the task which it names.

    Another task lends all but the settings of its environment, and a family those for the device.
    """
    try:
        wants_own = read_value("preset", choice, bool)
    except InputError:
        pass
    else:
        if not wants_own:
            return {}
        return _for_head(preset(algorithm, env_id, settings), settings)
    by_task, choice = _by_task(algorithm), str(choice)
    if choice.endswith(":*") and (of_family := preset(algorithm, choice)):
        by_task[choice] = of_family
    found = by_task.get(full_id(choice), by_task.get(choice))
    if found is None:
        raise unknown_name(f"{algorithm} preset", choice, [*by_task, "true", "false"])
    is_own = env_id is not None and full_id(env_id) == full_id(choice.partition(",")[0])
    lent = {name: x for name, x in found.items() if is_own or not name.startswith(ENV_PREFIX)}
    return _for_head(lent, settings)


def _for_head(found: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without a head that the user's actor or choice replaces, or the bonus tuned to it."""
    head = found.get("head")
    if head is None or settings.get("head", None if settings.get("actor") else head) == head:
        return found
    return {name: x for name, x in found.items() if name not in ("head", "entropy_coef")}


def _by_task(algorithm: str) -> dict[str, dict[str, Any]]:
    """For each task, the preset of the algorithm with the most of its add-ons that has one."""
    found: dict[str, dict[str, Any]] = {}
    (base, *add_ons), presets = algorithm.split("+"), all_presets()
    for count in range(len(add_ons), -1, -1):
        for chosen in itertools.combinations(add_ons, count):
            found = presets.get("+".join((base, *chosen)), {}) | found
    if "icm" in add_ons:
        # It predicts single steps.
        for settings in found.values():
            settings.pop("n_step", None)
    return found
