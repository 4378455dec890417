"""A run's config as plain JSON. Nothing here stores or runs code."""

import math
import warnings
from typing import Any

from jaxrl.agents.base import Agent
from jaxrl.agents.registry import algorithm_name, is_known, make_agent
from jaxrl.core.errors import InputError
from jaxrl.runs.config import Config, RunSettings, split_settings
from jaxrl.runs.presets import ENV_PREFIX

# Stands where a setting was an object, such as a Flax module, that JSON cannot hold.
OBJECT = "python_object"


def encode_config(config: Config) -> dict[str, Any]:
    """One flat mapping, with the names that `--set` takes."""
    env_settings = {ENV_PREFIX + name: value for name, value in config.env_settings.items()}
    settings = config.run.as_dict() | config.agent.as_dict() | env_settings
    encoded = {name: encode_value(value) for name, value in settings.items()}
    # The preset is applied already; a rerun must not pick up another.
    task = {"algorithm": config.algorithm, "env": config.env_id, "preset": False}
    return task | encoded


def decode_config(stored: dict[str, Any], agent: Agent[Any] | None) -> Config:
    """Rebuilds a config. `agent` supplies the class and the objects that could not be stored."""
    settings = dict(stored)
    algorithm, env_id = settings.pop("algorithm"), settings.pop("env")
    settings.pop("preset", None)
    for_agent, for_env, for_run = split_settings(settings)
    objects = [name for name, value in for_agent.items() if isinstance(value, dict)]
    if not is_known(algorithm) and agent is None:
        raise InputError(f"the run used {algorithm}; open it in Python, with one as agent=")
    base = make_agent(algorithm) if agent is None else agent
    if algorithm_name(base) != algorithm:
        raise InputError(f"the run used {algorithm}, but the agent given is {algorithm_name(base)}")
    if missing := [name for name in objects if getattr(base, name, None) is None]:
        raise InputError(
            f"the run used your own {' and '.join(missing)}; "
            "open it in Python, with an agent that has them as agent="
        )
    for name in objects:
        if (given := encode_value(getattr(base, name))) != for_agent[name]:
            warnings.warn(f"the run's {name} was {for_agent[name]}, not {given}", stacklevel=2)
    plain = {name: value for name, value in for_agent.items() if name not in objects}
    lost = tuple(name for name, value in for_env.items() if has_objects(value))
    return Config(base.replace(**plain), env_id, for_env, RunSettings(**for_run), lost)


def without_objects(
    stored: dict[str, Any], agent: str | Agent[Any], given: dict[str, Any]
) -> dict[str, Any]:
    """Drops the stand-ins for objects from a saved config, if the objects are `given` again."""
    objects = [name for name, value in stored.items() if isinstance(value, dict)]
    lost = [name for name in objects if name not in given and getattr(agent, name, None) is None]
    if lost:
        raise InputError(
            f"the config is of a run with your own {' and '.join(lost)}; "
            "train in Python, with an agent that has them"
        )
    return {name: value for name, value in stored.items() if name not in objects}


def has_objects(stored_value: Any) -> bool:
    """Says whether it is, or holds, the stand-in for an object."""
    is_list = isinstance(stored_value, list)
    return any(map(has_objects, stored_value)) if is_list else isinstance(stored_value, dict)


def encode_value(value: Any) -> Any:
    """One setting, as a stored config has it."""
    if isinstance(value, tuple | list):
        return [encode_value(item) for item in value]
    if hasattr(value, "tolist"):
        return encode_value(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, dict) and OBJECT in value:
        return value
    return {OBJECT: getattr(value, "__name__", type(value).__name__)}
