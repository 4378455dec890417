"""Jumanji's environments, with their time limits told from terminations."""

import copy
import inspect
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.protocols import Environment
from jaxrl.core.spaces import Box, Discrete, MultiDiscrete, Space
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import ACTION_MASK, Key, PyTree, TimeStep
from jaxrl.core.values import SIZE, read_value
from jaxrl.envs.tasks.canvas import figure_pixels
from jaxrl.envs.user_code import import_extra, inherits_from

_LIMIT = "time_limit"
# For the tasks that have none. Under their action masks, they end well before it.
_DEFAULT_LIMIT = 10_000


class JumanjiEnv(Environment):
    """Adapts what `jumanji.make` returns. A team is one agent, which gets its rewards' sum."""

    preset_family = "jumanji"

    def __init__(self, env: Any) -> None:
        if env.unwrapped is not env:
            raise InputError("the Jumanji environment must be unwrapped: pass env.unwrapped")
        self.jumanji_env = env
        # Most tasks report their time limit as a termination. A copy without one tells which it is.
        self._unlimited = copy.copy(env)
        vars(self._unlimited)[_LIMIT] = np.iinfo(np.int32).max
        # The bounds must be concrete, also under a user's `jit`.
        with jax.ensure_compile_time_eval():
            spaces = _observation_space(env.observation_spec), _action_space(env)
        self.spec = EnvSpec(*spaces, getattr(env, _LIMIT, None) or _DEFAULT_LIMIT)

    def reset(self, key: Key, params: PyTree) -> tuple[Any, PyTree]:
        state, timestep = self.jumanji_env.reset(key)
        return state, _as_dicts(self.jumanji_env.observation_spec, timestep.observation)

    def step(self, state: Any, action: jax.Array, key: Key, params: PyTree) -> tuple[Any, TimeStep]:
        env = self.jumanji_env
        action = action.astype(env.action_spec.dtype)
        after, timestep = env.step(state, action)
        unlimited = self._unlimited.step(state, action)[1] if hasattr(env, _LIMIT) else timestep
        terminated = unlimited.last() & jnp.all(unlimited.discount == 0)
        truncated = timestep.last() & ~terminated
        obs = _as_dicts(env.observation_spec, timestep.observation)
        reward = jnp.sum(timestep.reward)
        return after, TimeStep(obs, reward, terminated, truncated, timestep.extras or {})

    def render(self, state: Any, params: PyTree) -> np.ndarray:
        """The figure of the environment's viewer, at half its size."""
        from matplotlib import pyplot
        from PIL import Image

        with warnings.catch_warnings():
            # The default viewers return nothing, and try to show a window.
            warnings.filterwarnings("ignore", ".*non-interactive")
            pixels = self.jumanji_env.render(jax.tree.map(jnp.asarray, state))
        pixels = figure_pixels(pyplot.gcf()) if pixels is None else np.array(pixels)[..., :3]
        return np.asarray(Image.fromarray(pixels).reduce(2))


def names() -> list[str]:
    """The names in Jumanji's registry."""
    return sorted(_jumanji().registered_environments())


def settings(name: str) -> list[str]:
    """The names of the constructor's arguments that are numbers or flags."""
    return list(_setting_types(name))


def make(name: str, given: dict[str, Any]) -> JumanjiEnv:
    """Builds an environment from settings that may be unparsed strings."""
    types = _setting_types(name)
    given = {key: read_value(key, value, types[key]) for key, value in given.items()}
    if _LIMIT in given:
        read_value(_LIMIT, given[_LIMIT], int, SIZE)
    return JumanjiEnv(_jumanji().make(name, **given))


def adapt(env: Any) -> JumanjiEnv | None:
    """Adapts a Jumanji environment."""
    return JumanjiEnv(env) if inherits_from(env, "jumanji.env") else None


def _setting_types(name: str) -> dict[str, type]:
    """Read from the class, since building a task may download its data."""
    registration = _jumanji().registration
    task = registration.load(registration._REGISTRY[name].entry_point)  # noqa: SLF001
    arguments = inspect.signature(task).parameters
    types = {key: int if key == _LIMIT else type(x.default) for key, x in arguments.items()}
    return {key: kind for key, kind in types.items() if kind in (bool, int, float)}


def _parts(spec: Any) -> dict[str, Any]:
    """The specs inside a nested one, by name. An array's has none."""
    return {name: x for name, x in vars(spec).items() if inherits_from(x, "jumanji.specs")}


def _as_dicts(spec: Any, value: Any) -> PyTree:
    parts = _parts(spec)
    return {name: _as_dicts(x, getattr(value, name)) for name, x in parts.items()} or value


def _observation_space(spec: Any) -> Any:
    """Boxes only: Jumanji's `DiscreteArray`s include step counts, and values out of their range."""
    return {name: _observation_space(x) for name, x in _parts(spec).items()} or _box(spec)


def _action_space(env: Any) -> Space:
    spec = env.action_spec
    if _parts(spec):
        raise InputError(f"{type(env).__name__}'s action_spec must be one array, not nested")
    if not jnp.issubdtype(spec.dtype, jnp.integer):
        return _box(spec)
    box = _box(spec)
    counts = box.high - box.low + 1
    mask = _parts(env.observation_spec).get(ACTION_MASK)
    if not hasattr(spec, "num_values") and mask and mask.shape[:-1] == spec.shape:
        # MultiCVRP's bound is one too large.
        counts = np.full(spec.shape, mask.shape[-1])
    return MultiDiscrete(counts, box.low) if spec.shape else Discrete(int(counts), int(box.low))


def _box(spec: Any) -> Box:
    low, high = getattr(spec, "minimum", -np.inf), getattr(spec, "maximum", np.inf)
    return Box(low, high, spec.shape, spec.dtype)


def _jumanji() -> Any:
    return import_extra("jumanji", "Jumanji", "jumanji")
