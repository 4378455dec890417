"""`jaxrl.train`."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxrl.agents.base import Agent
from jaxrl.agents.off_policy import OffPolicyAgent
from jaxrl.core.errors import InputError
from jaxrl.core.values import read_value
from jaxrl.envs.families import AnyEnv
from jaxrl.envs.registry import EnvLike
from jaxrl.runs.config.file import read_config_file
from jaxrl.runs.config.resolve import resolve
from jaxrl.runs.config.settings import Config
from jaxrl.runs.config.stored import encode_config, without_objects
from jaxrl.runs.execute import make_runner, train_runs
from jaxrl.runs.output import Callback, RunOutput
from jaxrl.runs.reuse import shared_env
from jaxrl.runs.run import Run
from jaxrl.runs.runner import Runner
from jaxrl.runs.stop_signals import StopSignals
from jaxrl.runs.storage.checkpoint import what_is_saved
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.runs.storage.warm_start import inherited_settings, with_given_networks
from jaxrl.training import distributed
from jaxrl.training.footprint import check_fits
from jaxrl.training.loop import Loop
from jaxrl.training.sharding import choose_layout, usual_count

_LENGTHS = ("steps", "schedule_steps")
_CADENCE = {"num_envs", "update_every", "updates_per_step"}
# With more seeds, memory is checked first, since merely listing them can exhaust it.
_FEW_SEEDS = 1000


def train(
    algorithm: str | Agent[Any] | None = None,
    env: EnvLike = None,
    *,
    config: str | Path | None = None,
    out: str | Path | None = None,
    progress: bool = True,
    callback: Callback | None = None,
    **settings: Any,
) -> Run:
    """Trains one or more seeds.

    Ctrl-C saves the run and then raises `KeyboardInterrupt`; SIGTERM and SIGHUP, `SystemExit`.
    After `jax.distributed.initialize`, all processes must make the same call.

    Args:
        algorithm: A name that `jaxrl list algorithms` shows, such as "ppo" or "td3+her", or
            "py:module:Name", which starts from the task's preset or the general one; or an agent,
            which is taken as it is.
        env: An ID such as "Pendulum-v1" or "brax:hopper", or anything else that `make_env` takes.
        config: A TOML, YAML or JSON file of settings, which may also name `algorithm` and `env`.
        out: A folder for the run. Without one, nothing is written, and the result holds what
            `resume` and `Run.save` need.
        progress: Whether to show progress on standard error.
        callback: Gets each row of `metrics.jsonl` as a dict, as it is logged. Returning `False`
            ends the run. If it raises, the run is saved and the error passed on.
        **settings: Run settings, such as `steps`, `num_seeds` and `stop_at_return`, any
            setting of the agent, and `env.NAME` for the environment. `jaxrl list` shows all.
            `init_from` takes a folder, a `Run` or an agent's state.

    Raises:
        InputError: For bad input, before anything is compiled or written.
        RunError: If the run cannot be written, as on a full disk.
        EnvError: If a Python environment fails. The run is saved first.
    """
    folder = free_folder(out)
    resolved, built_env = configure(algorithm, env, config, settings)
    return start(resolved, built_env, folder, progress=progress, callback=callback)


def free_folder(out: str | Path | None) -> RunFolder | None:
    """The folder for `out`, or `None` without one. Refuses a folder that already holds a run."""
    folder = None if out is None else RunFolder(out)
    with distributed.failing_together():
        if folder and distributed.is_leader():
            folder.check_free()
    return folder


def configure(
    algorithm: str | Agent[Any] | None,
    env: EnvLike,
    config_file: str | Path | None,
    settings: dict[str, Any],
) -> tuple[Config, AnyEnv]:
    """Resolves settings: defaults, the preset, what `init_from` needs, the file, `settings`."""
    return resolve_for_devices(*gather_settings(algorithm, env, config_file, settings))


def resolve_for_devices(
    algorithm: str | Agent[Any], env: EnvLike, settings: dict[str, Any]
) -> tuple[Config, AnyEnv]:
    """`resolve`, with environments for each device, unless the user set the update cadence."""
    config, built_env = resolve(algorithm, env, settings, shared_env)
    if isinstance(algorithm, str) and not settings.keys() & _CADENCE:
        config = _with_envs_for_each_device(config)
    return config, built_env


def gather_settings(
    algorithm: str | Agent[Any] | None,
    env: EnvLike,
    config_file: str | Path | None,
    settings: dict[str, Any],
) -> tuple[str | Agent[Any], EnvLike, dict[str, Any]]:
    """The algorithm, the environment, and the overrides of the preset. Starts no JAX backend."""
    from_file = {} if config_file is None else read_config_file(config_file)
    in_file = from_file.pop("algorithm", None), from_file.pop("env", None)
    algorithm = in_file[0] if algorithm is None else algorithm
    env = in_file[1] if env is None else env
    lack = "sets none" if from_file or any(in_file) else "is empty"
    in_config = f"; {config_file} {lack}" if config_file else ""
    if algorithm is None:
        raise InputError(f"name an algorithm, such as td3{in_config}")
    if env is None:
        raise InputError(f"name an environment, as with --env Pendulum-v1{in_config}")
    # A saved config spells out this default, which must follow the steps when they change.
    lengths = {read_value(name, from_file.get(name), float | None) for name in _LENGTHS}
    if len(lengths) == 1:
        from_file.pop("schedule_steps", None)
    settings = without_objects(from_file, algorithm, given=settings) | settings
    settings = with_given_networks(settings)
    if isinstance(algorithm, str):
        settings = inherited_settings(algorithm, settings) | settings
    return algorithm, env, settings


def start(
    config: Config,
    env: AnyEnv,
    folder: RunFolder | None,
    *,
    progress: bool,
    callback: Callback | None = None,
) -> Run:
    """Trains a new run."""
    output = RunOutput(config, env, folder, callback)
    runner = single_runner(output)
    runner.plan_start()
    if folder is None:
        return train_runs(runner, [output], progress=progress)[0]
    with creating(folder, lambda: folder.create(config, env.spec)):
        return train_runs(runner, [output], progress=progress)[0]


@contextlib.contextmanager
def creating(folder: RunFolder, create: Callable[[], None]) -> Iterator[None]:
    """Creates a folder and keeps it locked. Signals are deferred until `resume` could open it."""
    with contextlib.ExitStack() as stack:
        with StopSignals():
            stack.enter_context(folder.locked())
            folder.start_on_leader(create)
        yield


def single_runner(output: RunOutput) -> Runner:
    """The runner of a run that trains by itself."""
    distributed.require_same(
        encode_config(output.config) | {"out": output.folder and str(output.folder)}
    )
    seeds = output.config.run.num_seeds
    layout = choose_layout(output.config.run.devices, seeds, output.env, data_parallel=seeds == 1)
    if seeds > _FEW_SEEDS:
        loop = Loop(output.config.agent, output.env, output.config.run.num_envs)
        check_fits(output.config.agent, loop, layout, what_is_saved(output.config, output.folder))
    return make_runner([output], layout, output.folder)


def _with_envs_for_each_device(config: Config) -> Config:
    """Raises a default `num_envs` to a multiple of the devices, and keeps the updates per step."""
    agent, run = config.agent, config.run
    factor = math.lcm(run.num_envs, usual_count(run.devices)) // run.num_envs
    if run.num_seeds > 1 or factor == 1:
        return config
    if agent.update_every % factor == 0:
        agent = agent.replace(update_every=agent.update_every // factor)
    elif isinstance(agent, OffPolicyAgent):
        agent = agent.replace(updates_per_step=agent.updates_per_step * factor)
    else:
        return config
    return dataclasses.replace(config, agent=agent, run=run.replace(num_envs=run.num_envs * factor))
