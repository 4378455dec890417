"""Options and helpers that commands share. Commands import JAX late, so that --help is fast."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from jaxrl.core.errors import InputError
from jaxrl.core.text import printable

folder_argument = click.argument("folder", metavar="DIR")
seed_option = click.option(
    "--seed", type=int, metavar="S", help="Which seed of the run to use. Default: the first."
)
best_option = click.option("--best", is_flag=True, help="Use the best policy instead of the last.")


def set_option(examples: str) -> Callable[[Any], Any]:
    """The `--set` option, which passes a dict as `settings`."""
    return click.option(
        "--set",
        "settings",
        multiple=True,
        metavar="KEY=VALUE",
        callback=lambda _, __, texts: dict(map(parse_assignment, texts)),
        help=f"A setting, such as {examples}. Repeatable.",
    )


def parse_assignment(
    text: str, flag: str = "--set", example: str = "gamma=0.98"
) -> tuple[str, str]:
    """Splits KEY=VALUE. Dashes in the key count as underscores, as they do in flags."""
    name, equals, value = text.partition("=")
    if not (equals and name.strip()):
        raise InputError(f"{flag} takes KEY=VALUE, such as {example}, not {text!r}")
    return name.strip().replace("-", "_"), value.strip()


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that were on the command line."""
    return {name: value for name, value in flags.items() if value is not None}


def unused_path(stem: str, suffix: str = "") -> Path:
    """The first unused path among STEM, STEM-2, STEM-3 and so on, with the suffix."""
    ends = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    return next(path for end in ends if not (path := Path(stem + end + suffix)).exists())


def show(*lines: str) -> None:
    """Prints lines, with terminal control characters escaped."""
    for line in lines:
        click.echo(printable(line))
