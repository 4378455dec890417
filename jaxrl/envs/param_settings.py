"""Reads the settings that set an environment's parameters, or ask for their randomisation."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.errors import InputError, unknown_name
from jaxrl.core.protocols import Environment
from jaxrl.core.settings import Settings, has_tracer
from jaxrl.core.values import NON_NEGATIVE, POSITIVE, not_traceable, read_value
from jaxrl.envs import user_code
from jaxrl.envs.adapters.brax_family import physics_of
from jaxrl.envs.imperfections import (
    DELAY,
    DELAYS,
    PERFECT,
    Imperfect,
    MoreParams,
    own_params,
    with_imperfections,
)
from jaxrl.envs.physics.model_fields import MASSES, RANDOMIZATION_FN, USUAL_FIELDS, may_be_field
from jaxrl.envs.randomization import Fixed, Randomized, Range, nominal, param_paths, ranges_of
from jaxrl.envs.traits import require_jax
from jaxrl.envs.wrappers import Wrapper, find_wrapper, without_wrapper
from jaxrl.ops.trees import named_leaves, replace_leaves

RANDOMIZE = "randomize"
# The most that a traced factor is taken to be.
_HUGE = 1e9


def is_randomization(setting: str) -> bool:
    """Whether a setting's name asks for randomisation."""
    return setting.partition(".")[0] in (RANDOMIZE, RANDOMIZATION_FN)


