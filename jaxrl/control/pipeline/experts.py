"""Trains the demonstration's experts, and stops them while they are still imperfect."""

import warnings
from collections.abc import Sequence

import jax

from jaxrl.control.controllers import Controller, as_controller, polynomial
from jaxrl.control.pipeline.stage import Candidate, Stage
from jaxrl.core.types import Key
from jaxrl.runs.policy import Policy

_TRIES = 8
_POLYNOMIAL: dict[tuple[int, ...], float] = {
    (1, 0, 0): 6.34, (0, 1, 0): -2.96, (0, 0, 1): -1.53, (2, 0, 0): 0.53, (3, 0, 0): -12.15,
}  # fmt: skip


def paper_experts(plant_name: str | None) -> list[Controller]:
    """The experts that the paper gives as a formula, which are not trained."""
    return [polynomial(_POLYNOMIAL)] if plant_name == "poly3d-reduced" else []


def train_experts(stage: Stage, count: int, band: Sequence[float], key: Key) -> list[Policy]:
    """Trains `count` experts, each until its safe rate lies in `band`, or takes the nearest."""
    train = stage.trainer(stage.plant, lambda policy: as_controller(stage.plant, policy))

    def miss(candidate: Candidate) -> float:
        return max(band[0] - candidate.safe_rate, candidate.safe_rate - band[1], 0)

    def find(key: Key) -> Policy:
        nearest = None
        for attempt_key in jax.random.split(key, _TRIES):
            for candidate in train(attempt_key):
                if not miss(candidate):
                    return candidate.policy
                nearest = min(nearest or candidate, candidate, key=miss)
        assert nearest
        warnings.warn(
            f"no expert was {band[0]:.0%} to {band[1]:.0%} safe in {_TRIES} runs, so one that "
            f"is {nearest.safe_rate:.0%} safe is used; change expert.steps or expert.safe_rate",
            stacklevel=2,
        )
        return nearest.policy

    return [*map(find, jax.random.split(key, count))]
