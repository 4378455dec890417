"""Works through a study's jobs: the waves of a sweep, or the runs of a benchmark."""

import abc
import contextlib
import enum
from collections.abc import Sequence

import jax


class Outcome(enum.Enum):
    """How a job has ended. A stopped job ends its study, and a failed one does not."""

    FINISHED = enum.auto()
    FAILED = enum.auto()
    STOPPED = enum.auto()


class Job(abc.ABC):
    """Seeds that train in one batch.

    Attributes:
        owner: What the job's compiled programs belong to. They are freed when the owner changes.
    """

    owner: object = None

    def claimed(self) -> contextlib.AbstractContextManager[bool]:
        """A context that holds the job against other processes, and gives whether it got it."""
        return contextlib.nullcontext(True)

    @abc.abstractmethod
    def train(self, number: int, total: int) -> Outcome:
        """Starts or resumes the job, which is the `number`-th of `total`, from 1."""


def work_through(jobs: Sequence[Job]) -> int:
    """Trains the jobs that this process can claim until one stops, and returns how many failed."""
    failures = 0
    previous = None
    for number, job in enumerate(jobs, 1):
        if previous is not None and job.owner is not previous.owner:
            # The compiled programs of a whole suite would fill the memory.
            jax.clear_caches()
        previous = job
        with job.claimed() as is_mine:
            outcome = job.train(number, len(jobs)) if is_mine else None
        if outcome is Outcome.STOPPED:
            break
        failures += outcome is Outcome.FAILED
    return failures
