"""Strict JSON, and writes that a kill or a power cut leaves whole or absent."""

import contextlib
import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from jaxrl.core.errors import InputError

PARTIAL = ".partial"
# A `Path` keeps only one slash of gs://bucket. A single letter is a drive on Windows.
_URL = re.compile(r"[A-Za-z][\w+.:-]+:(/|$)")


def refuse_url(path: str | Path) -> None:
    """A URL would become a local folder of the name `gs:`."""
    if _URL.match(Path(path).as_posix()):
        raise InputError(f"{path} is a URL; give a local path, or mount the bucket")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Opens a file that takes the place of `path` once it is whole."""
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
    """Replaces a file by strict JSON."""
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
