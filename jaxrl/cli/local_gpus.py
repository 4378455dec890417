"""Chooses this process's GPUs under SLURM or Open MPI.

By itself, JAX takes the one GPU whose index is the process's rank on its node. That leaves others
idle, and does not exist where each task sees only its own.
"""

import os
import re
from pathlib import Path

_DEVICE_FILES = Path("/dev")
# In order of precedence: on AMD, HIP's variable selects among the GPUs that ROCR's leaves.
_VISIBLE = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def local_device_ids() -> list[int] | None:
    """Indices among the visible GPUs. To JAX, an empty list means all, and `None` its own rule."""
    if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    # Open MPI first, as in JAX: in a SLURM allocation, ranks inherit their daemon's variables.
    if "OMPI_COMM_WORLD_LOCAL_RANK" in os.environ:
        rank = _number("OMPI_COMM_WORLD_LOCAL_RANK")
        tasks = _number("OMPI_COMM_WORLD_LOCAL_SIZE")
        return _share(rank, tasks, _count_visible())
    if "SLURM_STEP_TASKS_PER_NODE" in os.environ:
        return _share_under_slurm()
    return None


def _share_under_slurm() -> list[int] | None:
    on_node = _number("SLURM_GPUS_ON_NODE")
    per_task = _gpus_per_task()
    visible = _count_visible(default=on_node)
    if 0 < visible < on_node or 0 < visible <= per_task:
        # SLURM has bound this task to its own GPUs.
        return list(range(visible))
    # Such as "4(x2),3". The fullest node counts, so that all tasks get equally many GPUs.
    counts = re.findall(r"(?:^|,)(\d+)", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    tasks = max(map(int, counts), default=0)
    return _share(_number("SLURM_LOCALID"), tasks, visible)


def _share(rank: int, tasks: int, visible: int) -> list[int] | None:
    """Splits a node's GPUs between its tasks. A task that sees too few uses all that it sees."""
    if tasks == 1 or 0 < visible < tasks:
        return list(range(visible))
    if not (tasks and visible):
        return None
    each = visible // tasks
    return list(range(rank * each, (rank + 1) * each))


def _count_visible(default: int = 0) -> int:
    """Counts the visible GPUs without JAX, whose backend must not start before processes join."""
    for name in _VISIBLE:
        if name in os.environ:
            return len([entry for entry in os.environ[name].split(",") if entry.strip()])
    return default or len(list(_DEVICE_FILES.glob("nvidia[0-9]*")))


def _gpus_per_task() -> int:
    """SLURM's GPUs per task, written as "2" or "a100:2"; 0 if not requested."""
    counts = re.findall(r"(?:^|[:,])(\d+)(?=,|$)", os.environ.get("SLURM_GPUS_PER_TASK", ""))
    return sum(map(int, counts))


def _number(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdigit() else 0
