"""Finds runs, and sorts them into the rows and columns of a table."""

import collections
import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrl._platform.files import kind_of, read_bytes, read_json, refuse_url
from jaxrl.agents.registry import is_known, make_agent
from jaxrl.analysis.experiments import INCIDENTAL, Experiment, History, group
from jaxrl.core.errors import InputError
from jaxrl.core.text import as_typed
from jaxrl.core.values import read_path
from jaxrl.envs.families import full_id
from jaxrl.envs.param_settings import is_randomization
from jaxrl.envs.wrappers import ACTION_REPEAT
from jaxrl.runs.config.presets import ENV_PREFIX
from jaxrl.runs.config.settings import RunSettings
from jaxrl.runs.config.stored import OBJECT, encode_spec, encode_value, has_objects
from jaxrl.runs.logs.plot import read_history
from jaxrl.runs.resume import CHANGE_NO_TASK
from jaxrl.runs.run import Run
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.studies.benchmarks.cell import FAILURE_FILE, read_record
from jaxrl.studies.fingerprints import Fingerprints

# Settings that affect only reporting, or belong to the task, and change no policy.
_OF_REPORTS = (
    "eval_every", "eval_episodes", "eval_batch", "log_every", "eval_agents", "eval_randomized",
    "preset",
)  # fmt: skip
_CUSTOM = "custom environment"


class _Found(NamedTuple):
    """A finished run. `physics` holds the settings that tell apart tasks with the same ID."""

    history: History
    summary: dict[str, Any]
    task: str
    physics: dict[str, str]
    name: str
    source: str
    cell: Path | None
    fingerprints: Fingerprints


@dataclasses.dataclass
class Result:
    """The seeds of one algorithm on one task, with the summaries of their runs.

    `task` is the name of its row, without the settings that tell that row from others.
    """

    experiment: Experiment
    summaries: list[dict[str, Any]]
    task: str
    physics: dict[str, str]

    @property
    def action_repeat(self) -> int:
        """How many of the environment's steps an action lasts."""
        return _action_repeat(self.experiment.runs[0].config)

    def by_seed(self, name: str) -> np.ndarray:
        """A summary entry as a `[seed]` array. A per-run value is repeated for the run's seeds."""
        parts = [
            np.broadcast_to(np.array(summary[name], float), len(summary["seeds"]))
            for summary in self.summaries
        ]
        return np.concatenate(parts)


class Collection(NamedTuple):
    """The results by task and algorithm, and the `run` and `reason` of each missing run."""

    results: dict[tuple[str, str], Result]
    missing: list[dict[str, str]]


def collect(runs: Any) -> Collection:
    """Collects the `runs` of `jaxrl.compare`. A run that is reached twice counts once."""
    found: dict[object, _Found] = {}
    missing: dict[Path, dict[str, str]] = {}
    for name, given in runs.items() if isinstance(runs, Mapping) else [(None, runs)]:
        for number, source in enumerate(_listed(given), 1):
            if isinstance(source, Run):
                found[name, source.path or id(source)] = _from_memory(source, name, number)
                continue
            for path in _run_folders(source):
                if not (path / "summary.json").exists():
                    missing[path.resolve()] = {"run": str(path), "reason": _why_unfinished(path)}
                    continue
                try:
                    found[name, path.resolve()] = _from_folder(path, name, source)
                except InputError as error:
                    missing[path.resolve()] = {"run": str(path), "reason": f"unreadable: {error}"}
    return Collection(_sort(list(found.values())), list(missing.values()))


def _listed(given: Any) -> list[Run | Path]:
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    sources = []
    for each in given if is_several else [given]:
        if not isinstance(each, Run | str | Path):
            raise InputError(f"compare takes runs or folders, not {each!r:.80}")
        sources.append(each if isinstance(each, Run) else _folder(each))
    return sources


def _folder(given: str | Path) -> Path:
    refuse_url(given)
    if not read_path(given).is_dir():
        raise InputError(f"{given} holds no runs: no such folder")
    return read_path(given)


def _run_folders(top: Path) -> Iterator[Path]:
    seen = set()
    for place, folders, files in os.walk(top, followlinks=True):
        path = Path(place)
        is_new = path.resolve() not in seen
        seen.add(path.resolve())
        is_run = FAILURE_FILE in files or ("manifest.json" in files and kind_of(path) == "run")
        folders[:] = sorted(x for x in folders if is_new and not is_run and x[0] != ".")
        if is_run:
            yield path


