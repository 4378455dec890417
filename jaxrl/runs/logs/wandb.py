"""Weights & Biases logging: one W&B run per seed, in a group."""

import importlib.util
import uuid
from collections.abc import Sequence
from typing import Any, Self

from jaxrl._platform.files import read_json, write_json
from jaxrl.core.errors import RunError, missing_extra
from jaxrl.runs.config.settings import Config
from jaxrl.runs.config.stored import encode_config
from jaxrl.runs.logs.rows import Row, scalars
from jaxrl.runs.storage.folder import RunFolder


def check_installed() -> None:
    """Raises an error with the extra to install if `wandb` is missing."""
    if importlib.util.find_spec("wandb") is None:
        raise missing_extra("wandb_project", "wandb")


class WandbLog:
    """A logger and context that sends the rows that W&B lacks, earlier ones included."""

    def __init__(self, config: Config, folder: RunFolder | None, earlier: Sequence[Row]) -> None:
        import wandb

        run_id = folder.read_manifest()["id"] if folder else uuid.uuid4().hex[:12]
        group = folder.path.name if folder else f"{config.title} {run_id}"
        if folder and RunFolder(folder.path.parent).sweep.exists():
            group = f"{folder.path.parent.name}/{group}"
        self._runs: dict[int, Any] = {}
        try:
            for seed in config.run.seeds:
                self._runs[seed] = wandb.init(
                    project=config.run.wandb_project,
                    id=f"{run_id}-{seed}",
                    name=f"{group} seed {seed}",
                    group=group,
                    config=encode_config(config) | {"seed": seed},
                    dir=folder.path if folder else None,
                    # Offline too: `wandb sync` then appends to the run, and does not replace it.
                    resume="allow",
                    reinit="create_new",
                    settings=wandb.Settings(console="off", quiet=True),
                )
        except wandb.Error as error:
            self.__exit__(RunError)
            remedy = f"; fix that, then `{folder.resume_command}`" if folder else ""
            raise RunError(f"Weights & Biases cannot start: {error}{remedy}") from error
        # Offline, there is no server to ask how far a run has come, so the folder keeps a note.
        # Online, the note does not count, since the rows that it covers may never have been synced.
        is_offline = any(run.offline for run in self._runs.values())
        self._folder = folder if is_offline else None
        noted = {}
        if self._folder and self._folder.wandb_note.exists():
            noted = read_json(self._folder.wandb_note)
        self._next_steps = {
            seed: max(run.step, noted.get(str(seed), 0)) for seed, run in self._runs.items()
        }
        self(earlier)

    def __call__(self, rows: Sequence[Row]) -> None:
        for row in rows:
            seed, steps = row["seed"], row["steps"]
            if steps >= self._next_steps[seed]:
                self._runs[seed].log(scalars(row), step=steps, commit=True)
                self._next_steps[seed] = steps + 1
        if self._folder:
            with self._folder.writing("the logs"):
                write_json(
                    self._folder.wandb_note, {str(k): n for k, n in self._next_steps.items()}
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_class: object, *_: object) -> None:
        for run in self._runs.values():
            run.finish(exit_code=int(error_class is not None))
