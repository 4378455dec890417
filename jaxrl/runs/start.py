"""`jaxrl.train`."""

from pathlib import Path
from typing import Any

from jaxrl.agents.base import Agent
from jaxrl.core.errors import InputError
from jaxrl.core.values import read_value
from jaxrl.envs.registry import AnyEnv, EnvLike
from jaxrl.runs.config import Config, resolve
from jaxrl.runs.config_file import read_config_file
from jaxrl.runs.job import Callback, TrainingJob
from jaxrl.runs.run import Run
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.runs.stored_config import without_objects
from jaxrl.runs.warm_start import inherited_settings

_LENGTHS = ("steps", "schedule_steps")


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

    Ctrl-C and SIGTERM save the run, and then raise `KeyboardInterrupt` and `SystemExit`.

    Args:
        algorithm: "ddpg", "dqn", "ppo", "sac" or "td3", which start from the task's preset, or an
            agent, which is taken as it is.
        env: An ID such as "Pendulum-v1" or "brax:hopper", or anything else that `make_env` takes.
        config: A TOML, YAML or JSON file of settings, which may also name the two above.
        out: A folder for the run. Without one, nothing is written.
        progress: Whether to show progress on standard error.
        callback: Gets each row of `metrics.jsonl` as a dict, as it is logged. If it raises, the
            run is saved and the error passed on.
        **settings: Those of the run, such as `steps`, `num_seeds` and `init_from`, any setting of
            the agent, and `env.NAME` for the environment. `jaxrl list` shows them all.

    Raises:
        InputError: For bad input, before anything is compiled or written.
        RunError: If the run cannot be written, as on a full disk.
        EnvError: If a host environment fails. The run is saved first.
    """
    folder = None if out is None else RunFolder(out)
    if folder:
        folder.check_free()
    resolved, built_env = configure(algorithm, env, config, settings)
    return start(resolved, built_env, folder, progress=progress, callback=callback)


def configure(
    algorithm: str | Agent[Any] | None,
    env: EnvLike,
    config_file: str | Path | None,
    settings: dict[str, Any],
) -> tuple[Config, AnyEnv]:
    """Resolves settings: defaults, the preset, what `init_from` needs, the file, `settings`."""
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
    if isinstance(algorithm, str):
        settings = inherited_settings(algorithm, settings) | settings
    return resolve(algorithm, env, settings)


def start(
    config: Config,
    env: AnyEnv,
    folder: RunFolder | None,
    *,
    progress: bool,
    callback: Callback | None = None,
) -> Run:
    """Trains a new run."""
    job = TrainingJob(config, env, folder, progress=progress, callback=callback)
    beginning = job.plan_start()
    if folder is None:
        return job.run(beginning, [])
    with folder.locked():
        folder.create(config, env.spec)
        return job.run(beginning, [])
