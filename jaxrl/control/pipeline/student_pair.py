"""The pipeline's two students, of which the robust one is kept as safe as the direct one."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from jaxrl.control.assessment import assess
from jaxrl.control.controllers import Controller
from jaxrl.control.distillation import fit, watch
from jaxrl.control.pipeline.stage import VALIDATION_SEED
from jaxrl.control.student import Student
from jaxrl.envs.tasks.plants.plant import Plant
from jaxrl.runs.policy import Policy


@dataclasses.dataclass(frozen=True)
class Students:
    """Trains both students. Too large a perturbation makes a student unsafe, so several are tried.

    Attributes:
        direct: The direct student's agent.
        robust: The robust student's agent for the first try.
        recorded_plant: The plant with the horizon of the teacher's episodes.
        judged_plant: The plant for validation, with the full horizon.
        tries: Maximum number of tries. Each halves the robust weight decay and perturbation.
        validation_episodes: Number of episodes on which each try is validated.
    """

    direct: Student
    robust: Student
    recorded_plant: Plant
    judged_plant: Plant
    tries: int
    validation_episodes: int

    def train(self, teacher: Controller, seed: int) -> tuple[Policy, Policy]:
        """The direct student, and the first robust try as safe in all conditions, or the best."""
        lesson = functools.cache(lambda count: watch(teacher, self.recorded_plant, count, seed))

        def taught(student: Student) -> Policy:
            return fit(student, self.recorded_plant.spec, lesson(student.samples), seed)

        direct = taught(self.direct)
        if self.tries == 1:
            return direct, taught(self.robust)
        wanted, tried = self._safe_rates(direct), []
        for robust in map(taught, self._ever_milder()):
            shortfall = np.maximum(wanted - self._safe_rates(robust), 0).sum()
            tried.append((shortfall, robust))
            if not shortfall:
                break
        return direct, min(tried, key=lambda each: each[0])[1]

    def _ever_milder(self) -> Iterator[Student]:
        for halvings in range(self.tries):
            share = 0.5**halvings
            yield self.robust.replace(
                weight_decay=share * self.robust.weight_decay,
                perturbation=[share * each for each in self.robust.perturbation],
            )

    def _safe_rates(self, student: Policy) -> np.ndarray:
        figures = assess(
            self.judged_plant, student, episodes=self.validation_episodes, seed=VALIDATION_SEED
        )
        return np.array([*figures.safe_rate.values()])
