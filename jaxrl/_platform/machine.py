"""The cores and the memory that this process may use."""

import math
import os
from pathlib import Path

import psutil

_CONTAINER = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """The number of cores that the CPU affinity and the container's quota allow."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    quota, _, period = _container_limit("cpu.max").partition(" ")
    return min(cores, math.ceil(int(quota) / int(period))) if quota.isdigit() else cores


def free_memory() -> int:
    """The free memory, in bytes."""
    free, limit = int(psutil.virtual_memory().available), _container_limit("memory.max")
    return min(free, int(limit)) if limit.isdigit() else free


def _container_limit(name: str) -> str:
    path = _CONTAINER / name
    return path.read_text().strip() if path.exists() else ""
