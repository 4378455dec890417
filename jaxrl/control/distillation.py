"""Distils any policy into a small network."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._platform.keys import fused
from jaxrl.control.lessons import Teacher, check_lesson_fits, record_lesson
from jaxrl.control.student import Lesson, Student, StudentState
from jaxrl.core.errors import InputError, RunError, refuse_unknown
from jaxrl.core.functions import traced_shape
from jaxrl.core.spaces import ArraySpace, Choices, zeros
from jaxrl.core.spec import EnvSpec, check_compatible, refuse_mixed_actions
from jaxrl.core.types import Key, PyTree
from jaxrl.core.values import SEED, read_value
from jaxrl.envs.families import AnyEnv
from jaxrl.envs.registry import EnvLike, make_env
from jaxrl.envs.tasks.plants.built_in import PLANTS, make_plant
from jaxrl.envs.tasks.plants.plant import Plant
from jaxrl.export.policies import agent_action, single_policy
from jaxrl.ops.trees import take
from jaxrl.runs.policy import Policy
from jaxrl.runs.run import Run
from jaxrl.training.footprint import check_bytes_fit, tree_bytes

SETTINGS = (
    "hidden", "activation", "actor", "cnn", "cnn_features", "samples", "epochs", "batch_size",
    "learning_rate", "learning_rate_decay", "optimizer", "weight_decay", "perturbed_share",
    "perturbation",
)  # fmt: skip
_ROBUST = {"weight_decay": 5e-5, "perturbed_share": 0.3}


def distill(
    teacher: Any, env: EnvLike = None, *, robust: bool = False, seed: int = 0, **settings: Any
) -> Policy:
    """Trains a student network to imitate a teacher on the teacher's own episodes.

    Args:
        teacher: A run, a policy, or a function in JAX from one observation to an action as the
            environment takes it.
        env: A plant or any other environment. Default: the run's.
        robust: Adds weight decay, and trains on gradient-sign perturbations. Their size is
            `perturbation`, by default a plant's `sensor_error`.
        seed: Seed of the episodes, the initial parameters and the batches.
        **settings: The student's hyperparameters, such as `hidden`, `samples` and `epochs`.
    """
    if env is None and not isinstance(teacher, Run):
        raise InputError("distill needs the environment in which to record the teacher")
    if isinstance(env, str) and env in PLANTS:
        env = make_plant(env)
    built = teacher.make_env() if env is None else make_env(env)
    student, seed = make_student(built, robust, settings), read_value("seed", seed, int, SEED)
    return fit(student, built.spec, watch(teacher, built, student.samples, seed), seed)


def watch(teacher: Any, env: AnyEnv, samples: int, seed: int) -> Lesson:
    """Records the teacher's episodes: the first half of `distill`."""
    key, _ = jax.random.split(jax.random.key(seed))
    return record_lesson(_as_teacher(teacher, env.spec), env, samples, key)


def fit(student: Student, spec: EnvSpec, lesson: Lesson, seed: int) -> Policy:
    """Trains the student on the recorded data: the second half of `distill`."""
    _, fit_key = jax.random.split(jax.random.key(seed))
    batches = len(lesson.action) // student.batch_size
    if not batches:
        raise InputError(f"only {len(lesson.action)} samples were finite, fewer than batch_size")
    student = student.replace(schedule_steps=student.epochs * batches)
    state, learn = _start(student, spec, fit_key), jax.device_put(lesson)
    order = np.random.default_rng(seed)
    # One call per epoch, so that Ctrl-C is handled.
    for epoch in range(student.epochs):
        rows = order.permutation(len(lesson.action))[: batches * student.batch_size]
        state, loss = _epoch(student, state, learn, rows.reshape(batches, -1), fit_key, epoch)
    if not np.isfinite(loss):
        raise RunError("the student diverged; lower its learning_rate")
    return Policy(student, state)


def make_student(env: AnyEnv, robust: bool, settings: dict[str, Any]) -> Student:
    """Builds the student, and checks its settings against the environment."""
    refuse_unknown("student setting", settings, SETTINGS)
    if read_value("robust", robust, bool):
        of_plant = {"perturbation": env.sensor_error} if isinstance(env, Plant) else {}
        settings = _ROBUST | of_plant | settings
    student = Student(**settings)
    if env.spec.agents:
        raise InputError("distill takes an environment with a single agent")
    if student.perturbed_share and not student.perturbation:
        raise InputError("give the size of the perturbations, as in perturbation=0.1")
    if student.perturbation:
        if "perturbed_share" not in settings:
            raise InputError("a perturbation needs robust=True, or a perturbed_share")
        student.amplitudes(env.spec)
    if student.samples < student.batch_size:
        raise InputError(f"samples must be at least batch_size, which is {student.batch_size}")
    check_lesson_fits(env, student.samples)
    weights = jax.eval_shape(lambda: student.init(jax.random.key(0), env.spec))
    check_bytes_fit("the student", tree_bytes(weights), "lower hidden")
    return student


def _as_teacher(source: Any, spec: EnvSpec) -> Teacher:
    refuse_mixed_actions("distill", spec, "export the teacher as onnx instead")
    if isinstance(source, Run | Policy):
        policy = single_policy(source)
        check_compatible(policy.state.spec, spec, "the teacher's networks")
        return jax.vmap(functools.partial(agent_action, policy))
    space = spec.action_space
    if not isinstance(space, ArraySpace):
        raise InputError(f"for actions in {space}, the teacher must be a run or its policy()")
    shape = traced_shape("the teacher", source, zeros(spec.observation_space))
    if shape != space.shape and (shape, space.size) != ((), 1):
        raise InputError(f"the teacher must give an action in {space}, not the shape {shape}")
    is_choice = isinstance(space, Choices)

    def teacher(obs: PyTree) -> Any:
        action = jnp.asarray(source(obs), jnp.int32 if is_choice else jnp.float32)
        return spec.from_env_action(jnp.clip(action.reshape(space.shape), space.low, space.high))

    return jax.vmap(teacher)


@functools.partial(jax.jit, static_argnums=1)
def _start(student: Student, spec: EnvSpec, key: Key) -> StudentState:
    return student.init(fused(key), spec)


@jax.jit
def _epoch(
    student: Student, state: StudentState, lesson: Lesson, rows: jax.Array, key: Key, epoch: int
) -> tuple[StudentState, jax.Array]:
    def learn(state: StudentState, batch: tuple[jax.Array, jax.Array]) -> tuple[Any, jax.Array]:
        rows, step = batch
        step_key = jax.random.fold_in(fused(key), step)
        state, metrics = student.update(state, take(lesson, rows), step_key, step=step)
        return state, metrics["loss"]

    state, losses = jax.lax.scan(learn, state, (rows, epoch * len(rows) + jnp.arange(len(rows))))
    return state, losses.mean()
