"""Environments by ID."""

from typing import Any

from jaxrl.core.errors import InputError, refuse_unknown
from jaxrl.core.protocols import Environment
from jaxrl.core.spaces import EnvSpec
from jaxrl.core.values import SIZE, read_value
from jaxrl.envs.brax import BraxEnv, brax_classes, brax_settings, make_brax_env
from jaxrl.envs.classic import CartPole, MountainCarContinuous, Pendulum
from jaxrl.envs.wrappers import ActionRepeat, TimeLimit, Wrapper

BUILT_INS: dict[str, type[Environment]] = {
    "CartPole-v1": CartPole,
    "MountainCarContinuous-v0": MountainCarContinuous,
    "Pendulum-v1": Pendulum,
}
_BRAX = "brax:"
# In order of wrapping: the limit counts the environment's own steps.
_WRAPPERS = {"max_episode_steps": TimeLimit, "action_repeat": ActionRepeat}


def make_env(env: str | Environment | Any, /, **settings: Any) -> Environment:
    """Builds an environment.

    Args:
        env: A built-in's name such as "Pendulum-v1", a Brax ID such as "brax:hopper", an unwrapped
            Brax environment, or an `Environment`.
        **settings: `max_episode_steps` and `action_repeat` for any environment. With an ID, also a
            built-in's physical parameters or a Brax environment's arguments, such as `backend`.
    """
    own = {name: value for name, value in settings.items() if name not in _WRAPPERS}
    if isinstance(env, str):
        built = _from_id(env, own)
    else:
        refuse_unknown("setting for an environment object", own, _WRAPPERS)
        built = _from_object(env)
    for name, wrapper in _WRAPPERS.items():
        if name in settings:
            built = wrapper(built, read_value(name, settings[name], int, SIZE))
    return built


def env_ids() -> list[str]:
    """Every ID that `make_env` takes."""
    return [*BUILT_INS, *(_BRAX + name for name in sorted(brax_classes()))]


def env_settings(env_id: str) -> list[str]:
    """The names of the settings that an ID takes."""
    if env_id in BUILT_INS:
        return [*BUILT_INS[env_id].params.names(), *_WRAPPERS]
    refuse_unknown("environment", [env_id], env_ids())
    return [*brax_settings(brax_classes()[env_id.removeprefix(_BRAX)]), *_WRAPPERS]


def _from_id(env_id: str, settings: dict[str, Any]) -> Environment:
    refuse_unknown(f"{env_id} setting", settings, env_settings(env_id))
    if env_id in BUILT_INS:
        env = BUILT_INS[env_id]()
        env.params = env.params.replace(**settings)
        return env
    return make_brax_env(env_id, brax_classes()[env_id.removeprefix(_BRAX)], settings)


def _from_object(env: Any) -> Environment:
    if isinstance(env, type):
        raise InputError(f"pass an environment, not its class: {env.__name__}()")
    if any(base.__module__ == "brax.envs.base" for base in type(env).__mro__):
        return BraxEnv(env)
    has_methods = all(callable(getattr(env, name, None)) for name in ("reset", "step"))
    if not (has_methods and isinstance(getattr(env, "spec", None), EnvSpec)):
        raise InputError(
            f"{type(env).__name__} is not a pure-JAX environment: it needs a jaxrl.EnvSpec as "
            "`spec`, reset(key, params) and step(state, action, key, params)"
        )
    # `params` is optional for a class that does not inherit it.
    return env if hasattr(env, "params") else Wrapper(env)
