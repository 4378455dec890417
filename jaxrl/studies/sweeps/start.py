"""`jaxrl.sweep` and `jaxrl.resume_sweep`."""

import contextlib
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl.agents.base import Agent
from jaxrl.core.errors import InputError
from jaxrl.core.values import SEED, SIZE, read_value
from jaxrl.envs.registry import EnvLike
from jaxrl.runs.config.stored import decode_config, encode_config, has_objects
from jaxrl.runs.output import Callback
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.runs.train import creating, free_folder, gather_settings
from jaxrl.studies.digests import digest
from jaxrl.studies.fingerprints import (
    changed_object,
    keeping_fingerprints,
    objects_among,
    take_fingerprints,
)
from jaxrl.studies.sweeps.record import Record
from jaxrl.studies.sweeps.result import Sweep, write_outcome
from jaxrl.studies.sweeps.search import trial_settings
from jaxrl.studies.sweeps.trials import Trial, building_once, resolve_trials, setting_kinds
from jaxrl.studies.sweeps.waves import SweepPlan
from jaxrl.training import distributed
from jaxrl.training.sharding import still_available

_OPTIONS = ("devices", "wave_size")


class Search(NamedTuple):
    """A sweep's request: the settings that all trials share, and each trial's own."""

    algorithm: str | Agent[Any]
    env: EnvLike
    shared: dict[str, Any]
    by_trial: list[dict[str, Any]]


def sweep(
    algorithm: str | Agent[Any] | None = None,
    env: EnvLike = None,
    *,
    grid: Mapping[str, Any] | None = None,
    random: Mapping[str, Any] | None = None,
    samples: int | None = None,
    wave_size: int | None = None,
    config: str | Path | None = None,
    out: str | Path | None = None,
    progress: bool = True,
    callback: Callback | None = None,
    **settings: Any,
) -> Sweep:
    """Trains every trial of a grid, a random search or both, each with `num_seeds` seeds.

    Trials that differ only in traced settings, such as learning rates, share one compilation.

    Args:
        algorithm: As for `train`.
        env: As for `train`.
        grid: The values to try, by setting. All their combinations are tried.
        random: The distribution of each setting: "LOW:HIGH", "LOW:HIGH:log", a list, or one of
            SciPy's distributions. The draws follow from `seed`.
        samples: How many draws go with each point of the grid. Default: 16.
        wave_size: The most members, that is trials times seeds, to train at once. Default: as
            many as fit in memory.
        config: As for `train`. It may also have the four arguments above.
        out: A folder for the sweep. Without one, nothing is written.
        progress: As for `train`.
        callback: As for `train`. Each row also has its `trial`. Returning `False` saves and stops
            the whole sweep, which `resume_sweep` continues.
        **settings: As for `train`, shared by all trials.
    """
    for name, search in {"grid": grid, "random": random}.items():
        if not isinstance(search, Mapping | None):
            raise InputError(f"{name} must map settings to their values, not be {search!r}")
        settings |= {f"{name}.{setting}": values for setting, values in (search or {}).items()}
    counts = {"samples": samples, "wave_size": wave_size}
    settings |= {name: count for name, count in counts.items() if count is not None}
    folder = free_folder(out)
    trials, record = plan_sweep(read_search(algorithm, env, config, settings))
    own_env = None if isinstance(env, str) else env
    return start_sweep(trials, record, folder, own_env, progress=progress, callback=callback)


def read_search(
    algorithm: str | Agent[Any] | None,
    env: EnvLike,
    config_file: str | Path | None,
    given: dict[str, Any],
) -> Search:
    """Parses a sweep, in which `grid.NAME` and `random.NAME` sweep NAME. Starts no JAX backend."""
    algorithm, env, settings = gather_settings(algorithm, env, config_file, given)
    grid, random = (_take_table(settings, table, given) for table in ("grid", "random"))
    if fixed := [name for name in (*grid, *random) if name in given]:
        raise InputError(f"{fixed[0]} is both swept and set; choose one")
    seed = read_value("seed", settings.get("seed", 0), int, SEED)
    samples, kinds = settings.pop("samples", None), setting_kinds(algorithm)
    return Search(algorithm, env, settings, trial_settings(grid, random, samples, seed, kinds))


def plan_sweep(search: Search) -> tuple[list[Trial], Record]:
    """Resolves all trials, which finds a bad value in any of them."""
    shared = dict(search.shared)
    options = {x: read_value(x, shared.pop(x, None), int | None, SIZE) for x in _OPTIONS}
    trials = resolve_trials(search.algorithm, search.env, shared, search.by_trial)
    configs = [encode_config(trial.config) for trial in trials]
    for name in ("stop_at_return", "max_seconds"):
        if any(config[name] is not None for config in configs):
            raise InputError(f"a sweep ranks trials after equal steps, so it takes no {name}")
    return trials, Record.of(list(search.by_trial[0]), configs, **options)


