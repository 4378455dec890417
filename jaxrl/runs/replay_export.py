"""Takes a replay out of a checkpoint."""

from pathlib import Path

from jaxrl.core.errors import InputError
from jaxrl.core.types import Transition
from jaxrl.memory.replay import Cursor, ReplayState, contents
from jaxrl.runs.storage import checkpoints
from jaxrl.runs.storage.checkpoint import MEMORY, Checkpoint
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.runs.storage.replay_file import write_replay_file


def export_replay(folder: RunFolder, seed_index: int, path: Path) -> int:
    """Writes one seed's replay to a new `.npz` file, and returns how many transitions it holds."""
    if path.exists():
        raise InputError(f"{path} exists already; choose another name for the replay")

    def read(checkpoint: Checkpoint) -> ReplayState:
        if not checkpoint.has(f"{MEMORY}.storage"):
            raise InputError(
                f"the run in {folder} has no replay: its agent uses none, "
                "or it was trained with checkpoint_replay=false"
            )
        arrays = checkpoint.read(name for name in checkpoint.shapes if name.startswith(MEMORY))
        own = {name.rpartition(".")[2]: array[seed_index] for name, array in arrays.items()}
        cursor = Cursor(own.pop("head"), own.pop("filled"))
        return ReplayState(Transition(**own), cursor)

    held = contents(checkpoints.read_newest(folder, read))
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_replay_file(path, held, folder.read_spec())
