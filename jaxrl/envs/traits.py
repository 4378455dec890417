"""What the rest of the library needs to know of an environment, whether JAX or Python steps it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxrl.core.errors import InputError
from jaxrl.core.observations import describe_misfit
from jaxrl.core.protocols import Environment
from jaxrl.core.settings import Settings
from jaxrl.envs.adapters.brax_family import backend_of
from jaxrl.envs.history import History
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.imperfections import own_params
from jaxrl.envs.wrappers import find_wrapper, steps_per_action
from jaxrl.ops.trees import named_leaves

# The least that Python takes for a copy with its spaces and its generator.
_BYTES_OF_A_PYTHON_COPY = 2000


class Traits(NamedTuple):
    """Facts about an environment. The defaults hold for one in pure JAX.

    Attributes:
        has_costly_steps: Whether a step costs far more than a small network does.
        stacked_frames: How many frames its images stack, if it moves them on by one a step.
        settings: The settings that the object shows, by name.
        size: The number of copies, where the user's object fixes it.
        is_borrowed: Whether the copies are the user's own object, which exists only once.
        steps_on_devices: Whether more devices step it faster.
        host_bytes: What a copy takes in Python.
        normalizers: The attributes that its wrappers keep statistics in.
        standardization: How a policy can apply those statistics, if it can.
    """

    has_costly_steps: bool
    stacked_frames: int
    settings: Mapping[str, Any]
    size: int | None = None
    is_borrowed: bool = False
    steps_on_devices: bool = True
    host_bytes: int = 0
    normalizers: tuple[str, ...] = ()
    standardization: dict[str, float | None] | None = None


def traits(env: Environment | HostEnv) -> Traits:
    """The traits of an environment from `make_env`."""
    if isinstance(env, HostEnv):
        return Traits(
            has_costly_steps=True,
            stacked_frames=env.stacked_frames,
            settings={**env.arguments, **env.recipe[1]},
            size=env.size,
            is_borrowed=env.is_borrowed,
            steps_on_devices=False,
            host_bytes=_BYTES_OF_A_PYTHON_COPY,
            normalizers=env.normalizers,
            standardization=env.standardization,
        )
    params = getattr(env, "params", None)
    settings = named_leaves(params) | {"backend": backend_of(env)}
    if isinstance(declared := own_params(params), Settings):
        settings |= declared.as_dict()
    # An action that is repeated around the stack moves it on by several frames.
    stacked_frames = getattr(env, "stacked_frames", 0) if steps_per_action(env) == 1 else 0
    if history := find_wrapper(env, History):
        is_repeated = steps_per_action(env) > steps_per_action(history)
        stacked_frames = 0 if is_repeated else history.stacking.stacked_frames
    return Traits(getattr(env, "has_costly_steps", False), stacked_frames, settings)


def explain_misfit(env: Any, value: Any) -> str:
    """The error message for what a compiled step has reported as `MISFIT`."""
    explain = getattr(env, "explain_misfit", None)
    return str(explain(value)) if explain else describe_misfit(value, env.spec)


def require_jax(env: Environment | HostEnv, needed_by: str, remedy: str) -> Environment:
    """The environment, unless Python steps it."""
    if isinstance(env, HostEnv):
        raise InputError(f"{needed_by} needs a pure-JAX environment; {remedy}")
    return env
