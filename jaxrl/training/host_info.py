"""Means of what host environments put into `info`.

They add up on the host, since a name may first appear at any step, and a compiled tally is fixed.
"""

from typing import Any

import numpy as np

from jaxrl.envs.host.base import HostStep
from jaxrl.training.collection import info_metrics
from jaxrl.training.tally import Mean, Tally


class InfoLog:
    """Gathers the infos of a chunk."""

    def __init__(self, num_seeds: int, num_envs: int) -> None:
        self._axes = num_seeds, num_envs
        self._rows: list[tuple[Any, ...]] = []

    def add(self, steps: list[HostStep]) -> None:
        """Takes in steps of all seeds' copies."""
        self._rows += [(s.info, s.is_step, s.terminated, s.truncated) for s in steps if s.info]

    def added_to(self, tally: Tally) -> Tally:
        """`[seed]` means, with these steps merged in."""
        if not self._rows:
            return tally
        infos, *flags = zip(*self._rows, strict=True)
        is_step, terminated, truncated = np.array(flags)
        absent = np.full(is_step.shape[1], np.nan)
        columns = {
            name: np.array([info.get(name, absent) for info in infos])
            for name in set[str]().union(*infos)
        }
        merged, finished = dict(tally), is_step & (terminated | truncated)
        for name, (values, counts) in info_metrics(columns, is_step, finished).items():
            counts = counts & np.isfinite(values)
            fresh = Mean(self._sum(np.where(counts, values, 0)), self._sum(counts))
            merged[name] = tally[name].merge(fresh) if name in tally else fresh
        return merged

    @staticmethod
    def read(tally: Tally) -> dict[str, np.ndarray]:
        """Rounded to 32 bits, which hides the order in which the chunks were summed."""
        with np.errstate(invalid="ignore", over="ignore"):
            return {
                name: (tally[name].total / tally[name].count).astype(np.float32)
                for name in sorted(tally)
            }

    def _sum(self, values: np.ndarray) -> Any:
        return values.reshape(-1, *self._axes).sum(axis=(0, 2))
