"""`jaxrl train`, `jaxrl sweep` and `jaxrl resume`."""

import re
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jaxrl.cli.cpu_devices import provide_cpu_devices
from jaxrl.cli.launch import join_processes, launch_options
from jaxrl.cli.options import folder_argument, given, parse_assignment, set_option
from jaxrl.cli.reports import report_run, report_sweep
from jaxrl.core.errors import InputError

if TYPE_CHECKING:
    from jaxrl.runs.config.settings import Config
    from jaxrl.runs.storage.folder import RunFolder

_wave_size_option = click.option(
    "--wave-size",
    metavar="N",
    help="Maximum members (trials × seeds) that a sweep trains at once. Default: all that fit.",
)


def _run_options(command: Callable[..., None]) -> Callable[..., None]:
    option = click.option
    for decorate in (
        launch_options,
        option("--out", metavar="DIR", help="Output folder. Default: a new one in runs/."),
        option(
            "--replay-from", metavar="FILE", help="Prefill the replay buffer from an .npz file."
        ),
        option("--init-from", metavar="DIR", help="Initialise the networks from this run."),
        set_option("gamma=0.98, hidden=64,64 or env.backend=spring"),
        option(
            "--config", metavar="FILE", help="Settings in TOML, YAML or JSON, or a run's folder."
        ),
        option("--num-envs", metavar="N", help="Parallel environments per seed."),
        option(
            "--num-seeds", metavar="K", help="Number of seeds to train in parallel. Default: 1."
        ),
        option("--seed", metavar="S", help="The first seed. Default: 0."),
        option("--steps", metavar="N", help="Environment steps per seed, such as 20000 or 1M."),
        option(
            "--env",
            metavar="ID",
            help="Environment, such as Pendulum-v1, brax:hopper, gym:Hopper-v5 or py:module:Name.",
        ),
        click.argument("algorithm", metavar="ALGO", required=False),
    ):
        command = decorate(command)
    return command


@click.command()
@_run_options
def train(
    algorithm: str | None, env: str | None, config: str | None, out: str | None, **flags: Any
) -> None:
    """Train ALGO, such as ppo, ddpg+her or py:module:Name, from the task's or a general preset.

    ALGO and --env may come from the config, as `algorithm` and `env`.
    """
    from jaxrl.runs.train import free_folder, gather_settings, resolve_for_devices, start

    asked = gather_settings(algorithm, env, config, _join_and_read(flags))
    provide_cpu_devices(*asked[1:])
    folder = free_folder(out)
    resolved, built_env = resolve_for_devices(*asked)
    folder = folder or _new_folder(resolved)
    report_run(start(resolved, built_env, folder, progress=True).summary, folder.given)


@click.command()
@click.option(
    "--grid",
    multiple=True,
    metavar="KEY=V1,V2",
    help="Grid search values, such as gamma=0.98,0.99 or 'hidden=[64,64],[256,256]'. Repeatable.",
)
@click.option(
    "--random",
    multiple=True,
    metavar="KEY=RANGE",
    help="Random search distribution: LOW:HIGH, LOW:HIGH:log or V1,V2. Repeatable.",
)
@click.option("--samples", metavar="N", help="Random search samples per grid point. Default: 16.")
@_wave_size_option
@_run_options
def sweep(
    algorithm: str | None, env: str | None, config: str | None, out: str | None, **flags: Any
) -> None:
    """Run a hyperparameter sweep of ALGO, with --num-seeds seeds per trial, and rank the trials."""
    from jaxrl.runs.train import free_folder
    from jaxrl.studies.sweeps.start import plan_sweep, read_search, start_sweep

    for table in ("grid", "random"):
        for text in flags.pop(table):
            name, values = parse_assignment(text, f"--{table}", "gamma=0.98,0.99")
            if flags.setdefault(f"{table}.{name}", values) != values:
                raise InputError(f"--{table} names {name} twice; give all its values at once")
    search = read_search(algorithm, env, config, _join_and_read(flags))
    provide_cpu_devices(search.env, search.shared, len(search.by_trial))
    folder = free_folder(out)
    trials, record = plan_sweep(search)
    folder = folder or _new_folder(trials[0].config, "sweep-")
    report_sweep(start_sweep(trials, record, folder, progress=True), folder.given)


@click.command()
@folder_argument
@click.option("--steps", metavar="TOTAL", help="New total of environment steps, to extend a run.")
@set_option("learning_rate=1e-4 or eval_every=50k")
@_wave_size_option
@launch_options
def resume(folder: str, **flags: Any) -> None:
    """Continue a run or a sweep that was stopped or killed, or extend a finished run."""
    from jaxrl.runs.resume import resume_with
    from jaxrl.runs.storage.folder import RunFolder
    from jaxrl.studies.sweeps.start import resume_sweep

    place, settings = RunFolder(folder), _join_and_read(flags)
    _provide_as_before(place, settings)
    if not place.sweep.exists():
        report_run(resume_with(place, settings).summary, place.given)
    elif changes := settings.keys() - {"devices", "wave_size"}:
        raise InputError(
            f"a sweep's {min(changes)} is fixed; resume one of its trials to change it"
        )
    else:
        report_sweep(resume_sweep(folder, **settings), place.given)


def _join_and_read(flags: dict[str, Any]) -> dict[str, Any]:
    """Joins any other processes, and returns the settings among the flags."""
    join_processes(flags)
    settings: dict[str, Any] = flags.pop("settings")
    return settings | given(flags)


def _provide_as_before(place: "RunFolder", settings: dict[str, Any]) -> None:
    """Provides the CPU devices that the run had before, which makes a resume exact."""
    from jaxrl._platform.files import read_json
    from jaxrl.studies.sweeps.record import Record

    if place.sweep.exists():
        record = Record.read(place)
        stored, trials = record.shared | {"devices": record.devices}, len(record.trials)
    else:
        place.read_manifest()
        stored, trials = read_json(place.config), 1
    provide_cpu_devices(stored.get("env"), stored | settings, trials)


def _new_folder(config: "Config", prefix: str = "") -> "RunFolder":
    from jaxrl.runs.storage.folder import RunFolder
    from jaxrl.training import distributed

    # The random suffix tells apart runs that a script launches in the same second.
    stamp = distributed.gather(f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")[0]
    name = f"{prefix}{config.algorithm}-{config.env_id}-{stamp}"
    return RunFolder(Path("runs", re.sub(r"[^\w.-]+", "-", name)))
