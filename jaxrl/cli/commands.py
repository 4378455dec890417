"""The group of all commands."""

import click

from jaxrl.cli.benchmark import benchmark, compare
from jaxrl.cli.control import control, export
from jaxrl.cli.listing import listing
from jaxrl.cli.stored import evaluate, plot, render, replay
from jaxrl.cli.train import resume, sweep, train


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, invoke_without_command=True)
@click.version_option(package_name="jaxrl")
@click.pass_context
def command(context: click.Context) -> None:
    """Reinforcement learning as one compiled JAX program."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


for subcommand in (
    train, sweep, benchmark, resume, evaluate, compare, plot, render, replay, control, export,
    listing,
):  # fmt: skip
    command.add_command(subcommand)
