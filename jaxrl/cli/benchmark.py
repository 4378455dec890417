"""`jaxrl benchmark` and `jaxrl compare`."""

from typing import Any

import click

import jaxrl
from jaxrl.cli.cpu_devices import provide_cpu_devices
from jaxrl.cli.options import given, set_option, show, unused_path


@click.command()
@click.argument("algorithms", metavar="ALGO,...", nargs=-1)
@click.option(
    "--env",
    "envs",
    multiple=True,
    metavar="ID,...",
    help="Environments, or the suites brax, dm_control, minatar and mujoco. Repeatable.",
)
@click.option("--out", required=True, metavar="DIR", help="The benchmark's folder.")
@click.option("--num-seeds", metavar="K", help="Seeds of each algorithm on each task. Default: 1.")
@click.option("--seed", metavar="S", help="The first seed. Default: 0.")
@click.option("--steps", metavar="N", help="Environment steps per seed. Default: each preset's.")
@click.option(
    "--seconds",
    metavar="T",
    help="Seconds per run, without compilation. The steps are fitted to it, unless given.",
)
@click.option(
    "--seeds-per-run",
    metavar="K",
    help="Seeds that train side by side. Default: all, or 1 with --seconds.",
)
@click.option("--config", metavar="FILE", help="Settings for all runs, in TOML, YAML or JSON.")
@set_option("gamma=0.98 or env.backend=spring, for all runs")
def benchmark(
    algorithms: tuple[str, ...], envs: tuple[str, ...], out: str, config: str | None, **flags: Any
) -> None:
    """Train each ALGO on each task, and write the table of results.

    An ALGO may also be a config file, such as wide.toml. The same command goes on after a kill,
    skips what is done, and can run in several processes that share the folder.
    """
    from jaxrl.runs.storage.folder import RunFolder
    from jaxrl.studies.benchmarks.plan import read_request
    from jaxrl.studies.benchmarks.start import RESULTS, run_benchmark

    settings = flags.pop("settings") | given(flags)
    request = read_request(algorithms or None, envs or None, config, settings)
    first_env = next(iter(request.envs.values()))
    provide_cpu_devices(first_env, request.settings | {"num_seeds": request.seeds_per_run})
    folder = RunFolder(out)
    comparison, failures = run_benchmark(request, folder, progress=True)
    show(*repr(comparison).splitlines())
    if comparison.rows:
        show(f"Tables and figures: {folder.given / RESULTS}")
    if failures:
        raise click.ClickException(f"{failures} run(s) failed; the same command tries them again")


@click.command()
@click.argument("folders", metavar="DIR...", nargs=-1, required=True)
@click.option(
    "--reference",
    metavar="FILE",
    help="By task, the return that is normalised to 1, or [LOW, HIGH], in TOML, YAML or JSON.",
)
@click.option("--x", default="steps", metavar="steps|seconds", help="The x axis. Default: steps.")
@click.option(
    "--out",
    "places",
    multiple=True,
    metavar="PATH",
    help="A .md, .tex, .csv, .json, .png or .pdf file, or a folder for all of them. Repeatable. "
    "Default: a new folder, comparison.",
)
@click.option(
    "--json", "as_json", is_flag=True, help="Print JSON, and write only what --out names."
)
def compare(
    folders: tuple[str, ...], reference: str | None, x: Any, places: tuple[str, ...], as_json: bool
) -> None:
    """Compare the runs in these folders: a table by task and algorithm, and aggregates."""
    comparison = jaxrl.compare(folders, reference=reference)
    if not (places or as_json):
        places = (str(unused_path("comparison")),)
    for place in places:
        comparison.save(place, x=x)
    if as_json:
        click.echo(comparison.to_json(), nl=False)
    else:
        show(*repr(comparison).splitlines(), f"Saved: {', '.join(places)}")
