"""An environment's parameters as settings, and domain randomisation (Tobin et al. 2017) of them."""

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.errors import InputError, unknown_name
from jaxrl.core.protocols import Environment
from jaxrl.core.settings import Settings
from jaxrl.core.types import Key, PyTree, TimeStep
from jaxrl.core.values import NON_NEGATIVE, POSITIVE, read_value
from jaxrl.envs import own_code
from jaxrl.envs.brax_family import physics_of
from jaxrl.envs.brax_goals import MODEL
from jaxrl.envs.model_fields import RANDOMIZATION_FN, USUAL_FIELDS, may_be_field
from jaxrl.envs.wrappers import Wrapper, find_wrapper, without_wrapper
from jaxrl.ops.trees import named_leaves, replace_leaves

RANDOMIZE = "randomize"
# The environment's own key stays as it is, so that only the parameters differ from a nominal run.
_STREAM = 2**31 - 3
# A parameter with the first in its name must be positive, unless it has the second too.
_MASS = re.compile("mass|inertia", re.IGNORECASE)
_CHANGE = re.compile("offset|delta|shift|noise|bias|error|add|extra|cent(er|re)", re.IGNORECASE)


class Drawn(NamedTuple):
    """The state of a `Randomized` environment: the inner one's, and the episode's parameters."""

    inner: PyTree
    values: dict[str, jax.Array]


class Randomized(Wrapper):
    """Draws some of the `params` at each reset, uniformly within their `(low, high)`."""

    def __init__(self, env: Environment, ranges: Mapping[str, tuple[Any, Any]]) -> None:
        super().__init__(env)
        self.ranges = dict(sorted(ranges.items()))

    def reset(self, key: Key, params: PyTree) -> tuple[Drawn, PyTree]:
        nominal = named_leaves(params)
        keys = jax.random.split(jax.random.fold_in(key, _STREAM), len(self.ranges))
        values = {
            path: _uniform(own_key, jnp.asarray(nominal[path]), *self.ranges[path])
            for path, own_key in zip(self.ranges, keys, strict=True)
        }
        state, obs = self.env.reset(key, replace_leaves(params, values))
        return Drawn(state, values), obs

    def step(
        self, state: Drawn, action: jax.Array, key: Key, params: PyTree
    ) -> tuple[Drawn, TimeStep]:
        inner, outcome = self.env.step(state.inner, action, key, self.unwrap(state, params)[1])
        return state._replace(inner=inner), outcome

    def set_goal(self, state: Drawn, goal: jax.Array, params: PyTree) -> tuple[Drawn, PyTree]:
        inner, obs = super().set_goal(state.inner, goal, self.unwrap(state, params)[1])
        return state._replace(inner=inner), obs

    def unwrap(self, state: Drawn, params: PyTree) -> tuple[PyTree, PyTree]:
        return state.inner, replace_leaves(params, state.values)


def _uniform(key: Key, like: jax.Array, low: Any, high: Any) -> jax.Array:
    if low == high:
        return jnp.full(like.shape, low, like.dtype)
    if jnp.issubdtype(like.dtype, jnp.floating):
        return jax.random.uniform(key, like.shape, like.dtype, low, high)
    return jax.random.randint(key, like.shape, low, high + 1).astype(like.dtype)


def is_randomized(env: Any) -> bool:
    """Says whether any environment draws its parameters."""
    return find_wrapper(env, Randomized) is not None


def require_randomized(env: Any) -> None:
    """For an evaluation that is asked to be randomised."""
    if not is_randomized(env):
        raise InputError("a randomised evaluation needs env.randomize or env.randomization_fn")


def model_name(env: Any) -> str:
    """What a report says of the environment that it was taken on."""
    return "randomized" if is_randomized(env) else "nominal"


def nominal(env: Any) -> Any:
    """Any environment without its randomisation. A simulator keeps its kernels."""
    return without_wrapper(env, Randomized)


