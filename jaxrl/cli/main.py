"""The entry point, and the exit statuses: 0 done, 1 the run failed, 2 bad input.

The commands are imported late, so that Ctrl-C is handled from the start.
"""

import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import NoReturn

from jaxrl._platform.streams import make_output_expendable
from jaxrl.cli.startup import speed_up_process
from jaxrl.cli.watchdog import start_watchdog
from jaxrl.core.errors import EnvError, InputError, RunError
from jaxrl.core.text import printable

# A shell reports a process that a signal has ended as this plus the signal's number.
_SIGNALLED = 128
_INTERRUPTED = _SIGNALLED + signal.SIGINT


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command. Bad input gets one line and no traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say("warning", message)
        try:
            return _invoke(arguments)
        except InputError as error:
            _say("error", error)
            return 2
        except (RunError, OSError) as error:
            if isinstance(error, EnvError):
                traceback.print_exception(error.__cause__ or error)
            _say("error", error)
            return 1
        except KeyboardInterrupt:
            return _INTERRUPTED
        except SystemExit as stop:
            return int(stop.code or 0)


def run() -> NoReturn:
    """Runs `main` as a process, and exits with its status."""
    try:
        start_watchdog(_INTERRUPTED)
        make_output_expendable()
        speed_up_process()
        status = main()
    except KeyboardInterrupt:
        status = _INTERRUPTED
    except Exception:
        traceback.print_exc()
        status = 1
    if (status == 1) if _has_joined_processes() else (status > _SIGNALLED):
        # Python would wait for a compilation or an evaluation that nobody needs any more, and
        # JAX for processes that are waiting for this one.
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(status)
    sys.exit(status)


def _invoke(arguments: Sequence[str] | None) -> int:
    import click

    from jaxrl.cli.commands import command

    try:
        return command.main(arguments, prog_name="jaxrl", standalone_mode=False) or 0
    except click.ClickException as error:
        _say("error", error.format_message())
        return error.exit_code
    except click.Abort:
        return _INTERRUPTED


def _has_joined_processes() -> bool:
    """Whether `jax.distributed` has started. Imports nothing: Ctrl-C may have broken an import."""
    distributed = sys.modules.get("jax.distributed")
    return distributed is not None and bool(distributed.is_initialized())


def _say(kind: str, message: object) -> None:
    print(f"jaxrl: {kind}: {printable(' '.join(str(message).split()))}", file=sys.stderr)
