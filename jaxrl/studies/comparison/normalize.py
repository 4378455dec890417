"""The returns that count as 0 and 1 on each task."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrl.core.errors import InputError, unknown_name
from jaxrl.core.values import read_value
from jaxrl.envs.suites import SUITES
from jaxrl.runs.config.file import read_config_file
from jaxrl.studies.comparison.collect import Result

# The note to the reader for each source of a scale.
SOURCES = {
    "reference": "the reference is 1",
    "bounds": "the lowest and highest possible returns are 0 and 1",
    "runs": "the lowest evaluation of any of these runs is 0, and the best seed's last is 1",
}


class Scale(NamedTuple):
    """The returns that are normalised to 0 and 1, and their `source`, a key of `SOURCES`."""

    low: float
    high: float
    source: str

    def normalize(self, returns: np.ndarray) -> np.ndarray:
        """Normalised scores. A missing return counts as the worst, since omitting it flatters."""
        if self.high == self.low:
            return np.where(np.isfinite(returns), 1.0, 0.0)
        scores = (returns - self.low) / (self.high - self.low)
        is_known = np.isfinite(scores)
        return np.where(is_known, scores, float(scores[is_known].min(initial=0)))


def read_reference(reference: Mapping[str, Any] | str | Path | None) -> dict[str, Scale]:
    """The reference's scales, by its own names for the tasks."""
    if reference is None:
        return {}
    given = reference if isinstance(reference, Mapping) else read_config_file(reference)
    if not given:
        raise InputError('the reference is empty; name a task in it, as in "brax:ant" = 8000')
    scales = {}
    for task, value in given.items():
        *low, high = read_value(f"the reference of {task}", value, tuple[float, ...]) or [np.nan]
        if len(low) > 1 or not high > sum(low):
            raise InputError(
                f"the reference of {task} must be a return above 0, or [LOW, HIGH], not {value!r}"
            )
        scales[str(task)] = Scale(float(sum(low)), high, "reference")
    return scales


def check_reference(
    reference: Mapping[str, Scale], by_task: Mapping[str, Sequence[Result]]
) -> None:
    """Refuses a reference task that no row has, unless it belongs to a suite."""
    if not reference:
        return
    names = [name for task, results in by_task.items() for name in _names(task, results)]
    of_rows = set(map(_as_key, names))
    known = of_rows | {_as_key(env_id) for suite in SUITES.values() for env_id in suite}
    for task in reference:
        if _as_key(task) not in known:
            raise unknown_name("task in the reference", task, dict.fromkeys(names))
    if of_rows.isdisjoint(map(_as_key, reference)):
        raise InputError(f"the reference names none of the tasks, such as {names[0]}")


def choose_scale(task: str, results: Sequence[Result], reference: Mapping[str, Scale]) -> Scale:
    """A task's scale: the user's reference, the control suite's bounds, or the results' range."""
    physics = results[0].physics
    by_key = {_as_key(name): scale for name, scale in reference.items()}
    for name in _names(task, results):
        if _as_key(name) in by_key:
            return by_key[_as_key(name)]
    if physics.get("id", task) in SUITES["dm_control"]:
        # Each step of the simulator pays between 0 and 1.
        return Scale(0.0, float(physics["max_episode_steps"]), "bounds")
    last = np.concatenate([result.by_seed("eval_return") for result in results])
    last = last[np.isfinite(last)]
    if not last.size:
        return Scale(0.0, 0.0, "runs")
    curves = (values for x in results for _, values in x.experiment.series("eval_return", "steps"))
    return Scale(float(np.concatenate([last, *curves]).min()), float(last.max()), "runs")


def _names(task: str, results: Sequence[Result]) -> list[str]:
    """What a reference may call a row, the most specific first."""
    env_id = results[0].physics.get("id", task)
    return [task, results[0].task, env_id, env_id.removeprefix("gym:")]


def _as_key(task: str) -> str:
    """A task's name with underscores for dashes, as a config file reads it."""
    return task.replace("-", "_")
