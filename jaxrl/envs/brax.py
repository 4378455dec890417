"""Brax's environments, without its wrappers: those reuse one start and lose final observations."""

import contextlib
import inspect
import io
import logging
import math
import warnings
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxrl.core.errors import InputError
from jaxrl.core.protocols import Environment
from jaxrl.core.spaces import Box, EnvSpec
from jaxrl.core.types import Key, TimeStep
from jaxrl.core.values import ANY_NUMBER, SIZE, read_value

Backend = Literal["generalized", "spring", "positional", "mjx"]
_EPISODE_STEPS = 1000


class BraxEnv(Environment):
    """Adapts an unwrapped `brax.envs.Env`, whose actions lie in [-1, 1]."""

    has_costly_steps = True

    def __init__(self, env: Any) -> None:
        if _has_training_wrapper(env):
            raise InputError(
                "the Brax environment has Brax's training wrappers, which hide episode ends; "
                "build it with brax.envs.get_environment, not create"
            )
        _prepare_brax()
        self.brax_env = env
        # Tracing the physics takes seconds; under `jit` it happens once for all users of it.
        self._reset, self._step = jax.jit(env.reset), jax.jit(env.step)
        obs = jax.eval_shape(self._reset, jax.eval_shape(jax.random.key, 0)).obs
        if not hasattr(obs, "shape"):
            raise InputError("the Brax environment observes a dict; only arrays are supported")
        observations = Box(-math.inf, math.inf, obs.shape, obs.dtype)
        self.spec = EnvSpec(observations, Box(-1, 1, (env.action_size,)), _EPISODE_STEPS)

    def reset(self, key: Key, params: None) -> tuple[Any, jax.Array]:
        state = self._reset(key)
        return state, state.obs

    def step(self, state: Any, action: jax.Array, key: Key, params: None) -> tuple[Any, TimeStep]:
        state = self._step(state, action)
        return state, TimeStep(state.obs, state.reward, state.done > 0, info=state.metrics)

    def viewer(self, states: list[Any], steps_per_state: int) -> str:
        """Brax's interactive HTML page for an episode."""
        from brax.io import html

        if states[0].pipeline_state is None:
            raise InputError("this Brax environment has no physics to show")
        seconds = self.brax_env.dt * steps_per_state
        system = self.brax_env.sys.tree_replace({"opt.timestep": seconds})
        poses = [state.pipeline_state for state in states]
        page: str = html.render(system, poses, height="100vh", colab=False)
        return page


class _NumpyWithOldClip:
    """`jax.numpy` for Brax's fluid model, which still passes the `a_min` that JAX 0.10 removed."""

    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)

    def clip(self, array: jax.Array, *bounds: Any, **named: Any) -> jax.Array:
        return jnp.clip(array, *bounds, **{key.removeprefix("a_"): named[key] for key in named})


def _prepare_brax() -> Any:
    """Imports `brax.envs` quietly, and mends what would get in a user's way."""
    # MJX prints about optional packages, and JAXopt warns: nothing that a user can act on.
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        import brax.envs
        import brax.fluid
        import mujoco

    brax.fluid.jp = _NumpyWithOldClip()
    # Without a handler, MuJoCo writes its warnings to a file in the working directory.
    if mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(logging.getLogger("mujoco").warning)
    return brax.envs


def brax_classes() -> dict[str, type]:
    """Brax's registry, with whatever the user has added to it."""
    return dict(_prepare_brax()._envs)  # noqa: SLF001 - Brax has no public listing.


def brax_settings(env_class: type) -> dict[str, Any]:
    """The type of each setting that a Brax environment takes, going by its default."""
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


def make_brax_env(env_id: str, env_class: type, settings: dict[str, Any]) -> BraxEnv:
    """Builds a Brax environment from settings that may still be text."""
    kinds = brax_settings(env_class)
    settings = {
        key: read_value(key, value, kinds[key], SIZE if key == "n_frames" else ANY_NUMBER)
        for key, value in settings.items()
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Brax System.* not actively being maintained")
        try:
            env = env_class(**settings)
        except (ValueError, NotImplementedError) as error:
            raise InputError(f"{env_id} cannot be built with {settings}: {error}") from error
    return BraxEnv(env)


def _has_training_wrapper(env: Any) -> bool:
    while env is not env.unwrapped:
        if type(env).__module__ == "brax.envs.wrappers.training":
            return True
        env = env.env
    return False
