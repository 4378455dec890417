"""A run's config and its environment's spec as plain JSON. Code is stored by name only."""

import dataclasses
import math
import warnings
from typing import Any

import numpy as np

from jaxrl.agents.base import Agent
from jaxrl.agents.registry import algorithm_name, is_known, make_agent
from jaxrl.core.errors import InputError
from jaxrl.core.mirror import MIRROR, Mirror, Reflection
from jaxrl.core.multi_agent import MultiAgentSpec
from jaxrl.core.settings import Schedule
from jaxrl.core.spaces import (
    Box,
    Dict,
    Discrete,
    MultiBinary,
    MultiDiscrete,
    Space,
    Tuple,
)
from jaxrl.core.spec import EnvSpec
from jaxrl.envs.user_code import is_own, make_importable
from jaxrl.networks.calls import name_of
from jaxrl.runs.config.presets import ENV_PREFIX
from jaxrl.runs.config.settings import Config, GivenNetworks, RunSettings, split_settings
from jaxrl.runs.storage.migrations import with_backend

# The key of a placeholder for an object, such as a Flax module, that JSON cannot hold.
OBJECT = "python_object"
_SPACES: dict[str, type[Space]] = {
    kind.__name__: kind for kind in (Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple)
}


def encode_config(config: Config) -> dict[str, Any]:
    """The config as one flat JSON mapping, with the names that `--set` takes."""
    env_settings = {ENV_PREFIX + name: value for name, value in config.env_settings.items()}
    settings = config.run.as_dict() | config.agent.as_dict() | env_settings
    encoded = {name: encode_value(value) for name, value in settings.items()}
    # The preset is applied already; a rerun must not pick up another.
    task = {"algorithm": config.algorithm, "env": config.env_id, "preset": False}
    return task | encoded


def decode_without_agent(stored: dict[str, Any]) -> Config:
    """Rebuilds the parts of a config that need none of the user's code. `agent` is `None`."""
    _, for_env, for_run = split_settings(with_backend(stored))
    algorithm_id = stored["algorithm"] if is_own(stored["algorithm"]) else None
    lost = tuple(name for name, value in for_env.items() if has_objects(value))
    if has_objects(for_run.get("init_from")):
        for_run["init_from"] = GivenNetworks(for_run["init_from"][OBJECT])
    agent: Any = None
    return Config(agent, stored["env"], for_env, RunSettings(**for_run), lost, algorithm_id)


def decode_config(stored: dict[str, Any], agent: Agent[Any] | None) -> Config:
    """Rebuilds a config. `agent` supplies the class and the objects that could not be stored."""
    config = decode_without_agent(stored)
    for_agent = split_settings(stored)[0]
    algorithm, algorithm_id = for_agent.pop("algorithm"), config.algorithm_id
    del for_agent["env"]
    for_agent.pop("preset", None)
    objects = [name for name, value in for_agent.items() if isinstance(value, dict)]
    make_importable([algorithm] if agent is None else [], config.run.import_path)
    if not (is_known(algorithm) or algorithm_id) and agent is None:
        raise InputError(f"the run used {algorithm}; open it in Python, with one as agent=")
    base = make_agent(algorithm) if agent is None else agent
    if not algorithm_id and algorithm_name(base) != algorithm:
        raise InputError(f"the run used {algorithm}, but the agent given is {algorithm_name(base)}")
    # Acting needs no learning rate.
    unknown = {
        name: Schedule(None, for_agent[name][OBJECT])
        for name in objects
        if name.endswith("learning_rate") and not _has_object(base, name)
    }
    base = base.replace(**unknown)
    if missing := [name for name in objects if not _has_object(base, name)]:
        raise InputError(
            f"the run used your own {' and '.join(missing)}; "
            "open it in Python, with an agent that has them as agent="
        )
    for name in objects:
        if (given := encode_value(getattr(base, name))) != for_agent[name]:
            warnings.warn(f"the run's {name} was {for_agent[name]}, not {given}", stacklevel=2)
    plain = {name: value for name, value in for_agent.items() if name not in objects}
    return dataclasses.replace(config, agent=base.replace(**plain))


def without_objects(
    stored: dict[str, Any], agent: str | Agent[Any], given: dict[str, Any]
) -> dict[str, Any]:
    """Drops the object placeholders from a saved config. The objects must be supplied again."""
    objects = [name for name, value in stored.items() if isinstance(value, dict)]
    lost = [name for name in objects if name not in given and not _has_object(agent, name)]
    # Importing a `py:` algorithm supplies the agent's objects.
    lost = [name for name in lost if name.startswith(ENV_PREFIX) or not is_own(agent)]
    if "init_from" in objects and "init_from" not in given:
        raise InputError("the config is of a run that began from networks in memory; set init_from")
    if lost:
        raise InputError(
            f"the config is of a run with your own {' and '.join(lost)}; "
            "train in Python, with an agent that has them"
        )
    return {name: value for name, value in stored.items() if name not in objects}


