"""One algorithm on one task: a folder with `cell.json`, and a run for each group of seeds."""

import contextlib
import dataclasses
import itertools
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from jaxrl.agents.base import Agent
from jaxrl.agents.registry import algorithm_name, make_agent, stored_name
from jaxrl.core.errors import InputError
from jaxrl.core.spec import EnvSpec
from jaxrl.core.text import as_typed
from jaxrl.envs.families import full_id
from jaxrl.envs.registry import EnvLike
from jaxrl.ops.trees import named_leaves
from jaxrl.runs.config import RunSettings
from jaxrl.runs.presets import ENV_PREFIX
from jaxrl.runs.resolve import resolve_changes
from jaxrl.runs.storage.files import read_json, write_json
from jaxrl.runs.storage.folder import FORMAT_VERSION, RunFolder
from jaxrl.runs.stored_config import encode_value
from jaxrl.runs.views.experiments import INCIDENTAL, stored_seeds

CELL_FILE = "cell.json"
# In a run's folder: the error on its first line, and then the traceback.
FAILURE_FILE = "failure.txt"
_MAX_LETTERS = 48


def folder_name(name: str) -> str:
    """Such as `brax-ant`. A name that loses more than its colons gets a checksum."""
    plain = re.sub(r"[^\w.+-]+", "-", name).strip(".-")[:_MAX_LETTERS]
    if plain and plain == name.replace(":", "-"):
        return plain
    return f"{plain}-{zlib.crc32(ascii(name).encode()):08x}".lstrip("-")


def read_record(path: Path) -> dict[str, Any] | None:
    """The `cell.json` in a folder, if it has one."""
    if not (path / CELL_FILE).is_file():
        return None
    record = read_json(path / CELL_FILE)
    if record.get("format_version", 0) > FORMAT_VERSION:
        raise InputError(f"{path} has format version {record['format_version']}; upgrade jaxrl")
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
    """What `train` gets for each of its runs, but for the seeds.

    Attributes:
        task: The row's name in the table.
        name: The column's.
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
        base: Any = (
            make_agent(self.algorithm) if isinstance(self.algorithm, str) else self.algorithm
        )
        changes = {name: value for name, value in self.settings.items() if name != "preset"}
        self.agent, run, self.env_settings = resolve_changes(base, RunSettings(), changes)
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

    def __str__(self) -> str:
        return f"{self.name} on {self.task}"

    def folder(self, first_seed: int) -> RunFolder:
        """That of the run which starts with this seed."""
        return RunFolder(self.path / f"seed-{first_seed}")

    def check_same(self) -> None:
        """Refuses to go on with other settings than its runs so far were asked to have."""
        stored = read_record(self.path)
        if stored is None or not self._begun():
            return
        own = self._record
        # A later release may add settings to an agent.
        shared = stored["agent"].keys() & own["agent"].keys()
        old, new = (
            {name: each["agent"][name] for name in shared} | each["asked"] | {"name": each["name"]}
            for each in (stored, own)
        )
        if differing := sorted(name for name in old | new if old.get(name) != new.get(name)):
            name = differing[0]
            had, has = (
                f"{name}={as_typed(x[name])}" if name in x else f"no {name}" for x in (old, new)
            )
            raise InputError(
                f"{self.path} was begun with {had}, and is now asked for with {has}; "
                "repeat the settings, or choose another folder"
            )

    def unfinished(self, seeds: range, seeds_per_run: int) -> list[range]:
        """The seeds of each run that is still to do: first those begun, then new ones."""
        begun = self._begun()
        held = {seed for run in begun for seed in run}
        runs = [
            run
            for run in begun
            if set(run) & set(seeds) and not self.folder(run.start).summary.exists()
        ]
        for is_held, group in itertools.groupby(seeds, held.__contains__):
            stretch = list(group)
            missing = range(0) if is_held else range(stretch[0], stretch[-1] + 1)
            runs += [missing[i : i + seeds_per_run] for i in range(0, len(missing), seeds_per_run)]
        return runs

    @contextlib.contextmanager
    def editing_record(self) -> Iterator[dict[str, Any]]:
        """Gives the content of `cell.json` to one process at a time, and stores it afterwards."""
        with filelock.FileLock(self.path / ".lock"):
            self.check_same()
            record = read_record(self.path) or {}
            if any(record.get(name) != value for name, value in self._record.items()):
                record = record if record and self._begun() else dict(self._record)
            yield record
            write_json(self.path / CELL_FILE, record)

    def _begun(self) -> list[range]:
        runs = []
        for config in sorted(self.path.glob("seed-*/config.json")):
            with RunFolder(config.parent).expecting_keys(config):
                runs.append(stored_seeds(read_json(config)))
        return runs
