"""One algorithm on one task: a folder with `cell.json`, and a run for each group of seeds."""

import dataclasses
import itertools
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from jaxrl._platform.files import read_json, write_json
from jaxrl.agents.base import Agent
from jaxrl.agents.registry import algorithm_name, make_agent, stored_name
from jaxrl.analysis.experiments import INCIDENTAL, stored_seeds
from jaxrl.core.errors import InputError
from jaxrl.core.spec import EnvSpec
from jaxrl.core.text import as_typed
from jaxrl.envs.families import full_id
from jaxrl.envs.registry import EnvLike
from jaxrl.ops.trees import named_leaves
from jaxrl.runs.config.file import read_config_file
from jaxrl.runs.config.presets import ENV_PREFIX
from jaxrl.runs.config.resolve import resolve_changes
from jaxrl.runs.config.settings import RunSettings
from jaxrl.runs.config.stored import encode_value, has_objects
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.runs.storage.migrations import FORMAT_VERSION, check_version
from jaxrl.studies.fingerprints import changed_object, objects_among, take_fingerprints

CELL_FILE = "cell.json"
# In a run's folder: the error on its first line, and then the traceback.
FAILURE_FILE = "failure.txt"
# In a run's folder: the lock of the process that trains it, and the seeds of its last attempt.
CLAIM_FILE = ".claim"
ATTEMPT_FILE = ".attempt"
_MAX_LETTERS = 48


def folder_name(name: str) -> str:
    """A safe folder name such as `brax-ant`, with a checksum if more than colons had to change."""
    plain = re.sub(r"[^\w.+-]+", "-", name).strip(".-")[:_MAX_LETTERS]
    if plain and plain == name.replace(":", "-"):
        return plain
    return f"{plain}-{zlib.crc32(ascii(name).encode()):08x}".lstrip("-")


def read_record(path: Path) -> dict[str, Any] | None:
    """The `cell.json` in a folder, if it has one."""
    if not (path / CELL_FILE).is_file():
        return None
    record = read_json(path / CELL_FILE)
    check_version(path, record.get("format_version", FORMAT_VERSION))
    if missing := {"task", "name", "asked", "agent"} - record.keys():
        raise InputError(f"{path / CELL_FILE} is damaged: {min(missing)!r} is missing")
    return record


def _settings_of_object(env: EnvLike) -> dict[str, Any]:
    """The time limit and the scalar `params` of a pure-JAX environment."""
    spec = getattr(env, "spec", None)
    if not isinstance(spec, EnvSpec):
        return {}
    params = named_leaves(getattr(env, "params", None))
    scalars = {name: float(x) for name, x in params.items() if np.ndim(x) == 0}
    found = scalars | {"max_episode_steps": spec.max_episode_steps}
    return {ENV_PREFIX + name: value for name, value in found.items()}


