"""Refuses a run that will not fit in the device's memory."""

import math
from pathlib import Path
from typing import Any

import jax
import psutil

from jaxrl.agents.base import Agent, OffPolicyAgent
from jaxrl.core.errors import InputError
from jaxrl.core.types import PyTree
from jaxrl.training.loop import Loop

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check_fits(agent: Agent[Any], loop: Loop, num_seeds: int = 1) -> None:
    """Traces the start of a run, without compiling or allocating it, and weighs its state."""
    state = jax.eval_shape(loop.init, agent, jax.eval_shape(jax.random.key, 0))
    needed, free = num_seeds * _bytes(state), free_bytes()
    if needed <= free:
        return
    if _bytes(state.memory) < _bytes(state) / 2:
        part, cure = "the run", "hidden, num_envs or num_seeds"
    elif isinstance(agent, OffPolicyAgent):
        part, cure = "the replay", "replay_size or num_seeds"
    else:
        part, cure = "the rollout", "update_every, num_envs or num_seeds"
    raise InputError(
        f"{part} will not fit in memory: {needed / 1e9:,.1f} GB needed for {num_seeds} seed(s), "
        f"{free / 1e9:,.1f} GB free; lower {cure}"
    )


def free_bytes() -> int:
    """What the default device can still hold."""
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return int(stats["bytes_limit"] - stats["bytes_in_use"])
    free = int(psutil.virtual_memory().available)
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    return min(free, int(limit)) if limit.isdigit() else free


def _bytes(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