def flat_ranges(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Turns `randomize={"mass": ...}` into `randomize.mass`, as the command line has it."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if name.partition(".")[0] == RANDOMIZE and isinstance(value, Mapping):
            flat = flat_ranges({f"{name}.{key}": x for key, x in value.items()}) | flat
        else:
            flat[name] = value
    return flat


def vary(env: Environment, settings: Mapping[str, Any], owner: str, others: list[str]) -> Any:
    """Applies settings that are parameters, a model's factors, or ask for randomisation.

    `owner` and the names of its `others` are for the error about an unknown one.
    """
    if not settings:
        return env
    values = {name: x for name, x in settings.items() if not is_randomization(name)}
    asked, function = _read_randomization(env, settings)
    earlier = find_wrapper(env, Randomized)
    env = without_wrapper(env, Randomized)
    physics = physics_of(env)
    env = _with_room_for(env, values, asked)
    known = param_paths(env.params)
    fields = [name for name in {**values, **asked} if name not in known]
    for name in fields:
        if not (physics and may_be_field(name)):
            choices = [*known, *(USUAL_FIELDS if physics else ()), *PERFECT]
            if name in values:
                raise unknown_name(owner, name, [*others, *choices])
            raise unknown_name("parameter to randomise", name, choices)
    if fields or function:
        env = _with_model_fields(env, fields, function)

    paths = param_paths(env.params)
    params = env.params
    for name, value in values.items():
        params = replace_leaves(params, {paths[name]: _read_param(env, name, name, value)})
    if values:
        env = Wrapper(env)
        env.params = params
    is_off = read_value(RANDOMIZE, settings.get(RANDOMIZE), bool | None) is False
    # What a user's wrapper draws inside would override these settings.
    if overridden := ranges_of(env).keys() & {paths[name] for name in (*values, *asked)}:
        env = Fixed(env, overridden)
    if is_off:
        env = nominal(env)
    ranges = dict(earlier.ranges) if earlier and not is_off else {}
    # A value that is given later than a range takes its place.
    ranges = {path: ends for path, ends in ranges.items() if path not in map(paths.get, values)}
    ranges |= {paths[name]: _read_range(env, name, given) for name, given in asked.items()}
    if function:
        ranges[paths[RANDOMIZATION_FN]] = True, True
    return Randomized(env, ranges) if ranges else env


def _read_randomization(
    env: Environment, settings: Mapping[str, Any]
) -> tuple[dict[str, Any], Callable[..., Any] | None]:
    """The ranges as they were given, and the function. `randomize=false` leaves neither."""
    switch = read_value(RANDOMIZE, settings.get(RANDOMIZE), bool | None)
    if switch is False:
        return {}, None
    prefix = f"{RANDOMIZE}."
    ranges = {x.removeprefix(prefix): settings[x] for x in settings if x.startswith(prefix)}
    function = settings.get(RANDOMIZATION_FN)
    if user_code.is_own(function):
        function = user_code.import_object(function)
    if not (function is None or callable(function)):
        raise InputError(
            f"{RANDOMIZATION_FN} must be a function, or py:module:function, not {function!r}"
        )
    physics = physics_of(env)
    if function and not physics:
        raise InputError(f"{RANDOMIZATION_FN} needs a Brax or Playground environment")
    if switch and not function:
        function = physics and physics.registered_randomizer()
        if not (function or ranges):
            raise InputError(
                f"{RANDOMIZE}=true takes the function that Playground registers for a task, and "
                f"this one has none; give {RANDOMIZE}.NAME=LOW,HIGH or {RANDOMIZATION_FN}"
            )
    return ranges, function


def _with_room_for(env: Environment, values: dict[str, Any], asked: dict[str, Any]) -> Any:
    """The environment with the delays and the noise that some values and ranges ask for."""
    longest: dict[str, Any] = {}
    for name in PERFECT.keys() - param_paths(own_params(env.params)).keys():
        for setting, given in [(name, values), (f"{RANDOMIZE}.{name}", asked)]:
            if name in given and name in DELAYS:
                if has_tracer(given[name]):
                    raise not_traceable(setting)
                steps = read_value(setting, given[name], tuple[int, ...], DELAY)
                longest[name] = max(*steps, longest.get(name, 0))
            elif name in given:
                if not has_tracer(given[name]):
                    read_value(setting, given[name], tuple[float, ...], NON_NEGATIVE)
                longest[name] = 0
    return with_imperfections(env, longest) if longest else env


def check_choosable(env: Any, name: str, ends: Sequence[float], chooser: str) -> None:
    """Refuses a name that is no parameter of the environment, or values that it cannot take."""
    known = param_paths(require_jax(env, chooser, "Python's have no params").params)
    if name not in known:
        if name in PERFECT or (physics_of(env) and may_be_field(name)):
            raise InputError(f"{chooser} sets {name}, so give env.{name}: the value to evaluate at")
        raise unknown_name(f"parameter for {chooser}", name, known)
    is_whole = jnp.result_type(named_leaves(env.params)[known[name]]).kind != "f"
    for end in ends:
        _read_param(env, name, name, round(end) if is_whole else end)
    imperfect = find_wrapper(env, Imperfect)
    if imperfect and name in DELAYS and not 0 <= min(ends) <= max(ends) <= imperfect.longest[name]:
        raise InputError(f"{chooser} must keep {name} between 0 and the value of env.{name}")


def _with_model_fields(env: Any, names: list[str], function: Callable[..., Any] | None) -> Any:
    if not isinstance(env, Wrapper):
        return env.with_model_fields(names, function)
    changed = copy.copy(env)
    changed.env = _with_model_fields(env.env, names, function)
    params = changed.env.params
    if isinstance(env, Imperfect):
        params = MoreParams.of(params, dict.fromkeys(env.longest, 0))
    changed.params = replace_leaves(params, named_leaves(env.params))
    return changed


def refuse_unused_factors(env: Any, settings: Iterable[str]) -> None:
    """Refuses those of some settings of a built environment that scale only unused rows."""
    physics = physics_of(env)
    if physics is None or physics.fields is None:
        return
    paths = param_paths(env.params)
    values, drawn = named_leaves(env.params), ranges_of(env)
    ranges = {}
    for name in physics.fields.paths:
        low, high = drawn.get(paths[name], [values[paths[name]]] * 2)
        ranges[name] = (0.0, _HUGE) if has_tracer((low, high)) else (low, high)
    for name in (setting.removeprefix(f"{RANDOMIZE}.") for setting in settings):
        if name in ranges:
            physics.refuse_unused(name, ranges)


def _read_range(env: Environment, name: str, given: Any) -> Range:
    setting = f"{RANDOMIZE}.{name}"
    if has_tracer(given):
        ends = tuple(given) if isinstance(given, Sequence) or given.ndim else (given,)
    else:
        ends = read_value(setting, given, tuple[float, ...])
    if len(ends) != 2 or any(map(np.ndim, ends)):
        raise InputError(f"{setting} takes a range LOW,HIGH, such as 0.5,1.5, not {given!r}")
    if not has_tracer(ends) and ends[0] > ends[1]:
        raise InputError(f"{setting} has its ends reversed: write {ends[1]:g},{ends[0]:g}")
    low, high = (
        end if has_tracer(end) else np.ravel(_read_param(env, name, setting, end))[0].item()
        for end in ends
    )
    return low, high


def _read_param(env: Environment, name: str, setting: str, value: Any) -> Any:
    """A value for a parameter, with the type and shape of the one that it replaces."""
    path = param_paths(env.params)[name]
    default = named_leaves(env.params)[path]
    # Only the type and the shape of a traced default are known.
    is_traced = has_tracer(default)
    default = np.zeros(default.shape, default.dtype) if is_traced else np.asarray(default)
    if has_tracer(value):
        return _read_tracer(setting, jnp.asarray(value), default)
    kind = {"b": bool, "i": int, "u": int}.get(default.dtype.kind, float)
    if default.dtype == bool and isinstance(value, float):
        value = f"{value:g}"
    numbers = read_value(setting, value, tuple[kind, ...])  # type: ignore[valid-type]
    if physics_of(env) is not None and may_be_field(name):
        within = POSITIVE if f"{name}.".startswith(MASSES) else NON_NEGATIVE
        read_value(setting, numbers, tuple[float, ...], within)
    _check_count(setting, len(numbers), default)
    if default.shape:
        return np.resize(np.array(numbers, default.dtype), default.shape)
    declared = own_params(env.params)
    if isinstance(declared, Settings) and path in declared.names():
        declared.replace(**{path: numbers[0]})
    return numbers[0]


def _read_tracer(setting: str, value: jax.Array, default: np.ndarray) -> jax.Array:
    if jnp.issubdtype(value.dtype, jnp.floating) and default.dtype.kind in "biu":
        wanted = "true or false" if default.dtype == bool else "a whole number"
        raise InputError(f"{setting} must be {wanted}, not a traced {value.dtype}")
    _check_count(setting, value.size, default)
    return jnp.resize(value, default.shape).astype(jax.dtypes.canonicalize_dtype(default.dtype))


def _check_count(setting: str, count: int, default: np.ndarray) -> None:
    if count not in (1, default.size):
        raise InputError(f"{setting} takes {default.size} number(s), not {count}")
