"""Takes a replay out of a checkpoint."""

from pathlib import Path
from typing import Any

import jax

from jaxrl.core.errors import InputError
from jaxrl.core.spaces import Space, map_space
from jaxrl.core.types import Transition
from jaxrl.memory.frames import Frames
from jaxrl.memory.replay import Cursor, ReplayState, contents
from jaxrl.ops.trees import replace_leaves
from jaxrl.runs.storage import checkpoints
from jaxrl.runs.storage.checkpoint import MEMORY, Checkpoint
from jaxrl.runs.storage.destination import check_file
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.runs.storage.replay_file import check_single_agent, write_replay_file


def export_replay(folder: RunFolder, seed_index: int, path: Path) -> int:
    """Writes one seed's replay to a new `.npz` file, and returns how many transitions it holds."""
    if check_file(path).exists():
        raise InputError(f"{path} exists already; choose another name for the replay")

    def read(checkpoint: Checkpoint) -> Transition:
        if not checkpoint.has(f"{MEMORY}.storage"):
            raise InputError(
                f"the run in {folder} has no replay: its agent uses none, "
                "or it was trained with checkpoint_replay=false"
            )
        arrays = checkpoint.read(name for name in checkpoint.shapes if name.startswith(MEMORY))
        own = {name.removeprefix(f"{MEMORY}."): x[seed_index] for name, x in arrays.items()}
        return _held(spec.observation_space, own)

    spec = folder.read_spec()
    check_single_agent(spec)
    held = checkpoints.read_newest(folder, read)
    return write_replay_file(path, held, spec)


def _held(space: Space, arrays: dict[str, Any]) -> Transition:
    """The transitions in a replay's arrays, which are named by their dotted paths."""
    leaf: Any = 0
    obs, frames, kept = map_space(lambda _: leaf, space), None, None
    if "frames.ages" in arrays:
        frames = Frames(space, arrays["frames.ages"].shape[-1])
        obs, kept = frames.without_stacks(obs), jax.eval_shape(lambda: frames.init(1, 1))
    rows = Transition(obs, leaf, leaf, obs, leaf, leaf, leaf)
    layout = ReplayState(rows, Cursor(leaf, leaf), frames=kept)
    return contents(replace_leaves(layout, arrays), frames)
