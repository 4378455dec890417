"""`jaxrl train`."""

import itertools
import re
import statistics
import time
from pathlib import Path
from typing import Any

import click

from jaxrl.core.errors import InputError


@click.command()
@click.argument("algorithm", metavar="ALGO")
@click.option("--env", required=True, metavar="ID", help="Such as Pendulum-v1 or brax:hopper.")
@click.option("--steps", metavar="N", help="Environment steps per seed, such as 20000 or 1M.")
@click.option("--seed", metavar="S", help="The first seed. Default: 0.")
@click.option("--num-seeds", metavar="K", help="Seeds to train side by side. Default: 1.")
@click.option("--num-envs", metavar="N", help="Copies of the environment per seed.")
@click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="A setting, such as gamma=0.98, hidden=64,64 or env.backend=spring. Repeatable.",
)
@click.option("--out", metavar="DIR", help="The run's folder. Default: a new one in runs/.")
def train(
    algorithm: str, env: str, assignments: tuple[str, ...], out: str | None, **flags: str | None
) -> None:
    """Train ALGO (ddpg, ppo or td3), starting from the task's tuned preset."""
    settings = dict(map(parse_assignment, assignments))
    settings |= {name: value for name, value in flags.items() if value is not None}
    # Imported late, so that --help does not wait for JAX.
    from jaxrl.runs.driver import train_with_settings

    folder = _new_folder(algorithm, env) if out is None else Path(out)
    run = train_with_settings(algorithm, env, settings, out=folder, progress=True)
    click.echo(_report(run.summary, folder))
    if run.summary["diverged_seeds"]:
        raise click.ClickException("the run diverged")


def parse_assignment(text: str) -> tuple[str, str]:
    """Splits KEY=VALUE. Dashes in the key count as underscores, as they do in flags."""
    name, equals, value = text.partition("=")
    if not (equals and name.strip()):
        raise InputError(f"--set takes KEY=VALUE, such as gamma=0.98, not {text!r}")
    return name.strip().replace("-", "_"), value.strip()


def _new_folder(algorithm: str, env: str) -> Path:
    name = re.sub(r"[^\w.-]+", "-", f"{algorithm}-{env}-{time.strftime('%Y%m%d-%H%M%S')}")
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    return next(path for end in suffixes if not (path := Path("runs", name + end)).exists())


def _report(summary: dict[str, Any], folder: Path) -> str:
    returns = summary["eval_return"]
    lines = [f"Noise-free return over {summary['eval_episodes']} episodes:"]
    lines += [
        f"  seed {seed}: {value:.1f}" for seed, value in zip(summary["seeds"], returns, strict=True)
    ]
    if len(returns) > 1:
        lines.append(f"  mean: {statistics.fmean(returns):.1f}")
    lines.append(
        f"Compiled in {summary['compile_seconds']:.1f} s, trained in "
        f"{summary['train_seconds']:.1f} s at {summary['steps_per_second']:,.0f} steps/s."
    )
    if summary["dropped_transitions"]:
        lines.append(f"Dropped {summary['dropped_transitions']:,} non-finite transitions.")
    return "\n".join([*lines, f"Run: {folder}", f"Learning curve: {folder / 'curve.png'}"])
