"""Reads a run's states back from a checkpoint, and fills in what that does not hold."""

import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.types import PyTree
from jaxrl.envs.randomization import ranges_of
from jaxrl.ops.trees import host_zeros, is_key, named_leaves
from jaxrl.runs.policy import check_normalizers
from jaxrl.runs.storage.checkpoint import (
    MEMORY,
    Checkpoint,
    checkpoint_tree,
    saved_part,
)
from jaxrl.runs.storage.migrations import complete_episodes
from jaxrl.training.loop import RunState
from jaxrl.training.trainer import Trainer


def read_states(checkpoint: Checkpoint, trainer: Trainer, remedy: str) -> dict[str, PyTree]:
    """A `checkpoint_tree` on the host. A memory that was left out is empty."""
    trained, given = checkpoint.progress.ranges, ranges_of(trainer.loop.env)
    # A checkpoint may not name the ranges inside a user's wrapper.
    if not trained.items() <= given.items():
        raise InputError(f"the run's environment drew within {trained}, not {given}; {remedy}")
    shapes = trainer.shapes
    like = checkpoint_tree(
        saved_part(shapes, with_memory=checkpoint.has(MEMORY)),
        {name: x for name, x in trainer.empty_sums.items() if checkpoint.has(f"tally.{name}")},
        shapes.agent,
        shapes.agent,
        checkpoint.progress,
    )
    stored: dict[str, PyTree] = checkpoint.restore(like, remedy)
    states = stored["state"]
    _check_env_params(states, trainer, remedy)
    check_normalizers(checkpoint.progress.env_statistics, trainer.loop.env, "the networks")
    if states.memory is None:
        states = states.replace(memory=host_zeros(shapes.memory))
    cached_starts = host_zeros(shapes.collector.cached_starts)
    collector = states.collector.replace(cached_starts=cached_starts)
    collector = complete_episodes(collector, trainer.loop.env, checkpoint.predates)
    return stored | {"state": states.replace(collector=collector)}


def _check_env_params(states: RunState, trainer: Trainer, remedy: str) -> None:
    """Training would go on with the stored parameters, and evaluation with the given ones."""
    stored = named_leaves(states.collector.params)
    by_member = named_leaves(trainer.population.env_params)
    for name, given in named_leaves(getattr(trainer.loop.env, "params", None)).items():
        if is_key(stored[name]):
            continue
        trained = stored[name][:, 0]
        given = np.broadcast_to(
            np.asarray(by_member.get(name, given), trained.dtype), trained.shape
        )
        if not np.array_equal(trained, given, equal_nan=True):
            raise InputError(
                f"the environment's params{'.' if name else ''}{name} cannot change within a run, "
                f"and was {trained[0]!s:.80}, not {given[0]!s:.80}; {remedy}"
            )
