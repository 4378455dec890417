"""An environment's spec as plain JSON."""

from typing import Any

import numpy as np

from jaxrl.core.multi_agent import MultiAgentSpec
from jaxrl.core.spaces import (
    ArraySpace,
    Box,
    Dict,
    Discrete,
    MultiBinary,
    MultiDiscrete,
    Space,
    Tuple,
    array_spaces,
)
from jaxrl.core.spec import EnvSpec

_SPACES: dict[str, type[Space]] = {
    kind.__name__: kind for kind in (Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple)
}


def encode_spec(spec: EnvSpec) -> dict[str, Any]:
    """Lets a policy open without its environment."""
    if isinstance(spec, MultiAgentSpec):
        agents = [{"name": name, **encode_spec(spec.agent_spec(name))} for name in spec.agents]
        return {"agents": agents, "max_episode_steps": spec.max_episode_steps}
    return {
        "observation_space": _encode_space(spec.observation_space),
        "action_space": _encode_space(spec.action_space),
        "max_episode_steps": spec.max_episode_steps,
    }


def decode_spec(stored: dict[str, Any]) -> EnvSpec:
    """The inverse of `encode_spec`."""
    if "agents" in stored:
        specs = {agent["name"]: decode_spec(agent) for agent in stored["agents"]}
        return MultiAgentSpec(
            {name: spec.observation_space for name, spec in specs.items()},
            {name: spec.action_space for name, spec in specs.items()},
            stored["max_episode_steps"],
        )
    spaces = (_decode_space(stored[name]) for name in ("observation_space", "action_space"))
    return EnvSpec(next(spaces), next(spaces), stored["max_episode_steps"])


def was_cut_to_32_bits(stored: EnvSpec, spec: EnvSpec) -> bool:
    """Says whether they differ only in Boxes whose integers the first release cut to 32 bits."""
    old, new = (array_spaces(each.observation_space) for each in (stored, spec))
    if old.keys() != new.keys() or stored.action_space != spec.action_space:
        return False

    def is_alike(before: ArraySpace, now: ArraySpace) -> bool:
        was_cut = before.dtype in (np.int32, np.uint32) and now.dtype == np.float32
        return before == now or (
            was_cut and before.shape == now.shape and np.abs([now.low, now.high]).max() >= 2**31
        )

    is_same_limit = stored.max_episode_steps == spec.max_episode_steps
    return is_same_limit and all(is_alike(old[path], new[path]) for path in old)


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
