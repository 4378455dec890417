"""A sweep's plan and progress, and the two files that store them."""

import dataclasses
import shutil
from typing import Any, Self

from jaxrl._platform.files import read_json, write_json
from jaxrl.core.errors import InputError
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.runs.storage.migrations import FORMAT_VERSION, check_version
from jaxrl.studies.fingerprints import Fingerprints
from jaxrl.studies.sweeps.trials import Part

_PROGRESS = "progress.json"
RANKING, PICTURE, BEST = "ranking.json", "ranking.png", "best.json"


@dataclasses.dataclass
class Record:
    """A sweep's plan and progress. It alone says which runs ended: users may change the folders.

    Attributes:
        swept: The names of the settings that differ.
        shared: The stored config that all trials have in common.
        trials: Each trial's remaining config, by trial number.
        devices: The number of devices that the user asked for, if any.
        wave_size: The user's limit on the members of a wave, if any.
        ended: For each run that has ended: its `trial`, `name`, `seeds`, `eval_return`,
            `diverged_seeds` and `dropped_episodes`.
        under_way: The wave in progress, to which the sweep's checkpoints belong.
        fingerprints: Digests of the environment and the other objects that all trials share.
    """

    swept: list[str]
    shared: dict[str, Any]
    trials: list[dict[str, Any]]
    devices: int | None
    wave_size: int | None
    ended: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    under_way: list[Part] = dataclasses.field(default_factory=list)
    fingerprints: Fingerprints = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, swept: list[str], configs: list[dict[str, Any]], **options: int | None) -> Self:
        """The record of a new sweep, from its trials' stored configs."""
        first = configs[0]
        shared = {x: first[x] for x in first if all(x in c and c[x] == first[x] for c in configs)}
        trials = [{name: x for name, x in each.items() if name not in shared} for each in configs]
        return cls(swept, shared, trials, options["devices"], options["wave_size"])

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        """Reads a sweep's record. Refuses a folder without one in a format this version reads."""
        if not folder.sweep.is_file():
            cause = f"{folder.sweep.name} is missing" if folder.path.exists() else "no such folder"
            raise InputError(f"{folder} holds no sweep: {cause}")
        stored, progress = read_json(folder.sweep), folder.path / _PROGRESS
        check_version(folder, stored.pop("format_version", None))
        try:
            record = cls(**stored, **read_json(progress) if progress.exists() else {})
            record.under_way = [Part(*part) for part in record.under_way]
        except TypeError as error:
            raise InputError(f"the sweep in {folder} is damaged: {error}") from error
        return record

    def create(self, folder: RunFolder) -> None:
        """Starts a sweep in the locked folder, unless it would write over anything."""
        folder.check_free()
        for path in (
            *(folder.path / x for x in (_PROGRESS, RANKING, PICTURE, BEST)),
            *folder.path.glob("trial-*"),
        ):
            if path.exists():
                raise InputError(f"{folder} already has a {path.name}; choose another folder")
        self.write_plan(folder)

    def write_plan(self, folder: RunFolder) -> None:
        """Stores the sweep's plan."""
        plan = {name: x for name, x in vars(self).items() if name not in ("ended", "under_way")}
        with folder.writing("the sweep"):
            write_json(folder.sweep, {"format_version": FORMAT_VERSION} | plan)

    def write_progress(self, folder: RunFolder) -> None:
        """Stores the sweep's progress. Between waves, it deletes the obsolete checkpoints."""
        with folder.writing("the sweep"):
            write_json(folder.path / _PROGRESS, {"ended": self.ended, "under_way": self.under_way})
            if not self.under_way and folder.checkpoints.exists():
                shutil.rmtree(folder.checkpoints)

    def config(self, trial: int) -> dict[str, Any]:
        """A trial's stored config."""
        return self.shared | self.trials[trial]

    def remainder(self, trial: int) -> Part:
        """A trial's unfinished seeds, which are always its last ones."""
        done = sum(len(run["seeds"]) for run in self.ended if run["trial"] == trial)
        return Part(trial, self.shared["seed"] + done, self.shared["num_seeds"] - done)

    def name(self, part: Part) -> str:
        """The name of the part's run folder."""
        name = f"trial-{part.trial:0{len(str(len(self.trials) - 1))}}"
        if part.num_seeds == self.shared["num_seeds"]:
            return name
        return f"{name}-seeds-{part.seed}-{part.seed + part.num_seeds - 1}"