def _why_unfinished(path: Path) -> str:
    if not (path / FAILURE_FILE).exists():
        return "unfinished"
    return "failed: " + read_bytes(path / FAILURE_FILE).decode(errors="replace").partition("\n")[0]


def _from_memory(run: Run, name: str | None, number: int) -> _Found:
    if not run.summary["finished"]:
        raise InputError(f"{run!r} is unfinished; resume it first")
    spec = RunFolder(run.path).read_spec() if run.path else run.agent_state.spec
    source = run.path.name if run.path else str(number)
    return _describe(read_history(run), run.summary, encode_spec(spec), name, source)


def _from_folder(path: Path, name: str | None, source: Path) -> _Found:
    folder = RunFolder(path)
    history, summary = read_history(path), read_json(folder.summary)
    with folder.expecting_keys(folder.summary):
        needed = (
            "seeds",
            "eval_return",
            "steps",
            "wall_seconds",
            "compile_seconds",
            "diverged_seeds",
        )
        summary |= {key: summary[key] for key in needed}
    return _describe(history, summary, encode_spec(folder.read_spec()), name, str(source))


def _describe(
    history: History, summary: dict[str, Any], spec: dict[str, Any], name: str | None, source: str
) -> _Found:
    config = history.config
    cell = history.path.parent if history.path else None
    record = (read_record(cell) if cell else None) or {}
    physics = {
        key.removeprefix(ENV_PREFIX): _shown(value)
        for key, value in config.items()
        if key.startswith(ENV_PREFIX) and not (key in CHANGE_NO_TASK or _is_of_method(key, summary))
    }
    limit = spec["max_episode_steps"]
    # A config leaves out what the environment chose by default.
    physics["max_episode_steps"] = _shown(limit and limit * _action_repeat(config))
    if "backend" in summary:
        physics["backend"] = summary["backend"]
    if _is_evaluated_randomized(summary):
        physics["eval_model"] = summary["eval_model"]
    if config.get("eval_agents"):
        physics["eval_agents"] = _shown(config["eval_agents"])
    if config["env"] is None and not record:
        spaces = (spec.get(key, {}) for key in ("observation_space", "action_space"))
        physics["shapes"] = "/".join(_shown(x.get("shape", x.get("n", ""))) for x in spaces)
    task = record.get("task") or (full_id(config["env"]) if config["env"] else _CUSTOM)
    if config["env"]:
        physics["id"] = full_id(config["env"])
    name = str(name if name is not None else record.get("name") or config["algorithm"])
    fingerprints = record.get("fingerprints", {})
    cell = cell if record else None
    return _Found(history, summary, task, physics, name, source, cell, fingerprints)


def _is_of_method(key: str, summary: dict[str, Any]) -> bool:
    """Whether an `env.` setting changes how the agent learns, but not what it is scored on."""
    name = key.removeprefix(ENV_PREFIX)
    if is_randomization(name):
        return not _is_evaluated_randomized(summary)
    return name in ("history", ACTION_REPEAT)


def _action_repeat(config: Mapping[str, Any]) -> int:
    """The `env.action_repeat` of a stored config."""
    return int(config.get(ENV_PREFIX + ACTION_REPEAT) or 1)


def _is_evaluated_randomized(summary: dict[str, Any]) -> bool:
    return summary.get("eval_model") == "randomized"


def _sort(runs: Sequence[_Found]) -> dict[tuple[str, str], Result]:
    runs = _with_objects(runs)
    rows = [_qualified(run.task, run.physics, _kin(run, runs)) for run in runs]
    by_name: dict[str, dict[str, list[_Found]]] = {}
    for row, run in zip(rows, runs, strict=True):
        by_name.setdefault(run.name, {}).setdefault(row, []).append(run)
    results = {}
    for name, by_row in by_name.items():
        variants = [(row, each) for row, of_row in by_row.items() for each in _variants(of_row)]
        for (row, variant), column in zip(variants, _columns(name, variants), strict=True):
            experiment = Experiment([run.history for run in variant])
            summaries = [run.summary for run in variant]
            results[row, column] = Result(
                experiment, summaries, variant[0].task, variant[0].physics
            )
    return dict(sorted(results.items(), key=lambda item: rows.index(item[0][0])))


