"""Reads what a benchmark is asked to train, and refuses bad input before anything is written."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxrl.agents.base import Agent
from jaxrl.agents.registry import algorithm_name
from jaxrl.core.errors import InputError
from jaxrl.core.values import POSITIVE, SIZE, read_value
from jaxrl.envs.families import find_family, full_id
from jaxrl.envs.registry import make_env
from jaxrl.envs.suites import SUITES
from jaxrl.envs.user_code import import_object, is_own, make_importable
from jaxrl.runs.config.file import SUFFIXES, read_config_file
from jaxrl.runs.config.presets import chosen_preset
from jaxrl.runs.config.settings import RunSettings
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.runs.train import gather_settings
from jaxrl.studies.benchmarks.cell import Cell, folder_name

# A benchmark lists all its runs before it starts, and its table holds each seed.
_MAX_SEEDS = 100_000


@dataclasses.dataclass
class Request:
    """The arguments of a benchmark, parsed without starting JAX's backend.

    Attributes:
        algorithms: The algorithms by name, as `jaxrl.benchmark` takes them.
        envs: The environments by name, with suites expanded.
        settings: The settings of all runs, except for the seeds.
    """

    algorithms: dict[str, Any]
    envs: dict[str, Any]
    settings: dict[str, Any]
    seeds: range
    seeds_per_run: int


def read_request(
    algorithms: Any, envs: Any, config: str | Path | None, settings: dict[str, Any]
) -> Request:
    """Parses a benchmark's arguments. `settings` override the file `config`."""
    settings = ({} if config is None else read_config_file(config)) | settings
    in_file = settings.pop("algorithm", None), settings.pop("env", None)
    algorithms = _by_name("algorithm", in_file[0] if algorithms is None else algorithms)
    envs = _by_name("environment", in_file[1] if envs is None else envs)
    seconds = read_value("seconds", settings.pop("seconds", None), float | None, POSITIVE)
    settings |= {"max_seconds": seconds} if seconds else {}
    of_seeds = {name: settings.pop(name) for name in ("seed", "num_seeds") if name in settings}
    seeds = RunSettings(**of_seeds).seeds
    if (total := len(algorithms) * len(envs) * len(seeds)) > _MAX_SEEDS:
        raise InputError(
            f"the algorithms and tasks have {total:,} seeds in all, and a benchmark has at most "
            f"{_MAX_SEEDS:,}; lower num_seeds"
        )
    per_run = read_value("seeds_per_run", settings.pop("seeds_per_run", None), int | None, SIZE)
    # Seeds that train in one batch would share their time budget.
    usual = 1 if "max_seconds" in settings else len(seeds)
    return Request(algorithms, envs, settings, seeds, min(per_run or usual, len(seeds)))


def plan_cells(request: Request, out: RunFolder) -> list[Cell]:
    """The cells, ordered by task, so that an interrupted benchmark has complete rows."""
    out.check_free()
    cells = []
    for task, env in request.envs.items():
        _check_known(env, request.settings)
        for name, given in request.algorithms.items():
            path = out.path / folder_name(task) / folder_name(name)
            algorithm, _, settings = _gather(given, env, request.settings)
            cell = Cell(path, task, name, algorithm, env, settings)
            if isinstance(algorithm, str) and not is_own(algorithm):
                chosen_preset(settings.get("preset", True), algorithm, None, settings)
            cell.read_begun()
            cells.append(cell)
        if with_settings := [x for x in cells if x.task == task and x.env_settings]:
            make_env(env, **with_settings[0].env_settings)
    return cells


def _gather(given: Any, env: Any, shared: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    if _is_config(given):
        return gather_settings(None, env, given, shared)
    of_entry = dict(given) if isinstance(given, Mapping) else {"algorithm": given}
    algorithm = of_entry.pop("algorithm", None)
    if not isinstance(algorithm, str | Agent):
        raise InputError(
            "an algorithm is a name such as 'td3', an agent such as TD3(), a config file, or a "
            f"dict of settings with one of the first two as 'algorithm', not {given!r:.80}"
        )
    if "seed" in of_entry or "num_seeds" in of_entry:
        raise InputError("all algorithms have the same seeds; give seed and num_seeds to benchmark")
    return gather_settings(algorithm, env, None, shared | of_entry)


def _check_known(env: Any, settings: dict[str, Any]) -> None:
    folders = RunSettings(import_path=settings.get("import_path", ())).import_path
    make_importable([env, *settings.values()], folders)
    if is_own(env):
        import_object(env)
    elif isinstance(env, str):
        try:
            find_family(env)
        except InputError as error:
            raise InputError(f"{error} (the suites are {', '.join(SUITES)})") from None


def _by_name(kind: str, given: Any) -> dict[str, Any]:
    """Algorithms or environments by name, from a dict, a list, comma-separated text or one item."""
    if isinstance(given, Mapping):
        pairs = [(read_value(f"the name of an {kind}", x, str), given[x]) for x in given]
    else:
        name_one = _name_algorithm if kind == "algorithm" else _name_envs
        pairs = [pair for each in _listed(given) for pair in name_one(each)]
    if not pairs:
        example = "ppo,sac" if kind == "algorithm" else "--env brax:ant,brax:hopper or --env brax"
        raise InputError(f"name an {kind} or several, as in {example}")
    by_folder: dict[str, tuple[str, Any]] = {}
    for name, value in pairs:
        # Some file systems ignore case.
        first, same = by_folder.setdefault(folder_name(name).lower(), (name, value))
        if first != name or not (same is value or (isinstance(value, str) and same == value)):
            raise InputError(f"two {kind}s are called {name!r}; give each a name of its own")
    return dict(by_folder.values())


def _listed(given: Any) -> list[Any]:
    if isinstance(given, str):
        return [word.strip() for word in given.split(",") if word.strip()]
    if isinstance(given, Iterable) and not isinstance(given, Mapping):
        return [each for part in given for each in _listed(part)]
    return [] if given is None else [given]


def _name_algorithm(given: Any) -> list[tuple[str, Any]]:
    if _is_config(given):
        return [(Path(given).stem, given)]
    if isinstance(given, Mapping):
        raise InputError('settings need a name, as in {"wide": {"algorithm": "ppo", ...}}')
    return [(algorithm_name(given) if isinstance(given, Agent) else str(given), given)]


def _name_envs(given: Any) -> list[tuple[str, Any]]:
    if not isinstance(given, str):
        return [(getattr(given, "__name__", type(given).__name__), given)]
    return [(full_id(env_id),) * 2 for env_id in SUITES.get(given, [given])]


def _is_config(given: Any) -> bool:
    return isinstance(given, Path) or (isinstance(given, str) and given.lower().endswith(SUFFIXES))
