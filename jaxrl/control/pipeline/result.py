"""The pipeline's result, and its output folder."""

import contextlib
import dataclasses
import importlib.util
import math
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl._platform.files import check_empty_folder, saving, to_json
from jaxrl.analysis.plots.figure import Figure, as_png
from jaxrl.control.assessment import CONDITIONS, Assessment
from jaxrl.control.pipeline.portraits import draw_portraits
from jaxrl.core.errors import InputError
from jaxrl.envs.tasks.plants.plant import Plant
from jaxrl.export.writing import suffix, write_controller
from jaxrl.runs.config.stored import encode_value

STUDENTS = ("direct student", "robust student")
_FORMAT_VERSION = 1
_LISTED_STARTS = 10


@dataclasses.dataclass(frozen=True, repr=False)
class PipelineResult:
    """The pipeline's result, which prints as a table. Dict keys are rows, like "robust student".

    Attributes:
        plant: The plant.
        seed: Seed of the training runs.
        settings: The resolved settings, by their flat names.
        controllers: A policy for each student and trained expert, and a function for other rows.
        assessments: Each controller's metrics and episodes.
        unsafe_starts: Each student's `[found, state]` unsafe initial states, from `falsify`.
        no_baseline: The reason why there is no LQR baseline, or None.
    """

    plant: Plant
    seed: int
    settings: dict[str, Any]
    controllers: dict[str, Any]
    assessments: dict[str, Assessment]
    unsafe_starts: dict[str, np.ndarray]
    no_baseline: str | None

    def __repr__(self) -> str:
        conditions = "".join(f"{name:>8}" for name in CONDITIONS)
        lines = [
            f"{self.plant.name:<16}{'safe, %':>24}{'energy':>24}",
            f"{'':16}{conditions}{conditions}{'Lipschitz':>11}",
        ]
        for name, each in self.assessments.items():
            numbers = [*(100 * rate for rate in each.safe_rate.values()), *each.energy.values()]
            lines.append(f"{name:<16}{''.join(map(_cell, numbers))}   {_cell(each.lipschitz)}")
        lines += [f"There is no linear baseline: {self.no_baseline}."] * bool(self.no_baseline)
        for name, starts in self.unsafe_starts.items():
            example = f", such as {np.array2string(starts[0], precision=4)}" if len(starts) else ""
            lines.append(
                f"The search found {len(starts)} unsafe initial state(s) for the {name}{example}."
            )
        return "\n".join(lines)

    def table(self) -> dict[str, Any]:
        """The content of `table.json`."""
        rows = {
            name: {"safe_rate": each.safe_rate, "energy": each.energy, "lipschitz": each.lipschitz}
            for name, each in self.assessments.items()
        }
        return {
            "format_version": _FORMAT_VERSION,
            "plant": self.plant.name,
            "seed": self.seed,
            "controllers": rows,
            "unsafe_starts": {
                x: y[:_LISTED_STARTS].tolist() for x, y in self.unsafe_starts.items()
            },
            "settings": {name: encode_value(value) for name, value in self.settings.items()},
        }

    def plot(self) -> Figure:
        """Each controller's phase portrait, with its safe and unsafe initial states."""
        episodes = {name: each.trajectories["clean"] for name, each in self.assessments.items()}
        return draw_portraits(self.plant, episodes)

    def save(self, folder: str | Path) -> None:
        """Writes the table, the portraits and the networks into a new or empty folder."""
        folder = check_empty_folder(folder)
        for name in (name for name in self.controllers if name.startswith("expert")):
            # Only experts that are dense networks can be exported in this format.
            with contextlib.suppress(InputError):
                self._export(name, folder, "polar")
        formats = ["polar", "reachnn", *["onnx"] * bool(importlib.util.find_spec("onnx"))]
        refusals = []
        for name in STUDENTS:
            for format_ in formats:
                try:
                    self._export(name, folder, format_)
                except InputError as error:
                    refusals.append(f"The {name} has no {format_} file: {error}.")
        contents = {
            "table.txt": "\n".join([repr(self), *refusals, ""]).encode(),
            "portraits.png": as_png(self.plot()),
            "table.json": f"{to_json(self.table(), indent=2)}\n".encode(),
        }
        for name, content in contents.items():
            with saving(folder / name) as file:
                file.write(content)

    def _export(self, name: str, folder: Path, format_: str) -> None:
        path = folder / (name.replace(" ", "_") + suffix(format_))
        write_controller(self.controllers[name], path, format=format_)


def _cell(number: float | None) -> str:
    return f"{'-':>8}" if number is None or math.isnan(number) else f" {number:7.1f}"
