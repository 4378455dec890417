"""Divides the CPU into devices, before JAX computes anything. The library never does."""

import contextlib
import os
from typing import Any

from jaxrl._platform.machine import usable_cores
from jaxrl.core.values import SIZE, read_value

# Each CPU device is a thread with a copy of every program.
_MAX_CPU_DEVICES = 256
_MAX_DEVICES_PER_CORE = 4


def provide_cpu_devices(env: Any, settings: dict[str, Any], trials: int = 1) -> None:
    """Divides the CPU into as many devices as `settings` ask for, or as suit their `num_seeds`."""
    import jax

    is_set = "device_count" in os.environ.get("XLA_FLAGS", "")
    if is_set or jax.config.values["jax_num_cpu_devices"] >= 0:
        return
    # The process count is unknown until the backend starts, so each process gets the total.
    count = read_value("devices", settings.get("devices"), int | None, SIZE)
    members = trials * read_value("num_seeds", settings.get("num_seeds", 1), int, SIZE)
    count = count or (1 if jax.distributed.is_initialized() else fastest_cpu_devices(env, members))
    # This fails if the command was called from a program that has already used JAX.
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", min(count, _MAX_CPU_DEVICES))


def fastest_cpu_devices(env: Any, members: int) -> int:
    """The fastest device count. XLA runs a small program on one core; `vmap` spills its cache.

    So a few members get a device each, which the OS schedules over the cores, and many members
    share one device per core. A Python environment is the bottleneck itself, so it gets one device.
    """
    from jaxrl.envs.families import is_compiled

    if not (isinstance(env, str) and is_compiled(env)):
        return 1
    return members if members <= _MAX_DEVICES_PER_CORE * usable_cores() else usable_cores()
