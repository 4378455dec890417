"""All that a run needs to go on, and its place in a checkpoint."""

import dataclasses
from typing import Self

import numpy as np

from jaxrl.agents.state import AgentState
from jaxrl.core.errors import InputError
from jaxrl.core.types import PyTree
from jaxrl.ops.trees import host_zeros, is_key, named_leaves
from jaxrl.runs.standardization import check_normalizers
from jaxrl.runs.standing import Standing
from jaxrl.runs.storage.checkpoint import MEMORY, Checkpoint
from jaxrl.training.loop import RunState
from jaxrl.training.programs import Programs
from jaxrl.training.tally import Tally


@dataclasses.dataclass
class Snapshot:
    """Every leaf starts with the axis `[seed]`. `states` and `logged` lie on the devices.

    Attributes:
        states: The run states.
        tally: What has happened since the last logged row.
        best: The agents' states at their best evaluations.
        logged: Their states at the last logged row, to which a seed that diverges goes back.
        standing: The rest.
    """

    states: RunState
    tally: Tally
    best: AgentState
    logged: AgentState
    standing: Standing

    @classmethod
    def at_start(cls, states: RunState, programs: Programs) -> Self:
        """Before the first step."""
        best, standing = (
            programs.layout.fetch(states.agent),
            Standing.at_start(len(programs.members)),
        )
        return cls(states, programs.empty_tally, best, states.agent, standing)

    @classmethod
    def restore(cls, checkpoint: Checkpoint, programs: Programs, cure: str) -> Self:
        """Reads a checkpoint. A replay that it left out starts empty, as does a newer metric."""
        shapes, empty = programs.shapes, programs.empty_tally
        known = {name: entry for name, entry in empty.items() if checkpoint.has(f"tally.{name}")}
        like = cls(shapes, known, shapes.agent, shapes.agent, checkpoint.standing)
        stored = checkpoint.restore(like.arrays(checkpoint.has(MEMORY)), cure)
        states = stored["state"]
        _check_env_params(states, programs, cure)
        check_normalizers(checkpoint.standing.env_statistics, programs.loop.env, "the networks")
        if states.memory is None:
            states = states.replace(memory=host_zeros(shapes.memory))
        tally, logged = empty | stored["tally"], stored.get("logged", states.agent)
        states, logged = programs.layout.put(states, programs.lies), programs.layout.put(logged)
        return cls(states, tally, stored["best"], logged, checkpoint.standing)

    def arrays(self, with_memory: bool) -> dict[str, PyTree]:
        """What goes into a checkpoint."""
        tree = {
            "state": saved_part(self.states, with_memory),
            "tally": self.tally,
            "best": self.best,
        }
        is_at_row = self.standing.steps == self.standing.logged_steps
        return tree if is_at_row else tree | {"logged": self.logged}


def saved_part(states: RunState, with_memory: bool) -> RunState:
    """The part of the run states that a checkpoint holds."""
    return states if with_memory else states.replace(memory=None)


def _check_env_params(states: RunState, programs: Programs, cure: str) -> None:
    """Training would go on with the stored parameters, and evaluation with the given ones."""
    stored = named_leaves(getattr(states.collector, "params", None))
    by_member = named_leaves(programs.members.env_params)
    for name, given in named_leaves(getattr(programs.loop.env, "params", None)).items():
        if is_key(stored[name]):
            continue
        trained = stored[name][:, 0]
        given = np.asarray(by_member.get(name, given), trained.dtype)
        if not np.array_equal(trained, np.broadcast_to(given, trained.shape), equal_nan=True):
            raise InputError(
                f"the environment's params{'.' if name else ''}{name} cannot change within a run, "
                f"and was {trained[0]!s:.80}, not {given!s:.80}; {cure}"
            )
