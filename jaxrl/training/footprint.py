"""Refuses a run that will not fit in the device's memory."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import psutil

from jaxrl.agents.base import Agent, OffPolicyAgent
from jaxrl.core.errors import InputError
from jaxrl.core.types import PyTree
from jaxrl.core.values import SIZE, read_value
from jaxrl.training.loop import Loop, RunState

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
# The snapshot, and its encoding on the way to the disk.
_COPIES_IN_A_SAVE = 2


def check_fits(
    agent: Agent[Any],
    loop: Loop,
    num_seeds: int = 1,
    saved_part: Callable[[RunState], PyTree] = lambda state: None,
) -> None:
    """Traces the start of a run, without compiling or allocating it, and weighs its state.

    `saved_part` gives what checkpoints will hold of a state.
    """
    state = jax.eval_shape(loop.init, agent, jax.eval_shape(jax.random.key, 0))
    if _bytes(state.memory) < _bytes(state) / 2:
        part, cure = "the run", "lower hidden, num_envs or num_seeds"
    elif isinstance(agent, OffPolicyAgent):
        part, cure = "the replay", "lower replay_size or num_seeds"
    else:
        part, cure = "the rollout", "lower update_every, num_envs or num_seeds"

    def require(part: str, needed: int, free: int, cure: str) -> None:
        if num_seeds * needed > free:
            raise InputError(
                f"{part} will not fit in memory: {num_seeds * needed / 1e9:,.1f} GB needed for "
                f"{num_seeds} seed(s), {free / 1e9:,.1f} GB free; {cure}"
            )

    on_device, on_host = _free_on_accelerator(), _free_on_host()
    require(part, _bytes(state), on_host if on_device is None else on_device, cure)
    needed = _COPIES_IN_A_SAVE * _bytes(saved_part(state)) + (on_device is None) * _bytes(state)
    require(f"a checkpoint of {part}", needed, on_host, f"set checkpoint_replay=false, or {cure}")
    if isinstance(agent, OffPolicyAgent):
        # Checked this late so that the likelier fault, a lack of memory, is the one reported.
        read_value("replay_size", agent.replay_size, int, SIZE)


def _free_on_accelerator() -> int | None:
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return int(stats["bytes_limit"] - stats["bytes_in_use"])
    return None


def _free_on_host() -> int:
    free = int(psutil.virtual_memory().available)
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    return min(free, int(limit)) if limit.isdigit() else free


def _bytes(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
