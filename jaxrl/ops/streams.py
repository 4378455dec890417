"""The constants that are folded into a key, to draw from it beside its usual user.

They lie far above the indices of `split`, of steps and of environments. Each class lists the
streams of one kind of key, so that no two collide. A stored run goes on with these values.
"""

import enum

import jax

from jaxrl.core.types import Key

_TOP = 2**31


class _Stream(enum.Enum):
    def of(self, key: Key) -> Key:
        """This stream's key."""
        return jax.random.fold_in(key, self.value)


@enum.unique
class AgentStream(_Stream):
    """The streams of the key that an agent's `init`, `act` or `update` gets."""

    CURIOSITY = _TOP - 1
    GOAL_GAN = _TOP - 2
    CRITIC_DROPOUT = _TOP - 7
    ACTOR_DROPOUT = _TOP - 8
    INFERENCE_DROPOUT = _TOP - 10
    EXPLORING_DROPOUT = _TOP - 11
    MINIBATCH_DROPOUT = _TOP - 12
    LEVELS = _TOP - 13
    COST_CRITIC = _TOP - 14


@enum.unique
class ResetStream(_Stream):
    """The streams of a reset's key. The task keeps the key, so its start is the nominal run's."""

    CHOICE = _TOP - 1
    PARAMETERS = _TOP - 3
    MODEL = _TOP - 4
    # Of a step's key too.
    NOISE = _TOP - 5


@enum.unique
class RunStream(_Stream):
    """The streams of a run's key, into which training folds the high word of the step count."""

    EVALUATION = _TOP - 1
    RESET_CACHE = _TOP - 2


@enum.unique
class IterationStream(_Stream):
    """The streams of the key with which an iteration collects."""

    RESTART = _TOP - 1