def _with_objects(runs: Sequence[_Found]) -> list[_Found]:
    """Adds an environment object's fingerprint to `physics`, if a task's runs are comparable."""
    shared: dict[str, set[str]] = {}
    for run in runs:
        software = {name for name, taken in run.fingerprints.items() if "env" in taken}
        shared[run.task] = shared.get(run.task, software) & software

    def with_object(run: _Found) -> _Found:
        if not shared[run.task]:
            return run
        fingerprint = run.fingerprints[min(shared[run.task])]["env"]
        return run._replace(physics=run.physics | {"object": fingerprint[:8]})

    return list(map(with_object, runs))


def _kin(run: _Found, runs: Sequence[_Found]) -> list[str]:
    """The keys of `physics` that differ among the runs of this run's task."""
    return _differing([other.physics for other in runs if other.task == run.task])


def _variants(runs: Sequence[_Found]) -> list[list[_Found]]:
    """Groups the runs into experiments, whose runs differ only in their seeds."""
    alike = [run.history._replace(config=_training(run)) for run in runs]
    originals = {id(history): run for history, run in zip(alike, runs, strict=True)}
    return [[originals[id(history)] for history in each.runs] for each in group(alike)]


def _training(run: _Found) -> dict[str, Any]:
    """A run's config without its task's settings. A benchmark cell's runs share their code."""
    config = _defaults(run.history.config["algorithm"]) | run.history.config
    kept = {
        key: _shown(value) if run.cell and has_objects(value) else value
        for key, value in config.items()
        if key not in _OF_REPORTS
        and (not key.startswith(ENV_PREFIX) or _is_of_method(key, run.summary))
    }
    has_own_code = config["env"] is None or any(map(has_objects, config.values()))
    is_named = config["env"] or run.cell
    return kept | {
        "env": run.task if is_named else None,
        "cell": str(run.cell) if has_own_code else None,
    }


@functools.cache
def _defaults(algorithm: str) -> dict[str, Any]:
    """An algorithm's default settings, to fill in any that an older stored config lacks."""
    settings = RunSettings().as_dict() | (
        make_agent(algorithm).as_dict() if is_known(algorithm) else {}
    )
    return {name: encode_value(value) for name, value in settings.items()}


def _columns(name: str, variants: Sequence[tuple[str, list[_Found]]]) -> list[str]:
    """Column names for an algorithm's variants: by settings or by folder, whichever gives fewer."""
    rows = [row for row, _ in variants]
    firsts = [runs[0] for _, runs in variants]
    settings = [
        {key: _shown(value) for key, value in _training(run).items() if key not in INCIDENTAL}
        for run in firsts
    ]
    differing = {
        key: None
        for row in dict.fromkeys(rows)
        for key in _differing([x for x, at in zip(settings, rows, strict=True) if at == row])
        if key != "cell"
    }
    if "steps" in differing:
        differing.pop("schedule_steps", None)
    counts: collections.Counter[str] = collections.Counter()
    numbered = []
    for row in rows:
        counts[row] += 1
        numbered.append(f"{name} ({counts[row]})")

    def are_distinct(columns: list[str]) -> bool:
        return len(set(zip(rows, columns, strict=True))) == len(rows)

    by_settings = [_qualified(name, each, differing) for each in settings]
    by_source = [f"{name} ({run.source})" for run in firsts]
    choices = list(filter(are_distinct, [by_settings, by_source])) or [numbered]
    return min(choices, key=lambda columns: len(set(columns)))


def _differing(settings: Sequence[Mapping[str, str]]) -> list[str]:
    names = dict.fromkeys(name for each in settings for name in each)
    return [name for name in names if len({each.get(name) for each in settings}) > 1]


def _qualified(name: str, settings: Mapping[str, str], shown: Iterable[str]) -> str:
    details = ", ".join(f"{key}={settings[key]}" for key in shown if key in settings)
    return f"{name} ({details})" if details else name


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return str(value.get(OBJECT, value))
    return as_typed(int(value) if isinstance(value, float) and value.is_integer() else value)