@dataclasses.dataclass
class Cell:
    """One algorithm on one task: the arguments of `train` for its runs, except for the seeds.

    Attributes:
        task: The row's name in the table.
        name: The column's name in the table.
        objects: By setting, the objects and code that `cell.json` has fingerprints of.
    """

    path: Path
    task: str
    name: str
    algorithm: str | Agent[Any]
    env: EnvLike
    settings: dict[str, Any]

    def __post_init__(self) -> None:
        """Reads the settings without building the environment, which can take seconds."""
        is_named = isinstance(self.algorithm, str)
        base: Any = make_agent(str(self.algorithm)) if is_named else self.algorithm
        changes = {name: value for name, value in self.settings.items() if name != "preset"}
        self.agent, run, self.env_settings = resolve_changes(base, RunSettings(), changes)
        self.seconds = run.max_seconds
        values = self.settings | self.agent.as_dict() | run.as_dict()
        values |= {ENV_PREFIX + name: value for name, value in self.env_settings.items()}
        asked = {name: values.get(name) for name in self.settings if name not in INCIDENTAL}
        asked["algorithm"] = stored_name(str(self.algorithm)) if is_named else algorithm_name(base)
        asked["env"] = full_id(self.env) if isinstance(self.env, str) else None
        asked = _settings_of_object(self.env) | asked
        of_object = {} if is_named else self.agent.as_dict()
        self._record: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "task": self.task,
            "name": self.name,
            "asked": {name: encode_value(value) for name, value in asked.items()},
            "agent": {name: encode_value(value) for name, value in of_object.items()},
        }
        self.objects = objects_among(self.agent, values | {"env": self.env})
        self._fingerprints = take_fingerprints(self.objects)

    def __str__(self) -> str:
        return f"{self.name} on {self.task}"

    def folder(self, first_seed: int) -> RunFolder:
        """The folder of the run that starts with this seed."""
        return RunFolder(self.path / f"seed-{first_seed}")

    def locked(self) -> filelock.BaseFileLock:
        """Lets one process at a time look at the cell's runs, claim one, or change `cell.json`."""
        return filelock.FileLock(self.path / ".lock")

    def unfinished(self, seeds: range, seeds_per_run: int) -> list[range]:
        """The seeds of each run that is still to do: started runs first, then new ones."""
        begun = self.read_begun()
        held = {seed for run in begun for seed in run}
        runs = [
            run
            for run in begun
            if overlap(run, seeds) and not self.folder(run.start).summary.exists()
        ]
        for is_held, group in itertools.groupby(seeds, held.__contains__):
            stretch = list(group)
            missing = range(0) if is_held else range(stretch[0], stretch[-1] + 1)
            runs += [missing[i : i + seeds_per_run] for i in range(0, len(missing), seeds_per_run)]
        return runs

    def read_begun(self) -> list[range]:
        """Calls `begun` under the lock. It creates nothing if the cell has no folder yet."""
        if not self.path.is_dir():
            return []
        with self.locked():
            return self.begun()

    def begun(self) -> list[range]:
        """The seeds of each run that is stored or claimed. The cell must be locked.

        Raises:
            InputError: If those runs were started with other settings or objects.
        """
        runs = [run for path in sorted(self.path.glob("seed-*")) if (run := _seeds_in(path))]
        if runs and (stored := read_record(self.path)) and (change := self._change_from(stored)):
            raise InputError(
                f"{self.path} was begun with {change}; repeat the settings, "
                "delete that folder, or choose another"
            )
        return runs

    def settings_of_new_runs(self) -> dict[str, Any]:
        """The settings of a stored run, if any, since defaults and presets change with releases."""
        first = min(self.path.glob("seed-*/config.json"), default=None)
        if first is None:
            return dict(self.settings)
        stored = {
            name: value
            for name, value in read_config_file(first).items()
            if name not in ("algorithm", "env", *INCIDENTAL) and not has_objects(value)
        }
        return stored | self.settings | {"preset": False}

    def write_record(self) -> None:
        """Writes `cell.json`. The cell must be locked, and `begun` must have accepted it."""
        stored = read_record(self.path)
        record = stored if stored and not self._change_from(stored) else self._record
        fingerprints = self._fingerprints | record.get("fingerprints", {})
        write_json(self.path / CELL_FILE, record | {"fingerprints": fingerprints})

    def fitted_steps(self, fit: Callable[[], int]) -> int:
        """The steps of each run under a budget in seconds. Only the first process calls `fit`."""
        with filelock.FileLock(self.path / ".pilot"):
            steps: int = read_json(self.path / CELL_FILE).get("steps") or fit()
            with self.locked():
                record = read_json(self.path / CELL_FILE)
                write_json(self.path / CELL_FILE, record | {"steps": steps})
        return steps

    def _change_from(self, stored: dict[str, Any]) -> str | None:
        """Describes the first difference between a stored record and this cell, if any."""
        # A later release may add settings to an agent.
        shared = stored["agent"].keys() & self._record["agent"].keys()
        old, new = (
            {name: each["agent"][name] for name in shared}
            | each["asked"]
            | {"name": each["name"], "agent_object": bool(each["agent"])}
            for each in (stored, self._record)
        )
        for name in sorted(old | new):
            # A setting that is left out has its preset's value, which need not be none.
            if name not in old or name not in new or old[name] != new[name]:
                had, has = (
                    f"{name}={as_typed(x[name])}" if name in x else f"no {name}" for x in (old, new)
                )
                return f"{had}, and is now asked for with {has}"
        if changed := changed_object(stored.get("fingerprints", {}), self._fingerprints):
            return f"an object as {changed} whose attributes or code differ from this one's"
        return None


def overlap(first: range, second: range) -> bool:
    """Whether two runs have a seed in common."""
    return first.start < second.stop and second.start < first.stop


def _seeds_in(path: Path) -> range | None:
    """The seeds of a run that has stored its config, or that a live process is about to start."""
    folder = RunFolder(path)
    attempt = path / ATTEMPT_FILE
    # The claim is tried first, since its process may store the config and end at any moment.
    is_starting = attempt.exists() and attempt.stat().st_size > 0 and _is_claimed(path)
    if not (is_starting or folder.config.exists()):
        return None
    source = folder.config if folder.config.exists() else attempt
    with folder.expecting_keys(source):
        return stored_seeds(read_json(source))


def _is_claimed(path: Path) -> bool:
    try:
        with filelock.FileLock(path / CLAIM_FILE, timeout=0):
            return False
    except filelock.Timeout:
        return True
