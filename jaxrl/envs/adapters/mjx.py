"""The family `mjx:`, of Gymnasium's v5 MuJoCo tasks as kernels."""

import dataclasses
import math
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl._platform.quiet import quiet_mujoco
from jaxrl.core.errors import InputError
from jaxrl.core.spaces import Box
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key
from jaxrl.core.values import SIZE, read_literal, read_path, read_value
from jaxrl.envs.physics.base import KERNEL, PhysicsEnv
from jaxrl.envs.tasks.mujoco.tasks import TASKS, Moment, Range, Readings, Task


class RobotState(struct.PyTreeNode):
    """The state of a task, with the fields that `PhysicsEnv` reads.

    Attributes:
        origin: The `[nq]` offset of `qpos`. Far from its start, float32 would blur a robot's speed.
        position: The task's position, from the same origin.
    """

    qpos: jax.Array
    qvel: jax.Array
    act: jax.Array
    origin: jax.Array
    position: jax.Array
    obs: jax.Array
    reward: jax.Array
    done: jax.Array
    metrics: dict[str, jax.Array]
    info: dict[str, Any]


class Robot:
    """A task on its model, with `reset(key)` and `step(state, action)` as Brax has them."""

    def __init__(self, task: Task) -> None:
        with quiet_mujoco():
            import mujoco
            from mujoco import mjx

            from jaxrl.envs.tasks.mujoco.dynamics import Dynamics
        try:
            self.mj_model = mujoco.MjModel.from_xml_path(str(_model_path(task.xml_file)))
            if self.mj_model.opt.solver == mujoco.mjtSolver.mjSOL_PGS:
                self.mj_model.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON
            self.mjx_model = mjx.put_model(self.mj_model, impl="jax")
        except (ValueError, NotImplementedError) as error:
            raise InputError(f"xml_file {task.xml_file} cannot be simulated: {error}") from None
        self.task = task
        self.action_size: int = self.mj_model.nu
        self.dt: float = self.mj_model.opt.timestep * task.frame_skip
        self._dynamics = Dynamics(self.mj_model)
        # Another model's world may have walls, so its robot keeps the world's origin.
        is_open_floor = task.xml_file == type(task)().xml_file
        self._is_shifted = (np.arange(self.mj_model.nq) < task.travels_in) & is_open_floor

    @property
    def unwrapped(self) -> Self:
        return self

    def reset(self, key: Key) -> RobotState:
        qpos, qvel = self.task.start(key, self.mjx_model)
        now = self.moment(self._dynamics.rest(self.mjx_model, qpos, qvel))
        return self._state(now, jnp.zeros(self.action_size), jnp.zeros_like(qpos), {})

    def step(self, state: RobotState, action: jax.Array) -> RobotState:
        shift = jnp.where(self._is_shifted, state.qpos, 0)
        start = state.qpos - shift, state.qvel, state.act
        data = self._dynamics.advance(self.mjx_model, start, action, self.task.frame_skip)
        now = self.moment(data)
        moved = self.task.position(now) - (state.position - shift[: self.task.travels_in])
        now = now._replace(velocity=moved / (self.mjx_model.opt.timestep * self.task.frame_skip))
        return self._state(now, action, state.origin + shift, state.info)

    def moment(self, data: Readings) -> Moment:
        """What the task reads, before any velocity is known."""
        return Moment(self.mjx_model, self.mj_model, data, jnp.zeros(self.task.travels_in))

    def _state(
        self, now: Moment, action: jax.Array, origin: jax.Array, info: dict[str, Any]
    ) -> RobotState:
        data = now.data
        seen = now._replace(data=data._replace(qpos=origin + data.qpos))
        terms = self.task.reward_terms(seen, action)
        position = self.task.position(now)
        motion = {}
        for index, axis in enumerate("xy"[: self.task.travels_in]):
            motion[f"{axis}_position"] = seen.data.qpos[index]
            motion[f"{axis}_velocity"] = now.velocity[index]
        return RobotState(
            qpos=data.qpos,
            qvel=data.qvel,
            act=data.act,
            origin=origin,
            position=position,
            obs=jnp.concatenate([part.ravel() for part in self.task.observe(seen)]),
            reward=jnp.asarray(sum(terms.values())),
            done=self.task.has_terminated(seen),
            metrics=terms | motion,
            info=info,
        )


class MujocoEnv(PhysicsEnv):
    """One of Gymnasium's tasks. Its spaces are Gymnasium's, so that a policy plays both."""

    preset_family = "mjx"

    def __init__(self, robot: Robot, kernel: bool | str = True) -> None:
        super().__init__(robot, robot.task.max_episode_steps, kernel)
        actions = Box(*robot.mj_model.actuator_ctrlrange.T)
        self.spec = EnvSpec(self.spec.observation_space, actions, self.spec.max_episode_steps)
        self.signal_names = tuple(x for x in self._first.metrics if x.endswith("_penalty"))

    def model(self) -> tuple[Any, Any, str]:
        return self._env.mjx_model, self._env.mj_model, "mjx"

    def pose(self, state: RobotState) -> dict[str, Any]:
        return {"qpos": state.origin + state.qpos}


def names() -> list[str]:
    """Gymnasium's IDs."""
    return list(TASKS)


def settings(name: str) -> list[str]:
    """The arguments of Gymnasium's class, and `kernel`."""
    return [*(field.name for field in dataclasses.fields(TASKS[name])), KERNEL]


def make(name: str, given: dict[str, Any]) -> MujocoEnv:
    """Builds a task from settings that may be unparsed strings."""
    kinds = {field.name: field.type for field in dataclasses.fields(TASKS[name])}
    arguments = {key: _read(key, x, kinds[key]) for key, x in given.items() if key != KERNEL}
    robot = Robot(TASKS[name](**arguments))
    try:
        return MujocoEnv(robot, given.get(KERNEL, True))
    except (KeyError, IndexError) as error:
        cause = f"its model lacks what the task reads: {error}"
        raise InputError(f"mjx:{name} cannot be built with {arguments}; {cause}") from error


def registry_entry(name: str) -> tuple[Callable[..., Task], str]:
    """The class that a task is built from. It has no defaults apart from that."""
    return TASKS[name], ""


def _read(name: str, value: Any, kind: Any) -> Any:
    if kind == Range:
        return _read_range(name, value)
    if kind == int | str:
        return read_literal(value) if isinstance(value, str) else read_value(name, value, int)
    return read_value(name, value, int, SIZE) if kind is int else read_value(name, value, kind)


def _read_range(name: str, value: Any) -> Range:
    """Unlike other settings, a range may be infinite."""
    try:
        low, high = map(float, value.strip("()[] ").split(",") if isinstance(value, str) else value)
    except (TypeError, ValueError):
        low = high = math.nan
    if not low <= high:
        raise InputError(f"{name} takes a low and a high number, as in 0.7,inf, not {value!r}")
    return low, high


def _model_path(xml_file: str) -> Path:
    """A file of Gymnasium's, or else of the user's."""
    shipped = Path(str(resources.files("gymnasium")), "envs", "mujoco", "assets", xml_file)
    return shipped if shipped.exists() and not xml_file.startswith(".") else read_path(xml_file)
