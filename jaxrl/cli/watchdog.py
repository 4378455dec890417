"""Ends the command on Ctrl-C while native code keeps Python from running its handler."""

import os
import signal
import socket
import threading
import time

from jaxrl._platform.interrupts import CtrlC

# Time for the command to end by itself, which also closes environments and removes partial files.
_GRACE_SECONDS = 1.0


def start_watchdog(status: int) -> None:
    """Starts a thread that exits on Ctrl-C: compiling, computing or waiting can take minutes."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach(), warn_on_full_buffer=False)
    if hasattr(os, "register_at_fork"):
        # The signals of a process that an environment forks are not the command's.
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    threading.Thread(target=_watch, args=(reader, status), daemon=True).start()


def _watch(signals: socket.socket, status: int) -> None:
    while numbers := signals.recv(4096):
        if signal.SIGINT in numbers and not _is_held():
            time.sleep(_GRACE_SECONDS)
            if not _is_held():
                os._exit(status)


def _is_held() -> bool:
    """Whether SIGINT has another handler, as while a run has something to save."""
    handler = signal.getsignal(signal.SIGINT)
    return not (isinstance(handler, CtrlC) or handler is signal.default_int_handler)
