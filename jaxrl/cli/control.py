"""The commands that write a controller to a file: `control` and `export`."""

from pathlib import Path
from typing import Any

import click

import jaxrl
from jaxrl.cli.options import (
    best_option,
    folder_argument,
    seed_option,
    set_option,
    show,
    unused_path,
)
from jaxrl.core.errors import InputError


@click.command()
@click.argument("plant")
@click.option(
    "--out", metavar="DIR", help="New or empty output folder. Default: a new one in runs/."
)
@click.option(
    "--seed", default="0", metavar="S", help="Random seed of the training runs. Default: 0."
)
@click.option(
    "--expert",
    "experts",
    multiple=True,
    metavar="PATH",
    help="An expert: a run folder or a controller file. Repeatable. Default: train two.",
)
@click.option(
    "--activations",
    metavar="NAMES",
    help="Activations of the ReachNN files given as --expert, such as ReLU_tanh.",
)
@set_option("mixing.algorithm=ddpg")
def control(
    plant: str,
    out: str | Path | None,
    seed: Any,
    experts: tuple[str, ...],
    activations: str | None,
    settings: dict[str, Any],
) -> None:
    """Switch, mix and distil experts for vanderpol, poly3d, poly3d-reduced or cartpole."""
    from jaxrl.control.pipeline.recipe import split_parts
    from jaxrl.runs.stop_signals import ignoring_hangups

    split_parts(settings)  # Early, since a name could clash with an argument of the pipeline.
    if activations and not experts:
        raise InputError("--activations describes the files of --expert, and none is given")
    name = jaxrl.control.make_plant(plant).name
    out = unused_path(f"runs/control-{name}") if out is None else out
    given = [
        jaxrl.load(x) if Path(x).is_dir() else jaxrl.export.read_controller(x, activations)
        for x in experts
    ]
    # The pipeline has no checkpoints, so it must survive a closed terminal.
    with ignoring_hangups():
        result = jaxrl.control.run_pipeline(plant, given or None, out=out, seed=seed, **settings)
    show(*repr(result).splitlines(), f"Table, portraits and students: {out}")


@click.command()
@folder_argument
@click.option(
    "--format", "format_", metavar="onnx|reachnn|polar", help="File format. Default: onnx."
)
@click.option(
    "--out", metavar="FILE", help="Output file. Default: policy.onnx or policy.FORMAT.txt in DIR."
)
@seed_option
@best_option
def export(folder: str, format_: str | None, out: str | None, seed: int | None, best: bool) -> None:
    """Export a run's policy as ONNX, or as text for the ReachNN and POLAR verifiers."""
    from jaxrl._platform.files import check_file
    from jaxrl.export.reachnn import for_reachnn
    from jaxrl.export.writing import read_format, suffix

    default = Path(folder, "policy" + suffix((format_ or "onnx").lower()))
    path = check_file(default if out is None else out)
    format_ = read_format(format_, path)
    run = jaxrl.load(folder)
    policy = (run.best() if best else run).policy(seed)
    jaxrl.export.write_controller(policy, path, format=format_)
    if format_ == "reachnn":
        activations = for_reachnn(jaxrl.export.as_dense(policy)).activations
        show(f"Activations, which the file does not store: {activations[0]}_{activations[-1]}")
    if seed is None and len(run.seeds) > 1:
        show(f"This is the policy of seed {run.seeds[0]}; --seed chooses another.")
    show(f"Policy: {path}")
