"""Environments by ID, or from the objects of other libraries."""

import contextlib
from collections.abc import Callable, Collection
from typing import Any, cast

import jax
from gymnasium.vector import VectorEnv

from jaxrl.core.errors import InputError, unknown_name
from jaxrl.core.mirror import MIRROR
from jaxrl.core.multi_agent import WORLD_STATE
from jaxrl.core.protocols import Environment
from jaxrl.core.settings import has_tracer
from jaxrl.core.spec import EnvSpec
from jaxrl.core.values import SIZE, not_traceable, read_value
from jaxrl.envs import user_code
from jaxrl.envs.adapters import gym, pettingzoo, playground, playground_family
from jaxrl.envs.checked import time_limit
from jaxrl.envs.families import AnyEnv, family_named, find_family, is_users_family, prefixes
from jaxrl.envs.history import HISTORY, History, HostHistory
from jaxrl.envs.host.base import HostEnv, keeping_global_generators
from jaxrl.envs.host.creators import Arguments, first_copy
from jaxrl.envs.host.options import HostOptions
from jaxrl.envs.imperfections import PERFECT
from jaxrl.envs.mirrors import Mirrored, mirrored_spec
from jaxrl.envs.param_settings import (
    RANDOMIZE,
    flat_ranges,
    is_randomization,
    refuse_unused_factors,
    vary,
)
from jaxrl.envs.physics.base import KERNEL
from jaxrl.envs.physics.model_fields import RANDOMIZATION_FN, USUAL_FIELDS, may_be_field
from jaxrl.envs.randomization import param_paths
from jaxrl.envs.user_envs import Creator
from jaxrl.envs.wrappers import (
    ACTION_REPEAT,
    ActionRepeat,
    TimeLimit,
    Wrapper,
    check_wrappers,
    steps_per_action,
)
from jaxrl.ops.trees import named_leaves

# Whatever `make_env` takes.
EnvLike = Any

# In order of wrapping: the limit counts the environment's own steps.
_WRAPPERS: dict[str, Any] = {
    "max_episode_steps": TimeLimit,
    ACTION_REPEAT: ActionRepeat,
    MIRROR: Mirrored,
    HISTORY: History,
}
# The settings that jaxrl applies itself, whoever builds the environment.
COMMON_SETTINGS = (*HostOptions.names(), KERNEL, HISTORY, WORLD_STATE)


def make_env(env: EnvLike, /, **settings: Any) -> Any:
    """Builds an environment.

    Args:
        env: An ID such as "Pendulum-v1", "brax:hopper", "gym:Hopper-v5" or "py:module:Name"; an
            `Environment`; an environment of Gymnasium (single or vector), PettingZoo (parallel),
            Brax, Playground, gymnax, Jumanji, Craftax or a registered family; or a function that
            builds one.
        **settings: `max_episode_steps`, `action_repeat`, `history` and `mirror` for any
            environment, and `workers` for those that Python steps. For the others, `action_delay`,
            `obs_delay`, `obs_noise`, any of their `params`, and `randomize`, a dict of
            `(low, high)` by parameter. For Brax and Playground, `kernel`, `randomization_fn`, and
            factors on the model's fields, such as `body_mass`. With an ID, also its own arguments,
            such as `backend`.

    Returns:
        An `Environment` if it is pure JAX, and otherwise an object with a `spec` that `train` and
        `evaluate` take.
    """
    return remake_env(env, settings, inherited={})


def remake_env(env: EnvLike, settings: dict[str, Any], inherited: dict[str, Any]) -> Any:
    """`make_env`, with those of a run's `COMMON_SETTINGS` that `env` takes and still lacks.

    A factor among the `inherited` settings may be without effect: its run must still open.
    """
    settings = flat_ranges(settings)
    new = [name for name in settings if name not in inherited]
    inherited = _among(COMMON_SETTINGS, inherited)
    if isinstance(env, HostEnv):
        inherited.pop(KERNEL, None)
        if settings:
            raise InputError(f"give {min(settings)} to the make_env that built this environment")
        if not inherited or inherited.keys() <= env.recipe[1].keys():
            return env
        env, settings = env.recipe
    # Building and trying out an environment may seed them.
    with keeping_global_generators():
        if user_code.is_own(env):
            built, settings = _from_own_id(env, settings, inherited)
        elif isinstance(env, str):
            settings = _among(env_settings(env), inherited) | settings if inherited else settings
            built = _from_id(env, settings)
        else:
            built, settings = _from_code(env, settings, inherited)
    if isinstance(built, HostEnv):
        built.recipe = env, settings
    refuse_unused_factors(built, new)
    return built


