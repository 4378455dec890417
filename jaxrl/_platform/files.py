"""Atomic file writes, checks that a path is safe to write, and strict JSON."""

import contextlib
import json
import math
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from jaxrl.core.errors import InputError, RunError
from jaxrl.core.values import read_path

PARTIAL = ".partial"
# A `Path` keeps only one slash of gs://bucket. A single letter is a drive on Windows.
_URL = re.compile(r"[A-Za-z][\w+.:-]+:(/|$)")
# The files that mark a folder as a run or a sweep.
_MARKERS = {"manifest.json": "run", "sweep.json": "sweep"}
# The names that jaxrl itself uses in a run's or a sweep's folder.
_RESERVED = {
    *_MARKERS,
    ".lock",
    "best.json",
    "checkpoints",
    "config.json",
    "curve.png",
    "goals",
    "metrics.jsonl",
    "progress.json",
    "ranking.json",
    "ranking.png",
    "summary.json",
    "tensorboard",
    "wandb",
}


def refuse_url(path: str | Path) -> None:
    """Raises `InputError` for a URL, which would become a local folder with a name like `gs:`."""
    if _URL.match(Path(path).as_posix()):
        raise InputError(f"{path} is a URL; give a local path, or mount the bucket")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Opens a temporary file that atomically replaces `path` once it is complete."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            yield file
        sync(partial)
        partial.replace(path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    is_folder = path.is_dir()
    # Windows and some network file systems cannot do this for a folder.
    with contextlib.suppress(OSError) if is_folder else contextlib.nullcontext():
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def to_json(content: Any, indent: int | None = None) -> str:
    """Strict JSON, with null for NaN and infinity."""
    return json.dumps(_without_nan(content), indent=indent)


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Writes strict JSON to a file, atomically."""
    with replacing(path) as file:
        file.write(f"{to_json(content, indent=2)}\n".encode())


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object, and names the file if it is missing or damaged."""
    text = read_bytes(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} is damaged: it must hold a JSON object")
    return content


def read_bytes(path: Path) -> bytes:
    """Reads a file, and names it if that fails."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nan(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def check_file(path: str | Path) -> Path:
    """Refuses a path that `saving` cannot or must not write. Call it before slow work."""
    file = _check_place(path)
    if file.is_dir() or str(path).endswith(("/", os.sep)):
        raise InputError(f"{path} is a folder; name a file")
    if file.exists() and not (file.is_file() and os.access(file, os.W_OK)):
        raise InputError(f"{file} is read-only or no regular file; choose another name")
    _check_writable(file, _resolved(file).parent)
    return file


def check_empty_folder(path: str | Path) -> Path:
    """Refuses a path unless it is a new or empty folder that can and may be written."""
    folder = _check_place(path)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is no empty folder; choose a new one")
    _check_writable(folder, _resolved(folder))
    return folder


@contextlib.contextmanager
def saving(path: str | Path) -> Iterator[BinaryIO]:
    """Checks `path`, and opens a file that atomically replaces it. Missing folders are created."""
    # A symbolic link stays, and leads to the new file.
    target = _resolved(check_file(path))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as file:
            yield file
            if target.exists():
                shutil.copymode(target, file.name)
    except OSError as error:
        cause = error.strerror or error
        raise RunError(f"cannot write {path}: {cause}; fix that or choose another path") from error


def _check_place(path: str | Path) -> Path:
    """Refuses URLs, and the files of runs and sweeps, also behind a symbolic link."""
    refuse_url(path)
    place = read_path(path)
    # A run's checkpoints may themselves be a link to another disk.
    for spelling in (Path(os.path.normpath(place.absolute())), _resolved(place)):
        for part in (spelling, *spelling.parents):
            # Some file systems ignore case.
            if part.name.lower() in _RESERVED and (kind := kind_of(part.parent)):
                raise InputError(
                    f"{part.name} belongs to the {kind} in {part.parent}; choose another name"
                )
    return place


def kind_of(folder: Path) -> str | None:
    """The kind of a folder: "run", "sweep" or None. Other programs write a manifest.json too."""
    for name, kind in _MARKERS.items():
        with contextlib.suppress(InputError):
            if "format_version" in read_json(folder / name):
                return kind
    return None


def _check_writable(path: Path, folder: Path) -> None:
    nearest = next(each for each in (folder, *folder.parents) if each.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"cannot write {path}: {nearest} is no folder that you may write in")


def _resolved(path: Path) -> Path:
    """The real path. Unlike `Path.resolve`, this does not raise for a loop of symbolic links."""
    return Path(os.path.realpath(path))
