"""The files of a run, and who may write them."""

import contextlib
import errno
import os
import shlex
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from jaxrl._platform.files import read_json, refuse_url, write_json
from jaxrl.agents.base import Agent
from jaxrl.core.errors import InputError, RunError
from jaxrl.core.spec import EnvSpec
from jaxrl.core.values import read_path
from jaxrl.runs.config.settings import Config
from jaxrl.runs.config.stored import decode_config, decode_spec, encode_config, encode_spec
from jaxrl.runs.storage.arrays import is_plain
from jaxrl.runs.storage.migrations import FORMAT_VERSION, check_version
from jaxrl.training import distributed

LOCK = ".lock"
# NFS can hide a new file for this long.
_SECONDS_TO_SHOW = 60


class RunFolder:
    """A run's folder: the paths of its files, and checks against overwriting another run."""

    def __init__(self, path: str | Path, part_of: "RunFolder | None" = None) -> None:
        refuse_url(path)
        self.given, self._whole = read_path(path), part_of or self
        # A callback or a notebook may change the working directory.
        self.path = self.given.resolve()
        self.config = self.path / "config.json"
        self.manifest = self.path / "manifest.json"
        self.metrics = self.path / "metrics.jsonl"
        self.summary = self.path / "summary.json"
        self.curve = self.path / "curve.png"
        self.goals = self.path / "goals"
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"
        self.sweep = self.path / "sweep.json"
        self.wandb_note = self.path / "wandb" / "next_steps.json"

    def __str__(self) -> str:
        return str(self.given)

    @property
    def resume_command(self) -> str:
        """The shell command that resumes this run, or its sweep."""
        return f"jaxrl resume {shlex.quote(str(self._whole))}"

    def check_free(self) -> None:
        """Refuses a path that already holds any file of a run."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self} is a file; choose a folder for the run")
        parts = [self.config, self.metrics, self.summary, self.curve]
        parts += [self.checkpoints, self.tensorboard, self.sweep]
        # A kill in the middle of `create` leaves only our manifest, which may be overwritten.
        if not self._has_manifest():
            parts.append(self.manifest)
        for part in parts:
            if part.exists():
                raise InputError(
                    f"{self} already holds a {'sweep' if self.sweep.exists() else 'run'} "
                    f"({part.name}); choose another folder, "
                    f"or continue it with `{self.resume_command}`"
                )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Locks other writers out. The OS frees the lock however the process ends."""
        lock = filelock.FileLock(self.path / LOCK)
        if distributed.are_several() and not is_plain(self.path):
            raise InputError(f"several processes cannot save in {self.path}; avoid []*?\\ in it")
        try:
            with distributed.failing_together():
                if distributed.is_leader():
                    self._acquire(lock)
            yield
        finally:
            lock.release()

    def is_being_written(self) -> bool:
        """Whether a process holds the lock of this run, or of the sweep that it is part of."""
        whole = RunFolder(self.path.parent)
        locks = [self.path / LOCK, *[whole.path / LOCK] * whole.sweep.exists()]
        return any(_is_held(lock) for lock in locks if os.access(lock, os.W_OK))

    @contextlib.contextmanager
    def writing(self, what: str) -> Iterator[None]:
        """Turns a failed write into a `RunError` that says how to resume."""
        try:
            yield
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            cause = "the disk is full" if is_full else error.strerror or error
            remedy = (
                f"; its checkpoints so far are whole, so fix that, then `{self.resume_command}`"
            )
            has_begun = self._whole.config.exists() or self._whole.sweep.exists()
            raise RunError(f"cannot write {what} in {self}: {cause}{remedy * has_begun}") from error

    def create(self, config: Config, spec: EnvSpec, changes: Sequence[Any] = ()) -> None:
        """Starts a run in the locked folder. One that has been resumed brings its `changes`."""
        self.check_free()
        manifest = {"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex[:12]}
        with self.writing("the config"):
            self.path.mkdir(exist_ok=True)
            write_json(self.manifest, manifest | {"spec": encode_spec(spec), "changes": [*changes]})
            write_json(self.config, encode_config(config))

    def start_on_leader(self, create: Callable[[], None]) -> None:
        """Lets the leader `create` the first files, and checks that all processes see them."""
        with distributed.failing_together():
            if distributed.is_leader():
                create()
        deadline = time.monotonic() + _SECONDS_TO_SHOW
        with distributed.failing_together():
            while not (self.config.exists() or self.sweep.exists()):
                if time.monotonic() > deadline:
                    raise InputError(f"{self.path} is not the folder that process 0 sees; share it")
                time.sleep(0.5)

    def change_config(self, changes: dict[str, Any], steps: int) -> None:
        """Stores new settings, and notes in the manifest what they replaced, and when."""
        stored, manifest = read_json(self.config), self.read_manifest()
        manifest["changes"].append(change_entry(stored, changes, steps))
        write_json(self.manifest, manifest)
        write_json(self.config, stored | changes)

    def change_spec(self, spec: EnvSpec) -> None:
        """Stores the spec in the manifest, if it differs from the stored one."""
        if spec != self.read_spec():
            write_json(self.manifest, self.read_manifest() | {"spec": encode_spec(spec)})

    def read_manifest(self) -> dict[str, Any]:
        """The manifest. Refuses a folder that holds no run in a format that this version reads."""
        if self.sweep.exists():
            raise InputError(
                f"{self} holds a sweep; name one of its trials' folders, or in Python use "
                "load_sweep or resume_sweep"
            )
        if not self.manifest.is_file():
            cause = f"{self.manifest.name} is missing" if self.path.exists() else "no such folder"
            raise InputError(f"{self} holds no run: {cause}")
        manifest = read_json(self.manifest)
        version = manifest.get("format_version")
        if version is None:
            raise InputError(f"{self} holds no run: {self.manifest.name} is not jaxrl's")
        check_version(self, version)
        if not self.config.exists():
            raise InputError(f"{self} holds no run: {self.config.name} is missing")
        return manifest

    def read_config(self, agent: Agent[Any] | None) -> Config:
        """The run's config. `agent` supplies what could not be stored."""
        self.read_manifest()
        with self.expecting_keys(self.config):
            return decode_config(read_json(self.config), agent)

    def read_spec(self) -> EnvSpec:
        """The spaces of the run's environment."""
        with self.expecting_keys(self.manifest):
            return decode_spec(self.read_manifest()["spec"])

    @contextlib.contextmanager
    def expecting_keys(self, path: Path) -> Iterator[None]:
        """Turns a `KeyError` into an `InputError` that names the damaged file."""
        try:
            yield
        except KeyError as error:
            raise InputError(f"{path} is damaged: {error} is missing") from error

    def _acquire(self, lock: filelock.BaseFileLock) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"another process is writing the run in {self}") from None
        except OSError as error:
            raise InputError(f"cannot write a run in {self}: {error.strerror}") from error

    def _has_manifest(self) -> bool:
        with contextlib.suppress(InputError):
            return {"format_version", "spec"} <= read_json(self.manifest).keys()
        return False


def change_entry(stored: dict[str, Any], changes: dict[str, Any], steps: int) -> dict[str, Any]:
    """A manifest's note of new settings: when they came, and what they replaced."""
    return {"at_steps": steps, "from": {name: stored.get(name) for name in changes}, "to": changes}


def _is_held(lock: Path) -> bool:
    try:
        with filelock.FileLock(lock, blocking=False):
            return False
    except filelock.Timeout:
        return True
