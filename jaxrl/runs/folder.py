"""The files of a run."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxrl.core.errors import InputError

FORMAT_VERSION = 1


class RunFolder:
    """Knows where each part of a run lies, and never writes over another run."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.json"
        self.manifest = self.path / "manifest.json"
        self.metrics = self.path / "metrics.jsonl"
        self.summary = self.path / "summary.json"
        self.curve = self.path / "curve.png"
        self.checkpoints = self.path / "checkpoints"

    def check_free(self) -> None:
        """Refuses a place where any file of a run stands already."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file; choose a folder for the run")
        for part in (
            self.config, self.manifest, self.metrics, self.summary, self.curve, self.checkpoints
        ):  # fmt: skip
            if part.exists():
                raise InputError(f"{self.path} already holds a run ({part.name}); choose another")

    def create(self, config: dict[str, Any], spec: dict[str, Any]) -> None:
        """Claims the folder. Of two processes that try at once, one is refused."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            write_json(self.config, config)
            write_json(self.manifest, {"format_version": FORMAT_VERSION, "spec": spec})
        except OSError as error:
            raise InputError(f"cannot start a run in {self.path}: {error.strerror}") from error

    def append_metrics(self, rows: Iterable[dict[str, Any]]) -> None:
        """Adds one line per row."""
        with self.metrics.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(_without_nan(row)) + "\n" for row in rows)

    def check_finished(self) -> None:
        """Refuses what is not a whole run in a format that this version reads."""
        if not self.manifest.is_file():
            raise InputError(f"{self.path} holds no run: {self.manifest.name} is missing")
        version = read_json(self.manifest).get("format_version")
        if version != FORMAT_VERSION:
            raise InputError(f"{self.path} has format version {version}; upgrade jaxrl to open it")
        if not self.summary.is_file():
            raise InputError(f"the run in {self.path} has not finished, so it has no policy")

    def read_metrics(self) -> list[dict[str, Any]]:
        """The rows of `metrics.jsonl`."""
        return [
            _parse(self.metrics, line) for line in _read(self.metrics).splitlines() if line.strip()
        ]

    def checkpoint(self, steps: int) -> Path:
        """Where the state after so many steps lies."""
        return self.checkpoints / str(steps)


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Writes a new file of strict JSON, with null for NaN."""
    with path.open("x", encoding="utf-8") as file:
        file.write(json.dumps(_without_nan(content), indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object, and names the file if it is missing or damaged."""
    return _parse(path, _read(path))


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def _parse(path: Path, text: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} is damaged: it must hold JSON objects")
    return content


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nan(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