def start_sweep(
    trials: Sequence[Trial],
    record: Record,
    folder: RunFolder | None,
    env: EnvLike = None,
    *,
    progress: bool,
    callback: Callback | None = None,
) -> Sweep:
    """Trains a new sweep. `env` is the user's own environment, if it has no ID."""
    for name in record.swept if folder else ():
        if any(has_objects(record.config(trial.number).get(name)) for trial in trials):
            raise InputError(f"a folder cannot hold the objects swept as {name}; leave out `out`")
    _require_same(record, folder)
    plan = SweepPlan(trials, record, folder, progress=progress, callback=callback)
    agent = trials[0].config.agent
    if folder is None:
        return _run(plan, record, folder, agent=agent, env=env)
    same_objects = _with_same_objects(record, trials[0], env)
    with same_objects, creating(folder, lambda: record.create(folder)):
        return _run(plan, record, folder, agent=agent, env=env)


def resume_sweep(
    path: str | Path,
    *,
    agent: Agent[Any] | None = None,
    env: EnvLike = None,
    devices: int | None = None,
    wave_size: int | None = None,
    progress: bool = True,
    callback: Callback | None = None,
) -> Sweep:
    """Continues a sweep from the newest checkpoint of the wave that was in progress.

    Args:
        path: The sweep's folder.
        agent: As for `resume`.
        env: As for `resume`.
        devices: A new number of devices.
        wave_size: A new limit on the members of a wave, for waves without a checkpoint.
        progress: As for `sweep`.
        callback: As for `sweep`.
    """
    folder = RunFolder(path)
    Record.read(folder)
    with folder.locked():
        record = Record.read(folder)
        devices = read_value("devices", devices, int | None, SIZE)
        record.devices = devices or still_available(record.devices)
        record.wave_size = read_value("wave_size", wave_size, int | None, SIZE) or record.wave_size
        _require_same(record, folder)
        with folder.expecting_keys(folder.sweep):
            trials = _stored_trials(record, agent, env)
        plan = SweepPlan(trials, record, folder, progress=progress, callback=callback)
        with _with_same_objects(record, trials[0], env):
            folder.start_on_leader(lambda: record.write_plan(folder))
            return _run(plan, record, folder, agent=agent, env=env)


@contextlib.contextmanager
def _with_same_objects(record: Record, trial: Trial, env: EnvLike) -> Iterator[None]:
    """Refuses objects that differ from the earlier trials', and records their fingerprints."""
    given = trial.config.env_id if env is None else env
    objects = objects_among(trial.config.agent, {"env": given})
    fingerprints = take_fingerprints(objects)
    if changed := changed_object(record.fingerprints, fingerprints):
        raise InputError(
            f"the sweep was begun with an object as {changed} whose attributes or code differ "
            "from this one's, so its trials could not be ranked; give it as it was"
        )
    record.fingerprints = fingerprints | record.fingerprints
    with keeping_fingerprints(list(objects.values())):
        yield


def _take_table(settings: dict[str, Any], table: str, given: dict[str, Any]) -> dict[str, Any]:
    """Pops `table`'s entries from `settings`. A `given` setting overrides the file's entry."""
    if table in settings:
        raise InputError(f"{table} must be a table of settings, not {settings[table]!r}")
    entries = {x: settings.pop(x) for x in list(settings) if x.startswith(f"{table}.")}
    names = {key: key.removeprefix(f"{table}.") for key in entries}
    return {
        name: entries[key]
        for key, name in names.items()
        if key in given or not given.keys() & {name, f"grid.{name}", f"random.{name}"}
    }


def _stored_trials(record: Record, agent: Agent[Any] | None, env: EnvLike) -> list[Trial]:
    configs = [decode_config(record.config(number), agent) for number in range(len(record.trials))]
    by_settings = {digest(config.env_settings): config for config in configs}
    build = building_once(lambda settings: by_settings[digest(settings)].make_env(env))
    return [Trial(number, each, build(each.env_settings)) for number, each in enumerate(configs)]


def _require_same(record: Record, folder: RunFolder | None) -> None:
    trials = zlib.crc32(json.dumps(record.trials).encode())
    run = {"devices": record.devices, "wave_size": record.wave_size, "out": folder and str(folder)}
    distributed.require_same(record.shared | run | {"the trials' checksum": trials})


def _run(plan: SweepPlan, record: Record, folder: RunFolder | None, **own_code: Any) -> Sweep:
    plan.train()
    result = Sweep(record, folder, plan.runs, **own_code)
    with distributed.failing_together():
        if result.finished and folder and distributed.is_leader():
            write_outcome(result, folder)
    return result
