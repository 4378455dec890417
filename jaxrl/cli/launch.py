"""Joins the command's process to the others of a run on several machines."""

import contextlib
import ipaddress
import os
from collections.abc import Callable
from typing import Any

import click

from jaxrl.cli.local_gpus import local_device_ids
from jaxrl.core.errors import InputError
from jaxrl.core.values import SIZE, Range, read_value

_PORT = Range(1, 65535, "between 1 and 65535")
# How long a process waits for the others at its exit.
_PARTING_SECONDS = 15


def launch_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds `--devices`, and the flags that `join_processes` takes."""
    for option in (
        click.option("--process-id", metavar="I", help="Index of this process, from 0."),
        click.option(
            "--num-processes", metavar="P", help="Total number of processes. Needs --coordinator."
        ),
        click.option(
            "--coordinator", metavar="HOST:PORT", help="Address on which process 0 listens."
        ),
        click.option(
            "--distributed/--no-distributed",
            default=None,
            help="Join the processes started by SLURM, MPI or a TPU pod. Default: auto-detect.",
        ),
        click.option(
            "--devices",
            metavar="N",
            help="Number of devices to shard the seeds, or one seed's data, over.",
        ),
    ):
        command = option(command)
    return command


def join_processes(flags: dict[str, Any]) -> None:
    """Pops the launch flags, and starts `jax.distributed` if they or a launcher ask for it."""
    wanted, address, count, index = map(
        flags.pop, ("distributed", "coordinator", "num_processes", "process_id")
    )
    has_flags = (address, count, index) != (None, None, None)
    if wanted is False and has_flags:
        raise InputError("--no-distributed cannot be combined with other multi-process flags")
    if not (has_flags or (_launched_several() if wanted is None else wanted)):
        return
    count = read_value("--num-processes", count, int | None, SIZE)
    last = (count or SIZE.high) - 1
    index = read_value("--process-id", index, int | None, Range(0, last, f"between 0 and {last}"))
    listens_on = _bind_address(address)

    import jax

    # JAX's preemption service would intercept SIGTERM, on which the run saves.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            address,
            count,
            index,
            local_device_ids=local_device_ids(),
            coordinator_bind_address=listens_on,
            shutdown_timeout_seconds=_PARTING_SECONDS,
        )
    except ValueError as error:
        raise InputError(
            f"cannot find the other processes ({error}); give --coordinator, --num-processes and "
            "--process-id, or --no-distributed"
        ) from error


def _launched_several() -> bool:
    """Whether a launcher started several processes. Plain `sbatch` sets no step variables."""
    counts = (os.environ.get(name, "") for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"))
    is_pod = "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")
    return is_pod or any(count.isdigit() and int(count) > 1 for count in counts)


def _bind_address(address: str | None) -> str | None:
    """The address if it is loopback, or else `None`, with which JAX listens on all interfaces."""
    if address is None:
        return None
    host, _, port = address.rpartition(":")
    if not host:
        raise InputError(f"--coordinator takes HOST:PORT, such as node0:9911, not {address!r}")
    read_value("the port of --coordinator", port, int, _PORT)
    with contextlib.suppress(ValueError):
        if host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback:
            return address
    return None
