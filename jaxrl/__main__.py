"""`python -m jaxrl`."""

from jaxrl.cli.main import run

run()