def is_randomization(setting: str) -> bool:
    """Says whether a setting's name is one of those that ask for randomisation."""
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


def ranges_of(env: Any) -> dict[str, list[Any]]:
    """The `[low, high]` of each parameter that any environment draws, by its path."""
    randomized = find_wrapper(env, Randomized)
    return {path: list(ends) for path, ends in randomized.ranges.items()} if randomized else {}


def param_paths(params: PyTree) -> dict[str, str]:
    """By its name as a setting, the path of each leaf that can be set."""
    paths = {path.removeprefix(f"{MODEL}."): path for path in named_leaves(params)}
    return {name or "params": path for name, path in paths.items()}


def vary(env: Environment, settings: Mapping[str, Any], owner: str, others: list[str]) -> Any:
    """Applies settings that are parameters, a model's factors, or ask for randomisation.

    `owner` and the names of its `others` are for the error about an unknown one.
    """
    if not settings:
        return env
    values = {name: x for name, x in settings.items() if not is_randomization(name)}
    asked, function = _read_randomization(env, settings)
    earlier = find_wrapper(env, Randomized)
    env = nominal(env)
    physics = physics_of(env)
    known = param_paths(env.params)
    fields = [name for name in {**values, **asked} if name not in known]
    for name in fields:
        if not (physics and may_be_field(name)):
            choices = [*known, *(USUAL_FIELDS if physics else ())]
            if name in values:
                raise unknown_name(owner, name, [*others, *choices])
            if not choices:
                raise InputError(f"cannot randomise {name!r}: the environment has no params")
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
    ranges = dict(earlier.ranges) if earlier and settings.get(RANDOMIZE) is not False else {}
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
    if own_code.is_own(function):
        function = own_code.import_object(function)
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


def _with_model_fields(env: Any, names: list[str], function: Callable[..., Any] | None) -> Any:
    if not isinstance(env, Wrapper):
        return env.with_model_fields(names, function)
    changed = copy.copy(env)
    changed.env = _with_model_fields(env.env, names, function)
    changed.params = replace_leaves(changed.env.params, named_leaves(env.params))
    return changed


def _read_range(env: Environment, name: str, given: Any) -> tuple[Any, Any]:
    setting = f"{RANDOMIZE}.{name}"
    ends = read_value(setting, given, tuple[float, ...])
    if len(ends) != 2:
        raise InputError(f"{setting} takes a range LOW,HIGH, such as 0.5,1.5, not {given!r}")
    if ends[0] > ends[1]:
        raise InputError(f"{setting} has its ends reversed: write {ends[1]:g},{ends[0]:g}")
    low, high = (np.ravel(_read_param(env, name, setting, end))[0].item() for end in ends)
    return low, high


def _read_param(env: Environment, name: str, setting: str, value: Any) -> Any:
    """A value for a parameter, with the type and shape of the one that it replaces."""
    path = param_paths(env.params)[name]
    default = np.asarray(named_leaves(env.params)[path])
    kind = {"b": bool, "i": int, "u": int}.get(default.dtype.kind, float)
    if default.dtype == bool and isinstance(value, float):
        value = f"{value:g}"
    numbers = read_value(setting, value, tuple[kind, ...])  # type: ignore[valid-type]
    is_factor = physics_of(env) is not None and may_be_field(name)
    is_mass = _MASS.search(name) and not _CHANGE.search(name) and np.all(default > 0)
    if is_mass or is_factor:
        read_value(setting, numbers, tuple[float, ...], POSITIVE if is_mass else NON_NEGATIVE)
    if len(numbers) not in (1, default.size):
        raise InputError(f"{setting} takes {default.size} number(s), not {len(numbers)}")
    if default.shape:
        return np.resize(np.array(numbers, default.dtype), default.shape)
    if isinstance(env.params, Settings) and path in env.params.names():
        env.params.replace(**{path: numbers[0]})
    return numbers[0]
