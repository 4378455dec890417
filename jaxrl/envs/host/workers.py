"""`Copies` in other processes. This module is also their program, so it does not import JAX.

Gymnasium's `AsyncVectorEnv` would fork a process that has JAX's threads, or else import the user's
script again; it also hangs on an exception that cannot be pickled.
"""

import contextlib
import faulthandler
import functools
import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from typing import IO, Any

import cloudpickle
import gymnasium

from jaxrl._platform.streams import make_output_expendable
from jaxrl.core.errors import EnvError, InputError
from jaxrl.envs.host.copies import Copies, GymEnv
from jaxrl.envs.host.guard import SECONDS_TO_CLOSE, killing_afterwards, start_guard

_PROGRAM = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    f"from {__name__} import serve; serve()"
)


class WorkerError(Exception):
    """Carries the text of a traceback from another process."""


class Workers:
    """Splits the copies between processes, which step in parallel. It acts as `Copies` does."""

    def __init__(
        self, make: Callable[[], GymEnv], count: int, asks_mask: bool, workers: int
    ) -> None:
        recipe, registered = pickled(make), _registrations()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._guard: subprocess.Popen[bytes] | None = None
        self._shares = [list(range(first, count, workers)) for first in range(min(workers, count))]
        with contextlib.ExitStack() as unfinished:
            unfinished.callback(self.close)
            for _ in self._shares:
                # In a session of its own, Ctrl-C reaches the run alone, which then ends it.
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _PROGRAM],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    start_new_session=True,
                )
                self._processes.append(process)
            # Before any environment is built, which may hang too.
            self._guard = start_guard([process.pid for process in self._processes])
            for process, share in zip(self._processes, self._shares, strict=True):
                _send(process, sys.path)
                _send(process, (registered, recipe, share, asks_mask))
            for process in self._processes:
                _receive(process)
            unfinished.pop_all()

    def close(self) -> None:
        """A worker ends with its input. One that lingers is killed, with all that it started."""
        with killing_afterwards([process.pid for process in self._processes]):
            for process in self._processes:
                for pipe in (process.stdin, process.stdout):
                    with contextlib.suppress(OSError):
                        _opened(pipe).close()
            deadline = time.monotonic() + SECONDS_TO_CLOSE
            for process in self._processes:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(max(deadline - time.monotonic(), 0))
        for process in self._processes:
            process.wait()
        self._processes = []
        if self._guard:
            self._guard.kill()
            self._guard.wait()

    def call(self, method: str, arguments: dict[int, Any]) -> dict[int, Any]:
        """Calls a method of `Copies` that takes and returns a dict by the index of a copy."""
        asked = []
        for process, share in zip(self._processes, self._shares, strict=True):
            if of_share := {index: arguments[index] for index in share if index in arguments}:
                _send(process, (method, of_share))
                asked.append(process)
        answers = {index: x for process in asked for index, x in _receive(process).items()}
        return {index: answers[index] for index in arguments}


def pickled(make: Callable[[], GymEnv]) -> bytes:
    """Lambdas, and classes from a script or a notebook, travel by value."""
    try:
        return bytes(cloudpickle.dumps(make))
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"the function that builds the environment cannot be sent to workers ({error}); "
            "open such things inside it, or set env.workers=0"
        ) from error


def serve() -> None:
    """Answers requests until its input ends, as it also does when the run is killed."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    first_request = pickle.load(sys.stdin.buffer)
    # A crash in native code then leaves a traceback too.
    faulthandler.enable()
    # What an environment prints or reads must not mix with the messages.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    make_output_expendable()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=functools.partial(_leave_worker, answers.fileno()))
    # A scheduler may signal every process of a job; the run saves first, and then ends this one.
    signal.signal(signal.SIGTERM, lambda *_: None)
    with contextlib.suppress(BrokenPipeError), answers, contextlib.ExitStack() as stack:
        try:
            registered, recipe, indices, asks_mask = first_request
            make = pickle.loads(recipe)
            for env_id, registration in registered.items():
                with contextlib.suppress(Exception):
                    gymnasium.registry.setdefault(env_id, pickle.loads(registration))
            copies = Copies(make, indices, asks_mask)
            stack.callback(copies.close)
            _write(answers, (None, {}))
            while requests.peek(1):
                method, arguments = pickle.load(requests)
                _write(answers, (None, getattr(copies, method)(arguments)))
        except (Exception, SystemExit) as error:
            _write(answers, (f"{type(error).__name__}: {error}", traceback.format_exc()))


def _leave_worker(answers: int) -> None:
    """For a process that an environment forks: with the pipe, it would hide the worker's death."""
    os.dup2(0, answers)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _registrations() -> dict[str, bytes]:
    """A function may call `gymnasium.make` with an ID that only this process has registered."""
    found = {}
    for env_id, registration in gymnasium.registry.items():
        # A registration that cannot be pickled matters only if used, and then its ID is named.
        with contextlib.suppress(Exception):
            found[env_id] = cloudpickle.dumps(registration)
    return found


def _opened(pipe: IO[bytes] | None) -> IO[bytes]:
    assert pipe is not None
    return pipe


def _write(pipe: IO[bytes], message: Any) -> None:
    try:
        content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError):
        content = cloudpickle.dumps(message)
    pipe.write(content)
    pipe.flush()


def _send(process: subprocess.Popen[bytes], message: Any) -> None:
    # A worker that has died shows in its missing answer.
    with contextlib.suppress(BrokenPipeError):
        _write(_opened(process.stdin), message)


def _receive(process: subprocess.Popen[bytes]) -> Any:
    try:
        failure, content = pickle.load(_opened(process.stdout))
    except (EOFError, pickle.UnpicklingError) as error:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_TO_CLOSE)
        status = process.returncode or 0
        how = f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"status {status}"
        raise EnvError(f"the environment's worker {process.pid} died with {how}") from error
    if failure is not None:
        raise EnvError(f"the environment failed: {failure}") from WorkerError(f"\n{content}")
    return content
