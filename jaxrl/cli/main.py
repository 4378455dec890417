"""The entry point, and the exit statuses: 0 done, 1 the run failed, 2 bad input."""

import sys
import warnings
from collections.abc import Sequence

import click

from jaxrl.cli.train import train
from jaxrl.core.errors import InputError

_INTERRUPTED = 130


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, invoke_without_command=True)
@click.version_option(package_name="jaxrl")
@click.pass_context
def command(context: click.Context) -> None:
    """Reinforcement learning as one compiled JAX program."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


command.add_command(train)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command. Bad input gets one line and no traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say("warning", message)
        try:
            return command.main(arguments, prog_name="jaxrl", standalone_mode=False) or 0
        except InputError as error:
            _say("error", error)
            return 2
        except click.ClickException as error:
            _say("error", error.format_message())
            return error.exit_code
        except OSError as error:
            _say("error", error)
            return 1
        except click.Abort:
            _say("error", "interrupted")
            return _INTERRUPTED


def _say(kind: str, message: object) -> None:
    click.echo(f"jaxrl: {kind}: {' '.join(str(message).split())}", file=sys.stderr)
