"""Makes sure that a signal's exception propagates. This module imports nothing heavy.

Python raises the exception wherever the main thread happens to be, and it is often lost there:
JAX's garbage collector callback, finalisers and bare `except`s drop it, and an import or a class
body turns it into another error.
"""

import _thread
import functools
import gc
import signal
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from types import FrameType
from typing import ParamSpec, TypeVar

_SECONDS_BETWEEN_TRIES = 0.05

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Interruption:
    """A context manager, and the signal handler that ends it with an exception of `kind`.

    The signal is resent until the exception leaves the context. Outside the context it is ignored.
    """

    def __init__(self, kind: type[BaseException]) -> None:
        self._kind = kind
        self._is_open = False
        self._raised: BaseException | None = None
        self._repeater: threading.Thread | None = None

    def __enter__(self) -> None:
        self._is_open = True

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._is_open = False
        if self._repeater is None:
            return
        self._has_ended.set()
        self._repeater.join()
        if not isinstance(error, self._kind):
            raise self._kind from None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not self._is_open:
            return
        if self._repeater is None:
            self._repeater = threading.Thread(target=self._repeat, args=(number,), daemon=True)
            self._has_ended = threading.Event()
            self._repeater.start()
        if not self._is_cleaning_up() and _may_raise_in(frame):
            self._raised = self._kind()
            raise self._raised

    def _repeat(self, number: int) -> None:
        while not self._has_ended.wait(_SECONDS_BETWEEN_TRIES):
            if sys.platform == "win32":
                _thread.interrupt_main(signal.Signals(number))
            else:
                # Only a real signal wakes a thread that waits for a lock or a pipe.
                signal.pthread_kill(threading.main_thread().ident or 0, number)

    def _is_cleaning_up(self) -> bool:
        """Whether an `except`, `finally` or `with` is handling the exception raised last."""
        error = sys.exception()
        while error is not None and error is not self._raised:
            error = error.__context__
        return error is not None


class CtrlC(Interruption):
    """A context that Ctrl-C ends with `KeyboardInterrupt`, if SIGINT has its default handler."""

    def __init__(self) -> None:
        super().__init__(KeyboardInterrupt)

    def __enter__(self) -> None:
        super().__enter__()
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            super().__exit__(kind, error, traceback)
        finally:
            if signal.getsignal(signal.SIGINT) is self:
                signal.signal(signal.SIGINT, signal.default_int_handler)


def interruptible(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Decorates a function so that each call runs within `CtrlC`."""

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        with CtrlC():
            return function(*arguments, **options)

    return call


# An exception in these would leave a context half open, or abort the loading of a native module.
_DELICATE = (
    Interruption.__enter__,
    Interruption.__exit__,
    Interruption.__call__,
    CtrlC.__enter__,
    CtrlC.__exit__,
    ExtensionFileLoader.create_module,
    ExtensionFileLoader.exec_module,
)


def _may_raise_in(frame: FrameType | None) -> bool:
    avoided = [getattr(function, "__code__", None) for function in (*_DELICATE, *gc.callbacks)]
    while frame is not None and frame.f_code not in avoided:
        frame = frame.f_back
    return frame is None
