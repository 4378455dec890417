"""The built-in environments by their IDs, which have no prefix."""

from typing import Any, cast

from jaxrl.envs.tasks.base import BuiltIn
from jaxrl.envs.tasks.bit_flip import BitFlip
from jaxrl.envs.tasks.classic import CartPole, MountainCarContinuous, Pendulum
from jaxrl.envs.tasks.driving.task import Driving
from jaxrl.envs.tasks.matrix_games import (
    Coordination,
    MatchingPennies,
    MatrixGame,
    PrisonersDilemma,
)
from jaxrl.envs.tasks.particles.tasks import SpeakerListener, Spread, Tag
from jaxrl.envs.tasks.points import PointReach, PointUMaze, PointWindingMaze

BUILT_INS: dict[str, type[BuiltIn]] = {
    "BitFlip-v0": BitFlip,
    "CartPole-v1": CartPole,
    "Driving-v0": Driving,
    "MountainCarContinuous-v0": MountainCarContinuous,
    "Pendulum-v1": Pendulum,
    "PointReach-v0": PointReach,
    "PointUMaze-v0": PointUMaze,
    "PointWindingMaze-v0": PointWindingMaze,
    "SpeakerListener-v0": SpeakerListener,
    "Spread-v0": Spread,
    "Tag-v0": Tag,
    "Coordination-v0": Coordination,
    "MatchingPennies-v0": MatchingPennies,
    "MatrixGame-v0": MatrixGame,
    "PrisonersDilemma-v0": PrisonersDilemma,
}


def names() -> list[str]:
    """The built-in IDs."""
    return list(BUILT_INS)


def settings(name: str) -> list[str]:
    """The names of a task's parameters."""
    return cast(list[str], BUILT_INS[name].params.names())


def make(name: str, given: dict[str, Any]) -> BuiltIn:
    """Builds a task with some of its parameters changed."""
    return BUILT_INS[name](**given)
