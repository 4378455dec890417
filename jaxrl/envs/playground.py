"""MuJoCo Playground's environments, without the wrappers that cache one initial state."""

import contextlib
import importlib
import io
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxrl._platform.patches import patch_playground
from jaxrl._platform.quiet import quiet_mujoco, without_simulators_notices
from jaxrl.core.errors import InputError, missing_extra
from jaxrl.core.types import Key
from jaxrl.core.values import SIZE, read_like, read_value
from jaxrl.envs.physics import KERNEL, PhysicsEnv, with_model

# Playground's names for `max_episode_steps` and `action_repeat`.
_LIMIT, _REPEAT = "episode_length", "action_repeat"
_IMPL, _SIM_DT = "impl", "sim_dt"
# The size of Warp's contact buffer, over all worlds.
NACONMAX = "naconmax"


class PlaygroundEnv(PhysicsEnv):
    """Adapts an unwrapped `MjxEnv`, whose actions lie in [-1, 1].

    An observation that is a dict stays one, so its `privileged_state` reaches the critics alone.

    Attributes:
        task: Its name in the registry, if it was made by that.
    """

    task: str | None = None

    def __init__(self, env: Any, kernel: bool | str = True) -> None:
        _playground()
        if _has_training_wrapper(env):
            raise InputError(
                "the Playground environment has its training wrappers, which hide episode ends; "
                "pass what registry.load returns"
            )
        self.playground_env = env
        self._config = vars(env.unwrapped).get("_config", {})
        self.action_repeat: int = self._config.get(_REPEAT, 1)
        super().__init__(env, self._config.get(_LIMIT), kernel)

    def model(self) -> tuple[Any, Any, str]:
        return self.playground_env.mjx_model, self.playground_env.mj_model, "mjx"

    def registered_randomizer(self) -> Callable[..., Any] | None:
        """That of its task, or else the one that all tasks of its class have."""
        found = set()
        for suite in _playground().locomotion, _playground().manipulation:
            for name, creator in suite._envs.items():  # noqa: SLF001 - No public list has them.
                kind = getattr(creator, "func", creator)
                is_kin = isinstance(kind, type) and isinstance(self.playground_env.unwrapped, kind)
                if name == self.task or (self.task is None and is_kin):
                    # It prints a line for a task that has none.
                    with contextlib.redirect_stdout(io.StringIO()):
                        found.add(suite.get_domain_randomizer(name))
        return found.pop() if len(found) == 1 else None

    def pose(self, state: Any) -> dict[str, Any]:
        return {name: getattr(state.data, name) for name in ("qpos", "mocap_pos", "mocap_quat")}

    def _info(self, state: Any) -> dict[str, Any]:
        # The manipulation tasks report their reward terms under bare names.
        terms = self._config.get("reward_config", {}).get("scales", {})
        metrics = state.metrics.items()
        return {f"reward/{name}" if name in terms else name: value for name, value in metrics}

    def _own_key(self, key: Key) -> Key:
        # Playground keeps the key in its state, and a checkpoint takes plain arrays best.
        return jax.random.key_data(key)


def names() -> list[str]:
    """The names in Playground's suites, since its registry's list lacks users' environments."""
    playground = _playground()
    suites = playground.dm_control_suite, playground.locomotion, playground.manipulation
    return sorted(name for suite in suites for name in suite.ALL_ENVS)


def settings(name: str) -> list[str]:
    """The entries of the environment's config, nested ones with dots, and ours."""
    return [*config_entries(_playground().registry.get_default_config(name)), KERNEL]


@without_simulators_notices()
def make(name: str, given: dict[str, Any]) -> PlaygroundEnv:
    """Builds an environment from settings that may still be text."""
    registry = _playground().registry
    kernel = read_value(KERNEL, given.get(KERNEL, True), bool)
    overrides = read_overrides(registry.get_default_config(name), given)
    try:
        loaded = with_timestep(registry.load(name, config_overrides=overrides), given)
        env = adapt(loaded, given | {KERNEL: kernel})
    except InputError:
        raise
    except (ValueError, NotImplementedError) as error:
        raise InputError(f"playground:{name} cannot be built with {given}: {error}") from error
    env.task = name
    return env


def adapt(env: Any, given: Mapping[str, Any]) -> PlaygroundEnv:
    """Adapts an `MjxEnv` on either of MJX's implementations."""
    if getattr(getattr(env, "mjx_model", None), "impl", None) != _warp_impl():
        return PlaygroundEnv(env, given.get(KERNEL, True))
    from jaxrl.envs.warp import WarpEnv

    return WarpEnv(env, read_value(NACONMAX, given.get(NACONMAX), int | None, SIZE))


def with_timestep(env: Any, given: Mapping[str, Any]) -> Any:
    """Any environment, with a `sim_dt` that was `given` as the timestep of its MJX model.

    `MjxEnv` counts its substeps by `sim_dt`, but leaves it to each class to tell the model.
    """
    if _SIM_DT not in given or not (hasattr(env, "mjx_model") and hasattr(env, _SIM_DT)):
        return env
    model = env.mjx_model
    if math.isclose(model.opt.timestep.item(), env.sim_dt, rel_tol=1e-6):
        return env
    timestep = jnp.full_like(model.opt.timestep, env.sim_dt)
    return with_model(env, model, model.tree_replace({"opt.timestep": timestep}))


def config_entries(config: Any) -> dict[str, Any]:
    """Those of a `ConfigDict` that are settings, by their dotted names."""

    def flatten(config: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for key, value in config.items():
            is_nested = isinstance(value, Mapping)
            entries |= flatten(value, f"{prefix}{key}.") if is_nested else {prefix + key: value}
        return entries

    entries = flatten(config.to_dict(), "")
    ours = (_LIMIT, _REPEAT, "vision")
    return {key: value for key, value in entries.items() if not key.startswith(ours)}


def read_overrides(config: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The `config_overrides` among settings that may still be text."""
    defaults = config_entries(config)
    overrides = {
        key: read_like(key, x, defaults[key]) for key, x in given.items() if key in defaults
    }
    if _IMPL in defaults:
        # Playground's own default, Warp, is quick on an NVIDIA card only.
        overrides[_IMPL] = read_value(_IMPL, given.get(_IMPL, "jax"), Literal["jax", "warp"])
        if overrides[_IMPL] == "warp":
            from jaxrl.envs.warp import prepare_warp

            prepare_warp()
    return overrides


def _warp_impl() -> Any:
    from mujoco import mjx

    return mjx.Impl.WARP


def _has_training_wrapper(env: Any) -> bool:
    wrapper = _playground().wrapper
    training = wrapper.BraxAutoResetWrapper, wrapper.BraxDomainRandomizationVmapWrapper
    while env is not env.unwrapped:
        if isinstance(env, training) or type(env).__module__ == "brax.envs.wrappers.training":
            return True
        env = env.env
    return False


def _playground() -> Any:
    try:
        with quiet_mujoco():
            playground = importlib.import_module("mujoco_playground")
    except ImportError as error:
        raise missing_extra("MuJoCo Playground", "playground") from error
    patch_playground()
    return playground