def env_settings(env_id: str) -> list[str]:
    """The names of the settings that an ID takes, without a `py:` ID's `params`."""
    if user_code.is_own(env_id):
        return [*Creator(env_id).settings, *_WRAPPERS]
    family, name = find_family(env_id)
    of_family = family.settings(name)
    return [*dict.fromkeys([*of_family, *(_WRAPPERS if family.is_compiled else [HISTORY, MIRROR])])]


def traced_settings(env_id: str | None, env: AnyEnv) -> dict[str, float]:
    """The settings that change nothing but a number in `params`, with their values."""
    params = getattr(env, "params", None)
    leaves = named_leaves(params)
    # A constructor may do anything with its arguments.
    arguments: Collection[str] = ()
    if user_code.is_own(env_id):
        arguments, _ = Creator(env_id).split(param_paths(params), COMMON_SETTINGS)
    elif env_id and is_users_family(env_id):
        arguments = env_settings(env_id)
    return {
        name: leaves[path]
        for name, path in param_paths(params).items()
        if isinstance(leaves[path], float) and name not in arguments
    }


def _from_id(env_id: str, settings: dict[str, Any]) -> AnyEnv:
    family, name = find_family(env_id)
    # An environment's own argument of that name is not ours.
    own = {
        x: settings[x] for x in (HISTORY, MIRROR) if x in settings and x in family.settings(name)
    }
    ours = {key: value for key, value in settings.items() if key not in own}
    if not family.is_compiled:
        return _on_host(lambda given: family.make(name, given | own), ours)
    known = env_settings(env_id)
    of_family = _among(family.settings(name), settings)
    varied = {key: value for key, value in settings.items() if key not in known}
    # A built-in family lists its `params`, so a typo shows before the seconds of building.
    for key in () if is_users_family(env_id) else varied:
        if not (is_randomization(key) or key in PERFECT or (KERNEL in known and may_be_field(key))):
            fields = (RANDOMIZATION_FN, *USUAL_FIELDS) if KERNEL in known else ()
            raise unknown_name(f"{env_id} setting", key, [*known, *PERFECT, RANDOMIZE, *fields])
    traced = {key: of_family.pop(key) for key in list(of_family) if has_tracer(of_family[key])}
    if traced and is_users_family(env_id):
        raise not_traceable(min(traced))
    # Under a user's `jit`, a simulator's model would be made of tracers.
    with jax.core.eval_context():
        env, _ = _from_object(family.make(name, of_family), {})
        env = _wrapped(env, ours)
    if fixed := traced.keys() - param_paths(env.params).keys():
        raise not_traceable(min(fixed))
    return cast(AnyEnv, vary(env, traced | varied, f"{env_id} setting", known))


def _from_own_id(
    env_id: str, settings: dict[str, Any], inherited: dict[str, Any]
) -> tuple[AnyEnv, dict[str, Any]]:
    creator = Creator(env_id)
    arguments, others = creator.split(settings, COMMON_SETTINGS)
    with contextlib.nullcontext() if has_tracer(arguments) else jax.core.eval_context():
        env = playground_family.with_timestep(creator.build(arguments, _is_host), arguments)
    built, others = _from_code(env, others, inherited, f"{env_id} setting", creator.settings)
    return built, arguments | others


def _on_host(make: Callable[[dict[str, Any]], Any], settings: dict[str, Any]) -> HostEnv:
    """Builds a Python environment from all settings but those that jaxrl applies around it."""
    others = dict(settings)
    length = read_value(HISTORY, others.pop(HISTORY, 1), int, SIZE)
    if drawn := [name for name in others if name.startswith(f"{RANDOMIZE}.")]:
        raise InputError(f"{drawn[0]} needs a pure-JAX environment; draw it in your own reset")
    mirror = others.pop(MIRROR, None)
    env: HostEnv = make(others)
    if mirror is not None:
        env.spec = mirrored_spec(env, mirror)
    return HostHistory(env, length) if length > 1 else env


