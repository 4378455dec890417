"""Ends the command on a Ctrl-C that native code delays, or that a library swallows."""

import os
import signal
import socket
import threading
import time

# Time for the command to end by itself, which also closes environments and removes partial files.
_GRACE_SECONDS = 1.0


def start_watchdog(status: int) -> None:
    """Starts a thread that exits on Ctrl-C, except while a run has something to save."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach(), warn_on_full_buffer=False)
    if hasattr(os, "register_at_fork"):
        # The signals of a process that an environment forks are not the command's.
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    threading.Thread(target=_watch, args=(reader, status), daemon=True).start()


def _watch(signals: socket.socket, status: int) -> None:
    while numbers := signals.recv(4096):
        if signal.SIGINT not in numbers or _has_other_handler():
            continue
        time.sleep(_GRACE_SECONDS)
        if not _has_other_handler():
            os._exit(status)
        # A run has started since, and has not heard the signal.
        signal.raise_signal(signal.SIGINT)


def _has_other_handler() -> bool:
    return signal.getsignal(signal.SIGINT) is not signal.default_int_handler
