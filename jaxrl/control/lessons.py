"""Records a teacher's observations and actions in its own episodes."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._platform.keys import fused
from jaxrl._platform.machine import free_memory
from jaxrl.control.student import Lesson
from jaxrl.core.errors import InputError
from jaxrl.core.protocols import Environment
from jaxrl.core.spaces import array_spaces
from jaxrl.core.types import Key, PyTree
from jaxrl.envs.checked import time_limit
from jaxrl.envs.families import AnyEnv
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.host.episodes import HostEpisodes, draw_seeds
from jaxrl.envs.vector import Episodes, VectorEnv
from jaxrl.ops.trees import finite_rows, merge_leading_axes, take
from jaxrl.training.host.collect import safe_env_action

# From `[batch, ...]` observations to actions in [-1, 1] or 0..n-1.
Teacher = Callable[[PyTree], jax.Array]

_HOST_COPIES = 8
# The data exists three times: as recorded, as joined, and on the device.
_COPIES_IN_MEMORY = 3


def check_lesson_fits(env: AnyEnv, samples: int) -> None:
    """Refuses more samples than there is memory for."""
    parts = array_spaces(env.spec.observation_space).values()
    needed = _COPIES_IN_MEMORY * samples * sum(x.size * x.dtype.itemsize for x in parts)
    if needed > free_memory():
        raise InputError(f"{samples:,} observations need {needed / 1e9:.1f} GB; lower samples")


def record_lesson(teacher: Teacher, env: AnyEnv, samples: int, key: Key) -> Lesson:
    """Records at least `samples` observations and actions, and drops the non-finite rows."""
    play: Any = _on_host if isinstance(env, HostEnv) else _compiled
    lesson = merge_leading_axes(play(teacher, env, samples, key))
    is_finite = np.asarray(jax.jit(finite_rows)((lesson, jnp.zeros(len(lesson.action)))))
    if not is_finite.any():
        raise InputError("the teacher gives no finite action on a finite observation")
    kept: Lesson = take(jax.device_get(lesson), is_finite)
    return kept


def _compiled(teacher: Teacher, env: Environment, samples: int, key: Key) -> Lesson:
    """Records in JAX. Each copy runs a whole time limit, so no part of an episode is favoured."""
    steps = min(time_limit(env), samples)
    envs = VectorEnv(env, math.ceil(samples / steps))

    def step(episodes: Episodes, keys: Key) -> tuple[Episodes, Lesson]:
        lesson = Lesson(episodes.obs, teacher(episodes.obs))
        episodes, _, _ = envs.step(episodes, lesson.action, keys[0], reset_key=keys[1])
        return episodes, lesson

    @jax.jit
    def play(key: Key) -> Lesson:
        reset_key, key = jax.random.split(fused(key))
        start = envs.reset(reset_key)
        return jax.lax.scan(step, start, jax.random.split(key, (steps, 2)))[1]

    lesson: Lesson = play(key)
    return lesson


def _on_host(teacher: Teacher, env: HostEnv, samples: int, key: Key) -> Lesson:
    @jax.jit
    def act(obs: PyTree) -> tuple[jax.Array, jax.Array]:
        return (action := teacher(obs)), safe_env_action(env.spec, action)

    count, lessons = env.size or _HOST_COPIES, []
    with env.open(count) as vector:
        episodes = HostEpisodes(vector, draw_seeds(jax.random.key_data(key).tolist(), count))
        for _ in range(math.ceil(samples / count)):
            action, scaled = jax.device_get(act(episodes.obs))
            lessons.append(Lesson(episodes.obs, action))
            episodes.step(scaled)
    stacked: Lesson = jax.tree.map(lambda *rows: np.stack(rows), *lessons)
    return stacked