def has_objects(stored_value: Any) -> bool:
    """Whether a stored value is or contains an object placeholder."""
    is_list = isinstance(stored_value, list)
    return any(map(has_objects, stored_value)) if is_list else isinstance(stored_value, dict)


def _has_object(agent: str | Agent[Any], name: str) -> bool:
    """Whether the agent's setting is an object: a plain number cannot stand in for a schedule."""
    return has_objects(encode_value(getattr(agent, name, None)))


def encode_value(value: Any) -> Any:
    """A setting's value as JSON, with a placeholder for any object."""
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
    return {OBJECT: name_of(value)}


def encode_spec(spec: EnvSpec) -> dict[str, Any]:
    """The spec as JSON, so that a policy can be loaded without its environment."""
    if isinstance(spec, MultiAgentSpec):
        agents = [{"name": name, **encode_spec(spec.agent_spec(name))} for name in spec.agents]
        stored: dict[str, Any] = {"agents": agents, "max_episode_steps": spec.max_episode_steps}
        if spec.state_space is not None:
            stored["state_space"] = _encode_space(spec.state_space)
        return stored | ({"team_reward": True} if spec.team_reward else {})
    stored = {
        "observation_space": _encode_space(spec.observation_space),
        "action_space": _encode_space(spec.action_space),
        "max_episode_steps": spec.max_episode_steps,
    }
    if spec.mirror:
        reflections = *spec.mirror.parts, spec.mirror.action
        stored[MIRROR] = [[list(each.sources), list(each.signs)] for each in reflections]
    return stored


def decode_spec(stored: dict[str, Any]) -> EnvSpec:
    """The inverse of `encode_spec`."""
    if "agents" in stored:
        specs = {agent["name"]: decode_spec(agent) for agent in stored["agents"]}
        return MultiAgentSpec(
            {name: spec.observation_space for name, spec in specs.items()},
            {name: spec.action_space for name, spec in specs.items()},
            stored["max_episode_steps"],
            state_space=_decode_space(stored["state_space"]) if "state_space" in stored else None,
            team_reward=stored.get("team_reward", False),
        )
    spaces = (_decode_space(stored[name]) for name in ("observation_space", "action_space"))
    spec = EnvSpec(next(spaces), next(spaces), stored["max_episode_steps"])
    if MIRROR not in stored:
        return spec
    *parts, action = (Reflection(*map(tuple, each)) for each in stored[MIRROR])
    return spec.with_mirror(Mirror(tuple(parts), action))


def _encode_space(space: Space) -> dict[str, Any]:
    """The space's `kind`, and the arguments of that class."""

    def encode(bound: np.ndarray) -> Any:
        is_uniform = bound.size and np.all(bound == bound.flat[0])
        compact = bound.flat[0] if is_uniform else bound
        # JSON has no infinity; NumPy reads it back from text.
        return (compact if np.isfinite(compact).all() else compact.astype(str)).tolist()

    arguments: dict[str, Any]
    match space:
        case Dict():
            arguments = {"spaces": {name: _encode_space(x) for name, x in space.spaces.items()}}
        case Tuple():
            arguments = {"spaces": list(map(_encode_space, space.spaces))}
        case Discrete():
            arguments = {"n": space.n, "start": space.start}
        case MultiDiscrete():
            arguments = {"nvec": space.nvec.tolist(), "start": encode(space.low)}
        case MultiBinary():
            arguments = {"n": space.shape}
        case _:
            bounds = {"low": encode(space.low), "high": encode(space.high)}
            arguments = bounds | {"shape": space.shape, "dtype": space.dtype.name}
    kind = next(name for name, known in _SPACES.items() if isinstance(space, known))
    return {"kind": kind, **arguments}


def _decode_space(stored: dict[str, Any]) -> Space:
    arguments = {name: value for name, value in stored.items() if name != "kind"}
    if isinstance(parts := stored.get("spaces"), dict):
        arguments["spaces"] = {name: _decode_space(part) for name, part in parts.items()}
    elif parts is not None:
        arguments["spaces"] = list(map(_decode_space, parts))
    return _SPACES[stored["kind"]](**arguments)