def _from_code(
    env: Any,
    settings: dict[str, Any],
    inherited: dict[str, Any],
    owner: str = "setting for an environment object",
    arguments: Collection[str] = (),
) -> tuple[AnyEnv, dict[str, Any]]:
    """From an object or a function, and with the settings that it was built with.

    `owner` and the names of the `arguments` that its ID takes are for errors.
    """
    make = None
    if _is_factory(env):
        function = env
        env, is_users_own = first_copy(function, _is_host)
        make = None if is_users_own else function
    if make is None or isinstance(env, VectorEnv):
        inherited = {name: value for name, value in inherited.items() if name != "workers"}
    if gym.is_gymnasium(env):
        settings = _among([*HostOptions.names(), HISTORY], inherited) | settings
        return _on_host(lambda given: gym.adapt_copies(env, make, given), settings), settings
    if _is_host(env):
        settings = _among([*pettingzoo.OPTIONS, HISTORY], inherited) | settings
        return _on_host(lambda given: pettingzoo.adapt_copies(env, make, given), settings), settings
    compiled, of_adapter = _from_object(env, inherited | settings)
    known = [*_WRAPPERS, *of_adapter]
    settings = _missing_wrappers(compiled, inherited) | settings
    varied = {name: value for name, value in settings.items() if name not in known}
    others = [*known, *arguments, RANDOMIZE]
    return vary(_wrapped(compiled, settings), varied, owner, others), settings


def _is_host(env: Any) -> bool:
    is_ours = isinstance(getattr(env, "spec", None), EnvSpec)
    return gym.is_gymnasium(env) or (pettingzoo.is_pettingzoo(env) and not is_ours)


def _among(names: Collection[str], settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name in names}


def _missing_wrappers(env: Environment, inherited: dict[str, Any]) -> dict[str, Any]:
    """The `inherited` settings whose wrappers an earlier `make_env` has not put on."""
    missing = _among(_WRAPPERS, inherited)
    repeat = steps_per_action(env)
    while isinstance(env, Wrapper):
        missing = {name: x for name, x in missing.items() if not isinstance(env, _WRAPPERS[name])}
        env = env.env
    if "max_episode_steps" in missing:
        limit = read_value("max_episode_steps", missing["max_episode_steps"], int, SIZE)
        missing["max_episode_steps"] = -(-limit // repeat)
    return missing


def _wrapped(env: Environment, settings: dict[str, Any]) -> Environment:
    if isinstance(env, playground.PlaygroundEnv) and env.action_repeat > 1:
        settings = {ACTION_REPEAT: env.action_repeat} | settings
    for name, wrapper in _WRAPPERS.items():
        if name in settings and name == MIRROR:
            env = wrapper(env, settings[name])
        elif name in settings:
            count = read_value(name, settings[name], int, SIZE)
            env = env if (name, count) == (HISTORY, 1) else wrapper(env, count)
        time_limit(env)
    return env


def _is_factory(env: Any) -> bool:
    return isinstance(env, type) or (callable(env) and not hasattr(env, "step"))


def _from_object(env: Any, settings: dict[str, Any]) -> tuple[Environment, list[str]]:
    """A pure-JAX environment, and the names of the settings that its family's adapter takes."""
    has_methods = all(callable(getattr(env, name, None)) for name in ("reset", "step"))
    if has_methods and isinstance(getattr(env, "spec", None), EnvSpec):
        check_wrappers(env)
        # `params` is optional for a class that does not inherit it.
        return env if hasattr(env, "params") else Wrapper(env), []
    for prefix in prefixes():
        adapt = family_named(prefix).adapt
        names = Arguments.of(adapt).named[1:]
        if (adapted := adapt(env, **_among(names, settings))) is not None:
            return _from_object(adapted, {})[0], names
    raise InputError(
        f"{type(env).__name__} is neither a gymnasium.Env nor a pure-JAX environment, which "
        "has a jaxrl.EnvSpec as `spec`, reset(key, params) and step(state, action, key, params)"
    )
