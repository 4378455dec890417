"""Craftax's environments, without their auto-reset, and with deaths told from the time limit."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl.core.protocols import Environment
from jaxrl.core.settings import has_tracer
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, PyTree, TimeStep
from jaxrl.core.values import read_value
from jaxrl.envs.user_code import import_extra, inherits_from

_LIMIT = "max_timesteps"
_BASES = "craftax.environment_base.environment_bases"
# Craftax has no registry. The values are the games' packages.
_GAMES = {
    "Craftax-Classic-Pixels-v1": "craftax_classic",
    "Craftax-Classic-Symbolic-v1": "craftax_classic",
    "Craftax-Pixels-v1": "craftax",
    "Craftax-Symbolic-v1": "craftax",
}


class CraftaxEnv(Environment):
    """Adapts a Craftax environment. The time limit moves from the parameters to the spec."""

    preset_family = "craftax"

    def __init__(self, env: Any, params: Any) -> None:
        self.craftax_env = env
        limit = int(getattr(params, _LIMIT))
        self.spec = EnvSpec(env.observation_space(params), env.action_space(params), limit)
        # With the limit out of reach, `done` is a termination.
        self._params = params.replace(**{_LIMIT: np.iinfo(np.int32).max})
        # Only floats are traced, since shapes and loops may depend on the other parameters.
        fields = vars(params).items()
        self.params = {name: x for name, x in fields if isinstance(x, float) or has_tracer(x)}
        # Tracing either takes seconds, and a run needs each several times.
        self._reset, self._step = jax.jit(self._reset_env), jax.jit(self._step_env)

    def reset(self, key: Key, params: PyTree) -> tuple[Any, PyTree]:
        obs, state = self._reset(key, params)
        return state, obs

    def step(self, state: Any, action: jax.Array, key: Key, params: PyTree) -> tuple[Any, TimeStep]:
        obs, after, reward, done, info = self._step(key, state, action, params)
        info = {name: value for name, value in info.items() if name != "discount"}
        return after, TimeStep(obs, reward, done, info=info)

    def render(self, state: Any, params: PyTree) -> np.ndarray:
        """The player's view, as the game draws it."""
        game = type(state).__module__.split(".")[1]
        return np.asarray(_renderer(game)(state)).astype(np.uint8)

    def _reset_env(self, key: Key, params: PyTree) -> Any:
        return self.craftax_env.reset_env(key, self._params.replace(**params))

    def _step_env(self, key: Key, state: Any, action: jax.Array, params: PyTree) -> Any:
        return self.craftax_env.step_env(key, state, action, self._params.replace(**params))


def names() -> list[str]:
    """The names of Craftax's environments."""
    _craftax("craftax_env")
    return list(_GAMES)


def settings(name: str) -> list[str]:
    """The names of the environment's parameters."""
    return list(_defaults(name))


def make(name: str, given: dict[str, Any]) -> CraftaxEnv:
    """Builds an environment from settings that may be unparsed strings."""
    defaults = _defaults(name)
    given = {key: read_value(key, value, type(defaults[key])) for key, value in given.items()}
    with _printing_to_stderr():
        env = _craftax("craftax_env").make_craftax_env_from_name(name, auto_reset=False)
    return CraftaxEnv(env, env.default_params.replace(**given))


def adapt(env: Any) -> CraftaxEnv | None:
    """Adapts a Craftax environment, alone or in a pair with its parameters."""
    if inherits_from(env, _BASES):
        return CraftaxEnv(env, env.default_params)
    if isinstance(env, tuple) and len(env) == 2 and inherits_from(env[0], _BASES):
        return CraftaxEnv(*env)
    return None


def _defaults(name: str) -> dict[str, Any]:
    """Read without building the environment, which for pixels loads the textures."""
    params = _craftax(f"{_GAMES[name]}.envs.craftax_symbolic_env").EnvParams()
    fields = vars(params).items()
    return {key: x for key, x in fields if isinstance(x, bool | int | float) and key != _LIMIT}


@functools.cache
def _renderer(game: str) -> Callable[[Any], jax.Array]:
    size = _craftax(f"{game}.constants").BLOCK_PIXEL_SIZE_IMG
    with _printing_to_stderr():
        return jax.jit(_craftax(f"{game}.renderer").make_craftax_pixel_renderer(size))


def _printing_to_stderr() -> contextlib.AbstractContextManager[Any]:
    """Craftax prints while it loads its textures, and a command's stdout may be parsed."""
    return contextlib.redirect_stdout(sys.stderr)


def _craftax(module: str) -> Any:
    return import_extra(f"craftax.{module}", "Craftax", "craftax")
