"""Output streams that survive a broken pipe, as after `| head`, or a closed terminal."""

import errno
import os
import sys
from collections.abc import Callable
from typing import Any, TextIO, cast


class _Expendable:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, method: Callable[..., object], *arguments: str) -> None:
        try:
            method(*arguments)
        except OSError as error:
            # A terminal that is gone gives EIO.
            if not (isinstance(error, ConnectionError) or error.errno == errno.EIO):
                raise
            # Redirect to the null device, or the buffered text would fail again, even at exit.
            null = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null, self._stream.fileno())
            os.close(null)


def expendable(stream: TextIO) -> TextIO:
    """Wraps a stream so that it discards its text once the reader is gone."""
    # Python has None for a standard stream that was closed from the start.
    return stream and cast(TextIO, _Expendable(stream))


def make_output_expendable() -> None:
    """Wraps stdout and stderr, so that an environment's `print` cannot end a run either."""
    sys.stdout = expendable(sys.stdout)
    sys.stderr = expendable(sys.stderr)
