"""The returns that count as 0 and 1 on each task."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.values import read_value
from jaxrl.envs.suites import SUITES
from jaxrl.runs.comparison.collect import Result
from jaxrl.runs.config_file import read_config_file

# By where a scale comes from, what the reader must know of it.
SOURCES = {
    "reference": "the reference is 1",
    "bounds": "the lowest and highest possible returns are 0 and 1",
    "runs": "the lowest evaluation of any of these runs is 0, and the best seed's last is 1",
}


class Scale(NamedTuple):
    """`source` is one of `SOURCES`."""

    low: float
    high: float
    source: str

    def normalize(self, returns: np.ndarray) -> np.ndarray:
        """A seed without a return counts as the worst, since leaving it out would flatter."""
        if self.high == self.low:
            return np.where(np.isfinite(returns), 1.0, 0.0)
        scores = (returns - self.low) / (self.high - self.low)
        is_known = np.isfinite(scores)
        return np.where(is_known, scores, float(scores[is_known].min(initial=0)))


def read_reference(reference: Mapping[str, Any] | str | Path | None) -> dict[str, Scale]:
    """By task, whose dashes become underscores as they do in a config file."""
    if reference is None:
        return {}
    given = reference if isinstance(reference, Mapping) else read_config_file(reference)
    scales = {}
    for task, value in given.items():
        *low, high = read_value(f"the reference of {task}", value, tuple[float, ...]) or [np.nan]
        if len(low) > 1 or not high > sum(low):
            raise InputError(
                f"the reference of {task} must be a return above 0, or [LOW, HIGH], not {value!r}"
            )
        scales[_as_key(task)] = Scale(float(sum(low)), high, "reference")
    return scales


def choose_scale(task: str, results: Sequence[Result], reference: Mapping[str, Scale]) -> Scale:
    """The user's, or else that of the control suite, or else the range of these results."""
    physics = results[0].physics
    env_id = physics.get("id", task)
    for name in task, env_id, env_id.removeprefix("gym:"):
        if _as_key(name) in reference:
            return reference[_as_key(name)]
    if env_id in SUITES["dm_control"]:
        # Each step of the simulator pays between 0 and 1.
        steps = int(physics["max_episode_steps"]) * int(physics.get("action_repeat", 1))
        return Scale(0.0, float(steps), "bounds")
    last = np.concatenate([result.by_seed("eval_return") for result in results])
    last = last[np.isfinite(last)]
    if not last.size:
        return Scale(0.0, 0.0, "runs")
    curves = (values for x in results for _, values in x.experiment.series("eval_return", "steps"))
    return Scale(float(np.concatenate([last, *curves]).min()), float(last.max()), "runs")


def _as_key(task: object) -> str:
    return str(task).replace("-", "_")
