"""MuJoCo Playground's environments, without the wrappers that cache one initial state."""

import importlib
from collections.abc import Mapping
from typing import Any

import jax

from jaxrl._platform.patches import patch_playground
from jaxrl.core.errors import InputError, missing_extra
from jaxrl.core.types import Key
from jaxrl.core.values import read_value
from jaxrl.envs.brax import viewer_page
from jaxrl.envs.physics import KERNEL, PhysicsEnv
from jaxrl.envs.quiet import quiet_mujoco

# Playground's names for `max_episode_steps` and `action_repeat`.
_LIMIT, _REPEAT = "episode_length", "action_repeat"


class PlaygroundEnv(PhysicsEnv):
    """Adapts an unwrapped `MjxEnv`, whose actions lie in [-1, 1].

    An observation that is a dict stays one, so its `privileged_state` reaches the critics alone.
    """

    def __init__(self, env: Any, kernel: bool | str = True) -> None:
        _playground()
        if _has_training_wrapper(env):
            raise InputError(
                "the Playground environment has its training wrappers, which hide episode ends; "
                "pass what registry.load returns"
            )
        self.playground_env = env
        config = vars(env.unwrapped).get("_config", {})
        self.action_repeat: int = config.get(_REPEAT, 1)
        super().__init__(env, config.get(_LIMIT), kernel)

    def _own_key(self, key: Key) -> Key:
        # Playground keeps the key in its state, and a checkpoint takes plain arrays best.
        return jax.random.key_data(key)

    def viewer(self, states: list[Any], steps_per_state: int) -> str:
        """An episode in Brax's HTML viewer, which unlike MuJoCo's renderer needs no OpenGL."""
        from brax.base import State, Transform
        from brax.io import mjcf

        env = self.playground_env
        try:
            with quiet_mujoco():
                system = mjcf.load_model(env.mj_model)
        except (NotImplementedError, RuntimeError, ValueError) as error:
            raise InputError(f"Brax's viewer cannot show this model: {error}") from error
        poses = [Transform(state.data.xpos[1:], state.data.xquat[1:]) for state in states]
        frames = [State(q=None, qd=None, x=pose, xd=None, contact=None) for pose in poses]
        return viewer_page(system, frames, env.dt * steps_per_state)


def names() -> list[str]:
    """The names in Playground's suites, since its registry's list lacks users' environments."""
    playground = _playground()
    suites = playground.dm_control_suite, playground.locomotion, playground.manipulation
    return sorted(name for suite in suites for name in suite.ALL_ENVS)


def settings(name: str) -> list[str]:
    """The entries of the environment's config, nested ones with dots, and ours."""
    return [*_defaults(name), KERNEL]


def make(name: str, given: dict[str, Any]) -> PlaygroundEnv:
    """Builds an environment from settings that may still be text."""
    defaults = _defaults(name)
    kernel = read_value(KERNEL, given.get(KERNEL, True), bool)
    overrides = {key: _read(key, x, defaults[key]) for key, x in given.items() if key != KERNEL}
    # Playground's own default, Warp, needs an NVIDIA card, and state that is not batched by rows.
    registry = _playground().registry
    if "impl" in registry.get_default_config(name):
        overrides["impl"] = "jax"
    try:
        return PlaygroundEnv(registry.load(name, config_overrides=overrides), kernel)
    except (ValueError, NotImplementedError) as error:
        raise InputError(f"playground:{name} cannot be built with {given}: {error}") from error


def _defaults(name: str) -> dict[str, Any]:
    def flatten(config: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for key, value in config.items():
            is_nested = isinstance(value, Mapping)
            entries |= flatten(value, f"{prefix}{key}.") if is_nested else {prefix + key: value}
        return entries

    entries = flatten(_playground().registry.get_default_config(name).to_dict(), "")
    ours = (_LIMIT, _REPEAT, "impl", "vision")
    return {key: value for key, value in entries.items() if not key.startswith(ours)}


def _read(name: str, value: Any, default: Any) -> Any:
    if isinstance(default, list | tuple):
        kind = tuple[int, ...] if all(type(x) is int for x in default) else tuple[float, ...]
        return type(default)(read_value(name, value, kind))
    return value if default is None else read_value(name, value, type(default))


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
