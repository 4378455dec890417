"""Brax's environments, without its wrappers, which cache resets and lose final observations."""

import inspect
from typing import Any, Literal, get_args

import numpy as np

from jaxrl._platform.patches import patch_brax
from jaxrl._platform.quiet import quiet_mujoco, without_simulators_notices
from jaxrl.core.errors import InputError
from jaxrl.core.values import ANY_NUMBER, SIZE, read_value
from jaxrl.envs.physics.base import KERNEL, PhysicsEnv
from jaxrl.envs.user_code import wrappers_of

Backend = Literal["generalized", "spring", "positional", "mjx"]
_EPISODE_STEPS = 1000
_WITHOUT_SPRING = ("fast", "swimmer")


class BraxEnv(PhysicsEnv):
    """Adapts an unwrapped `brax.envs.Env`, whose actions lie in [-1, 1]."""

    preset_family = "brax"

    def __init__(self, env: Any, kernel: bool | str = True) -> None:
        if any(map(is_training_wrapper, wrappers_of(env))):
            raise InputError(
                "the Brax environment has Brax's training wrappers, which hide episode ends; "
                "build it with brax.envs.get_environment, not create"
            )
        _prepare_brax()
        self.brax_env = env
        # An environment without physics may have an arbitrary `backend`, or none.
        backend = getattr(env, "backend", None)
        self.backend: str | None = backend if backend in get_args(Backend) else None
        super().__init__(env, _EPISODE_STEPS, kernel if self.backend else False)

    def model(self) -> tuple[Any, Any, str]:
        system = getattr(self.brax_env, "sys", None)
        if system is None or self.backend is None:
            raise InputError("this Brax environment has no physics to show or to change")
        return system, system.mj_model, self.backend

    def pose(self, state: Any) -> dict[str, Any]:
        data = state.pipeline_state
        if self.backend == "mjx":
            return {"qpos": data.q, "mocap_pos": data.mocap_pos, "mocap_quat": data.mocap_quat}
        # Under spring and positional, joints give way, so their angles do not place the bodies.
        xpos = np.concatenate([[(0, 0, 0)], data.x.pos])
        xquat = np.concatenate([[(1, 0, 0, 0)], data.x.rot])
        return {"qpos": data.q, "xpos": xpos, "xquat": xquat}


def _prepare_brax() -> Any:
    """Imports `brax.envs` quietly, and applies jaxrl's patches."""
    with quiet_mujoco():
        import brax.envs

        patch_brax()
    return brax.envs


def classes() -> dict[str, type]:
    """Brax's registry, including the environments that the user has registered."""
    return dict(_prepare_brax()._envs)  # noqa: SLF001 - Brax has no public listing.


def names() -> list[str]:
    """The names in Brax's registry."""
    return sorted(classes())


def settings(name: str) -> list[str]:
    """The argument names of the environment's class, and `kernel`."""
    return [*_kinds(classes()[name]), KERNEL]


def has_spring(name: str) -> bool:
    """Whether the task is Brax's own and supports the spring backend. A user's task may not."""
    env_class = classes().get(name, object)
    return env_class.__module__.startswith("brax.") and name not in _WITHOUT_SPRING


def _kinds(env_class: type) -> dict[str, Any]:
    """The type of each setting of a Brax environment, inferred from its default."""
    kinds: dict[str, Any] = {}
    for name, parameter in inspect.signature(env_class).parameters.items():
        default = parameter.default
        if parameter.kind is parameter.VAR_KEYWORD:
            kinds.update(backend=Backend, n_frames=int)
        elif isinstance(default, tuple):
            kinds[name] = tuple[float, ...]
        else:
            kinds[name] = type(default) if isinstance(default, bool | int | float) else object
    return kinds | ({"backend": Backend} if "backend" in kinds else {})


def make(name: str, given: dict[str, Any]) -> BraxEnv:
    """Builds a Brax environment from settings that may be unparsed strings.

    Brax's own tasks default to the spring backend, many times as fast as their classes' default.
    """
    if has_spring(name):
        given = {"backend": "spring"} | given
    env_class = classes()[name]
    kinds = _kinds(env_class)
    kernel = read_value(KERNEL, given.get(KERNEL, True), bool)
    given = {
        key: read_value(key, value, kinds[key], SIZE if key == "n_frames" else ANY_NUMBER)
        for key, value in given.items()
        if key != KERNEL
    }
    with without_simulators_notices():
        try:
            env = env_class(**given)
        except (ValueError, NotImplementedError) as error:
            raise InputError(f"brax:{name} cannot be built with {given}: {error}") from error
    return BraxEnv(env, kernel)


def is_training_wrapper(wrapper: Any) -> bool:
    """Whether a wrapper is one of those that Brax's trainers put on."""
    return type(wrapper).__module__ == "brax.envs.wrappers.training"
