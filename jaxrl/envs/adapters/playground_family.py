"""The family `playground:`: its IDs, their configs, and the choice between MJX and Warp."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import jax.numpy as jnp

from jaxrl._platform.quiet import without_simulators_notices
from jaxrl.core.errors import InputError
from jaxrl.core.values import SIZE, read_like, read_value
from jaxrl.envs.adapters.playground import (
    ACTION_REPEAT,
    EPISODE_LENGTH,
    NACONMAX,
    PlaygroundEnv,
    import_playground,
)
from jaxrl.envs.adapters.warp import WarpEnv, prepare_warp
from jaxrl.envs.physics.base import KERNEL, with_model
from jaxrl.envs.user_code import inherits_from

_IMPL, _SIM_DT = "impl", "sim_dt"


def names() -> list[str]:
    """The names in Playground's suites, since its registry's list lacks users' environments."""
    return sorted(name for suite in _suites() for name in suite.ALL_ENVS)


def _suites() -> tuple[Any, ...]:
    playground = import_playground()
    return playground.dm_control_suite, playground.locomotion, playground.manipulation


def robot_kind(name: str) -> str | None:
    """`legged` for a locomotion task, and `arms` for a manipulation task."""
    _, locomotion, manipulation = _suites()
    if name in locomotion.ALL_ENVS:
        return "legged"
    return "arms" if name in manipulation.ALL_ENVS else None


def settings(name: str) -> list[str]:
    """The names of the config's entries, dotted where nested, and `kernel`."""
    return [*config_entries(import_playground().registry.get_default_config(name)), KERNEL]


@without_simulators_notices()
def make(name: str, given: dict[str, Any]) -> PlaygroundEnv:
    """Builds an environment from settings that may be unparsed strings."""
    registry = import_playground().registry
    kernel = read_value(KERNEL, given.get(KERNEL, True), bool)
    overrides = read_overrides(registry.get_default_config(name), given)
    try:
        loaded = with_timestep(registry.load(name, config_overrides=overrides), given)
        env = _on_its_impl(loaded, kernel, given.get(NACONMAX))
    except InputError:
        raise
    except (ValueError, NotImplementedError) as error:
        raise InputError(f"playground:{name} cannot be built with {given}: {error}") from error
    env.task = name
    return env


def registry_entry(name: str) -> tuple[Any, str]:
    """What builds a task, and its default config as text."""
    # Playground has no public way to the builder.
    builders = (vars(suite)["_envs"].get(name) for suite in _suites())
    defaults = import_playground().registry.get_default_config(name)
    return next(filter(None, builders), None), repr(defaults.to_dict())


def adapt(env: Any, kernel: bool | str = True, naconmax: Any = None) -> PlaygroundEnv | None:
    """Adapts an `MjxEnv`."""
    is_mjx_env = inherits_from(env, "mujoco_playground._src.mjx_env")
    return _on_its_impl(env, kernel, naconmax) if is_mjx_env else None


def _on_its_impl(env: Any, kernel: bool | str, naconmax: Any) -> PlaygroundEnv:
    from mujoco import mjx

    if getattr(getattr(env, "mjx_model", None), "impl", None) != mjx.Impl.WARP:
        return PlaygroundEnv(env, kernel)
    return WarpEnv(env, read_value(NACONMAX, naconmax, int | None, SIZE))


def with_timestep(env: Any, given: Mapping[str, Any]) -> Any:
    """The environment, with any `sim_dt` in `given` set as the timestep of its MJX model.

    `MjxEnv` derives its substeps from `sim_dt`, but leaves the model's timestep to each subclass.
    """
    if _SIM_DT not in given or not (hasattr(env, "mjx_model") and hasattr(env, _SIM_DT)):
        return env
    model = env.mjx_model
    if math.isclose(model.opt.timestep.item(), env.sim_dt, rel_tol=1e-6):
        return env
    timestep = jnp.full_like(model.opt.timestep, env.sim_dt)
    return with_model(env, model, model.tree_replace({"opt.timestep": timestep}))


def config_entries(config: Any) -> dict[str, Any]:
    """The entries of a `ConfigDict` that are settings, by their dotted names."""

    def flatten(config: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for key, value in config.items():
            is_nested = isinstance(value, Mapping)
            entries |= flatten(value, f"{prefix}{key}.") if is_nested else {prefix + key: value}
        return entries

    entries = flatten(config.to_dict(), "")
    ours = (EPISODE_LENGTH, ACTION_REPEAT, "vision")
    return {key: value for key, value in entries.items() if not key.startswith(ours)}


def read_overrides(config: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Parses Playground's `config_overrides` from settings that may be strings."""
    defaults = config_entries(config)
    overrides = {
        key: read_like(key, x, defaults[key]) for key, x in given.items() if key in defaults
    }
    if _IMPL in defaults:
        # Playground's default, Warp, is fast only on an NVIDIA GPU.
        overrides[_IMPL] = read_value(_IMPL, given.get(_IMPL, "jax"), Literal["jax", "warp"])
        if overrides[_IMPL] == "warp":
            prepare_warp()
    return overrides
