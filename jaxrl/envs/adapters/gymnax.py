"""gymnax's environments, without the auto-reset that gymnax's `step` computes at every step."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.protocols import Environment
from jaxrl.core.settings import has_tracer
from jaxrl.core.spaces import map_space, zeros
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, PyTree, TimeStep
from jaxrl.core.values import read_value
from jaxrl.envs.tasks.canvas import figure_pixels, plane_pixels
from jaxrl.envs.user_code import import_extra, inherits_from
from jaxrl.ops.trees import cast_like, replace_leaves

_LIMIT = "max_steps_in_episode"


class GymnaxEnv(Environment):
    """Adapts what `gymnax.make` returns. The time limit moves from the parameters to the spec."""

    preset_family = "gymnax"

    def __init__(self, env: Any, params: Any) -> None:
        if not hasattr(type(env), "is_truncated"):
            raise InputError("the gymnax environment must be unwrapped, and of gymnax 1.0 or later")
        self.gymnax_env, self._params = env, params
        # The bounds must be concrete, also under a user's `jit`.
        with jax.ensure_compile_time_eval():
            spaces = env.observation_space(params), env.action_space(params)
        self.spec = EnvSpec(*spaces, int(getattr(params, _LIMIT)))
        # Only floats are traced, since shapes and loops may depend on the other parameters.
        fields = vars(params).items()
        self.params = {name: x for name, x in fields if isinstance(x, float) or has_tracer(x)}

    def reset(self, key: Key, params: PyTree) -> tuple[Any, PyTree]:
        params = self._params.replace(**params)
        obs, state = self.gymnax_env.reset_env(key, params)
        # Some tasks reset a field to an integer or a Python float, and change its type in a step.
        action = zeros(self.spec.action_space)
        stepped = jax.eval_shape(lambda: self.gymnax_env.step_env(key, state, action, params)[1])
        return cast_like(state, stepped), self._shaped(obs)

    def step(self, state: Any, action: jax.Array, key: Key, params: PyTree) -> tuple[Any, TimeStep]:
        env = self.gymnax_env
        params = self._params.replace(**params)
        obs, after, reward, done, info = env.step_env(key, state, action, params)
        terminated = _as_flag(done)
        truncated = jnp.zeros((), bool)
        # gymnax's own tasks keep the time limit out of `done`, and truncate for nothing else.
        if not type(env).__module__.startswith("gymnax.") and hasattr(state, "time"):
            # A `done` that would not also occur at step 0 is caused by the time limit.
            is_late = _as_flag(after.time >= getattr(params, _LIMIT))
            rewound = replace_leaves(state, {"time": jnp.zeros_like(state.time)})
            _, early, _, done_early, _ = env.step_env(key, rewound, action, params)
            terminated &= ~is_late | _as_flag(done_early)
            truncated = _as_flag(env.is_truncated(after, params))
            truncated &= ~is_late | _as_flag(env.is_truncated(early, params))
            truncated |= _as_flag(done) & ~terminated
        info = {name: value for name, value in info.items() if name != "discount"}
        outcome = TimeStep(self._shaped(obs), jnp.reshape(reward, ()), terminated, truncated, info)
        return cast_like(after, state), outcome

    def render(self, state: Any, params: PyTree) -> np.ndarray:
        """The environment's figure if it has `render`, else the observation's planes in colour."""
        params = self._params.replace(**params)
        state = jax.tree.map(jnp.asarray, state)
        if hasattr(self.gymnax_env, "render"):
            return figure_pixels(self.gymnax_env.render(state, params)[0])
        if len(getattr(self.spec.observation_space, "shape", ())) != 3:
            raise InputError(f"gymnax cannot draw {self.gymnax_env.name}")
        return plane_pixels(np.asarray(self.gymnax_env.get_obs(state)))

    def _shaped(self, obs: PyTree) -> PyTree:
        return map_space(
            lambda part, x: jnp.reshape(x, part.shape), self.spec.observation_space, obs
        )


def names() -> list[str]:
    """The names in gymnax's registry."""
    return sorted(_gymnax().registered_envs)


def settings(name: str) -> list[str]:
    """The names of the constructor's arguments and of the environment's parameters."""
    return list(_defaults(name))


def make(name: str, given: dict[str, Any]) -> GymnaxEnv:
    """Builds an environment from settings that may be unparsed strings."""
    defaults = _defaults(name)
    given = {key: read_value(key, value, type(defaults[key])) for key, value in given.items()}
    fields = vars(_gymnax().make(name)[1])
    env, params = _gymnax().make(name, **{key: given[key] for key in given if key not in fields})
    return GymnaxEnv(env, params.replace(**{key: given[key] for key in given if key in fields}))


def adapt(env: Any) -> GymnaxEnv | None:
    """Adapts a gymnax environment, alone or with its parameters as `gymnax.make` returns them."""
    if inherits_from(env, "gymnax.environments.environment"):
        return GymnaxEnv(env, env.default_params)
    if isinstance(env, tuple) and len(env) == 2 and hasattr(env[0], "step_env"):
        return GymnaxEnv(*env)
    return None


def _defaults(name: str) -> dict[str, Any]:
    env, params = _gymnax().make(name)
    arguments = {key: x.default for key, x in inspect.signature(type(env)).parameters.items()}
    return {
        key: value
        for key, value in (arguments | vars(params)).items()
        if isinstance(value, bool | int | float) and key != _LIMIT
    }


def _as_flag(value: Any) -> jax.Array:
    return jnp.asarray(value, bool).reshape(())


def _gymnax() -> Any:
    return import_extra("gymnax", "gymnax", "gymnax")
