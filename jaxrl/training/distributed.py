"""What the processes of a run on several machines tell each other between their programs.

All of them must make these calls in the same order. With one process, they cost nothing.
"""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from jaxrl.core.errors import InputError, RunError

# Messages are padded to a multiple of this, since each length is compiled anew.
_BLOCK_BYTES = 4096


def are_several() -> bool:
    """Whether `jax.distributed` has joined this process to others."""
    return bool(jax.process_count() > 1)


def is_leader() -> bool:
    """Whether this is the process that logs, and that writes all but the checkpoints."""
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Every process's `value`, which JSON must be able to hold."""
    if not are_several():
        return [value]
    message = json.dumps(value).encode()
    with blaming_the_others():
        blocks = -(-int(process_allgather(np.int32(len(message))).max()) // _BLOCK_BYTES)
        rows = process_allgather(np.frombuffer(message.ljust(blocks * _BLOCK_BYTES), np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def require_same(settings: dict[str, Any]) -> None:
    """Refuses processes that were asked for different things, and so would wait for ever."""
    first, *others = gather(settings)
    for number, other in enumerate(others, 1):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise InputError(
                    f"process 0 has {name}={first.get(name)}, but process {number} has "
                    f"{other.get(name)}; start all alike, or with --no-distributed for a run each"
                )


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Waits for all processes to leave it, and raises in all if one has. It holds no exchange."""
    try:
        yield
    except Exception as error:
        gather([isinstance(error, InputError), str(error) or type(error).__name__])
        raise
    for number, failure in enumerate(gather(None)):
        if failure:
            is_bad_input, message = failure
            raise (InputError if is_bad_input else RunError)(f"process {number}: {message}")


@contextlib.contextmanager
def blaming_the_others() -> Iterator[None]:
    """Explains the error that an exchange with a process that has died ends in."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        if not (are_several() and any(word in cause.lower() for word in ("gloo", "nccl"))):
            raise
        raise RunError(
            f"another process has ended or cannot be reached ({cause[:200]}); "
            "start them all again with `jaxrl resume`"
        ) from error
