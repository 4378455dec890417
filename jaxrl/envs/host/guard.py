"""Ends a run's workers if the run is killed. This file is also the program that does it.

It needs a process of its own: a worker that is stuck in native code runs no thread and no handler.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence

import psutil

SECONDS_TO_CLOSE = 3.0
_SECONDS_BETWEEN_LOOKS = 0.2


def start_guard(workers: Sequence[int]) -> subprocess.Popen[bytes]:
    """Starts the process that waits for this one to die. Kill it once the workers have ended."""
    return subprocess.Popen(
        [sys.executable, "-P", __file__, str(os.getpid()), *map(str, workers)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        # A kill of the run's whole process group must not reach it.
        start_new_session=True,
    )


@contextlib.contextmanager
def killing_afterwards(workers: Sequence[int]) -> Iterator[list[psutil.Process]]:
    """Gives the workers and their descendants, and in the end kills those and their groups."""
    # Listed first, since a process whose parent has ended is nobody's descendant.
    family = []
    for pid in workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker = psutil.Process(pid)
            family += [worker, *worker.children(recursive=True)]
    try:
        yield family
    finally:
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        if hasattr(os, "killpg"):
            for pid in workers:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGKILL)


def _guard(run: int, workers: Sequence[int]) -> None:
    # A scheduler may send this to every process of a job, and later SIGKILL to the run alone.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(run)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    # A worker that is not stuck sees its input end, and closes its environments.
    with killing_afterwards(workers) as family:
        psutil.wait_procs(family, SECONDS_TO_CLOSE)


if __name__ == "__main__":
    _guard(int(sys.argv[1]), [int(pid) for pid in sys.argv[2:]])
