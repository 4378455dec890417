"""MuJoCo Playground's environments, without the wrappers that cache one initial state."""

import contextlib
import io
from collections.abc import Callable
from typing import Any

import jax

from jaxrl._platform.patches import patch_playground
from jaxrl._platform.quiet import quiet_mujoco
from jaxrl.core.errors import InputError
from jaxrl.core.types import Key
from jaxrl.envs.adapters.brax import is_training_wrapper
from jaxrl.envs.physics.base import PhysicsEnv
from jaxrl.envs.user_code import import_extra, wrappers_of

# Playground's names for `max_episode_steps` and `action_repeat`.
EPISODE_LENGTH, ACTION_REPEAT = "episode_length", "action_repeat"
# The size of Warp's contact buffer, over all worlds.
NACONMAX = "naconmax"


class PlaygroundEnv(PhysicsEnv):
    """Adapts an unwrapped `MjxEnv`, whose actions lie in [-1, 1].

    Dict observations stay dicts, so that only the critics see `privileged_state`.

    Attributes:
        task: The environment's name in Playground's registry, if it was loaded by name.
    """

    preset_family = "playground"
    task: str | None = None

    def __init__(self, env: Any, kernel: bool | str = True) -> None:
        wrapper = import_playground().wrapper
        training = wrapper.BraxAutoResetWrapper, wrapper.BraxDomainRandomizationVmapWrapper
        if any(isinstance(x, training) or is_training_wrapper(x) for x in wrappers_of(env)):
            raise InputError(
                "the Playground environment has its training wrappers, which hide episode ends; "
                "pass what registry.load returns"
            )
        self.playground_env = env
        self._config = vars(env.unwrapped).get("_config", {})
        self.action_repeat: int = self._config.get(ACTION_REPEAT, 1)
        super().__init__(env, self._config.get(EPISODE_LENGTH), kernel)

    def model(self) -> tuple[Any, Any, str]:
        return self.playground_env.mjx_model, self.playground_env.mj_model, "mjx"

    def registered_randomizer(self) -> Callable[..., Any] | None:
        """The task's domain randomizer or, without a task name, the one its class's tasks share."""
        found = set()
        for suite in import_playground().locomotion, import_playground().manipulation:
            for name, creator in suite._envs.items():  # noqa: SLF001 - No public list has them.
                kind = getattr(creator, "func", creator)
                is_kin = isinstance(kind, type) and isinstance(self.playground_env.unwrapped, kind)
                if name == self.task or (self.task is None and is_kin):
                    # Playground prints a line for a task without a randomizer.
                    with contextlib.redirect_stdout(io.StringIO()):
                        found.add(suite.get_domain_randomizer(name))
        return found.pop() if len(found) == 1 else None

    def pose(self, state: Any) -> dict[str, Any]:
        return {name: getattr(state.data, name) for name in ("qpos", "mocap_pos", "mocap_quat")}

    def _info(self, state: Any) -> dict[str, Any]:
        # The manipulation tasks report their reward terms under bare names.
        terms = self._config.get("reward_config", {}).get("scales", {})
        metrics = state.metrics.items()
        return {f"reward/{name}" if name in terms else name: value for name, value in metrics}

    def _for_lanes(self, function: Callable[..., Any]) -> Callable[..., Any] | None:
        from jaxrl.envs.physics.sparse.step import with_sparse_physics

        return with_sparse_physics(function) if self.kernel else None

    def _own_key(self, key: Key) -> Key:
        # Playground keeps the key in its state, and raw key data is easier to checkpoint.
        return jax.random.key_data(key)


def import_playground() -> Any:
    """The package `mujoco_playground`, patched for this version of JAX."""
    with quiet_mujoco():
        playground = import_extra("mujoco_playground", "MuJoCo Playground", "playground")
    patch_playground()
    return playground
