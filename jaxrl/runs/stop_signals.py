"""Defers Ctrl-C, SIGTERM and SIGHUP until the run can be saved."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, Self

from jaxrl.training import distributed

# By name, since Windows has no SIGHUP.
_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class Stop(BaseException):
    """A request to stop the run. For a signal, it ends at the `StopSignals` that raised it."""


class StopSignals:
    """A context in which stop signals raise `Stop`, but only in `check` and within `at_once`.

    On exit, the signal takes effect: the program's own handler runs if it has one, and then comes
    `KeyboardInterrupt`, or `SystemExit` with 128 plus its number. An ignored signal, as under
    `nohup`, stays ignored. Several processes stop in `check` only, all together.
    """

    def __init__(self) -> None:
        self._received: int | None = None
        self._stops_at_once = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        # Python runs handlers in the main thread only.
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if signal.getsignal(number) is not signal.SIG_IGN:
                    self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self._received is None or isinstance(error, Exception):
            return
        handler = self._previous.get(self._received)
        if callable(handler) and handler is not signal.default_int_handler:
            handler(self._received, None)
        if self._received == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(128 + self._received) from None

    def check(self) -> None:
        """Raises `Stop` if a signal has come."""
        if received := [number for number in distributed.gather(self._received) if number]:
            self._received = received[0]
            raise Stop

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """A context that a signal interrupts at once, for long work that changes no state.

        If the interrupted code swallows the `Stop`, the next `check` raises it again.
        """
        if distributed.are_several():
            yield
            return
        try:
            self._stops_at_once = True
            self.check()
            yield
        except Exception:
            # An import turns the `Stop` into an error of its own.
            self.check()
            raise
        finally:
            self._stops_at_once = False

    def _receive(self, number: int, _: FrameType | None) -> None:
        self._received = self._received or number
        # Launchers often send a signal twice; the second must not cut the cleaning up short.
        if self._stops_at_once and not isinstance(sys.exception(), Stop):
            raise Stop


@contextlib.contextmanager
def ignoring_hangups() -> Iterator[None]:
    """Ignores SIGHUP, as `nohup` does, for work that cannot be saved before it ends."""
    with contextlib.ExitStack() as stack:
        if hasattr(signal, "SIGHUP") and threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
            stack.callback(signal.signal, signal.SIGHUP, previous)
        yield
