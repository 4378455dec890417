"""Environments by ID."""

from typing import Any

from jaxrl.core.errors import InputError, refuse_unknown, unknown_name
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


def _from_id(env_id: str, settings: dict[str, Any]) -> Environment:
    if env_id in BUILT_INS:
        env = BUILT_INS[env_id]()
        refuse_unknown(f"{env_id} setting", settings, [*env.params.names(), *_WRAPPERS])
        env.params = env.params.replace(**settings)
        return env
    from_brax = {f"brax:{name}": env_class for name, env_class in brax_classes().items()}
    if env_id not in from_brax:
        raise unknown_name("environment", env_id, [*BUILT_INS, *from_brax])
    refuse_unknown(f"{env_id} setting", settings, [*brax_settings(from_brax[env_id]), *_WRAPPERS])
    return make_brax_env(env_id, from_brax[env_id], settings)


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
