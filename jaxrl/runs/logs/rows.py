"""Logged rows, one per seed and logged step, and `metrics.jsonl`, the source of all other logs."""

import json
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl._platform.files import read_bytes, replacing, to_json
from jaxrl.runs.progress import Progress

Row = dict[str, Any]
# Takes the rows of all running seeds at one step.
Logger = Callable[[list[Row]], None]


def make_rows(
    progress: Progress, metrics: dict[str, np.ndarray], members: Iterable[int]
) -> dict[int, Row]:
    """The rows of some members, without their `seed`, from `[seed]` metrics."""
    shared = {
        "steps": progress.steps,
        "seconds": progress.seconds,
        "steps_per_second": progress.steps_per_second,
        "eval_return": math.nan,
    }
    return {
        index: shared | {name: values[index].item() for name, values in metrics.items()}
        for index in members
    }


def scalars(row: Row) -> dict[str, float]:
    """A row's finite metrics, without `seed` and `steps`."""
    return {
        name: value
        for name, value in row.items()
        if name not in ("seed", "steps") and value is not None and math.isfinite(value)
    }


def as_metrics(rows: Sequence[Row], seeds: Sequence[int]) -> dict[str, np.ndarray]:
    """A `[seed, entry]` array by name, with NaN where there was nothing to report."""
    seconds = {row["steps"]: row["seconds"] for row in rows}
    entries = {steps: entry for entry, steps in enumerate(seconds)}
    places = {seed: index for index, seed in enumerate(seeds)}
    names = ["steps", "seconds", "eval_return", "episode_return"]
    names += [name for row in rows for name in row if name != "seed"]
    arrays = {name: np.full((len(seeds), len(entries)), np.nan) for name in dict.fromkeys(names)}
    for row in rows:
        for name, value in scalars(row).items():
            arrays[name][places[row["seed"]], entries[row["steps"]]] = value
    arrays["steps"][:], arrays["seconds"][:] = list(seconds), list(seconds.values())
    return arrays


def append_rows(path: Path, rows: Iterable[Row]) -> None:
    """Adds one line per row."""
    with path.open("ab") as file:
        file.write(_lines(rows))


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    """Replaces the file with these rows."""
    with replacing(path) as file:
        file.write(_lines(rows))


def read_rows(path: Path, seeds: Sequence[int], until: float = math.inf) -> list[Row]:
    """The rows up to step `until`. Damaged lines are skipped."""
    lines = read_bytes(path).rstrip().splitlines() if path.exists() else []
    rows: list[Row] = []
    damaged: list[int] = []
    for number, line in enumerate(lines, 1):
        if (row := _parse_row(line, seeds)) is not None:
            rows.append(row)
        # A kill may truncate the last line, and a power cut any line after the last checkpoint.
        elif line.strip() and number < len(lines) and not (rows and rows[-1]["steps"] >= until):
            damaged.append(number)
    if damaged:
        message = f"{path} has {len(damaged)} damaged line(s), from line {damaged[0]}"
        warnings.warn(f"{message}; they are left out", stacklevel=2)
    return [row for row in rows if row["steps"] <= until]


def _parse_row(line: bytes, seeds: Sequence[int]) -> Row | None:
    try:
        row = dict(json.loads(line))
    except (ValueError, TypeError, RecursionError):
        return None
    is_numbers = all(isinstance(value, int | float | None) for value in row.values())
    is_placed = row.get("seed") in seeds and None not in (row.get("steps"), row.get("seconds"))
    return row if is_numbers and is_placed else None


def _lines(rows: Iterable[Row]) -> bytes:
    return "".join(f"{to_json(row)}\n" for row in rows).encode()
