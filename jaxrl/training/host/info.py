"""Means of what host environments put into `info`.

They add up on the host, since a name may first appear at any step, and a compiled tally is fixed.
"""

from typing import Any

import jax
import numpy as np

from jaxrl.core.types import SUCCESS
from jaxrl.envs.host.base import HostStep
from jaxrl.training import processes
from jaxrl.training.collected import SUCCESS_RATE, info_metrics
from jaxrl.training.tally import Mean, Tally

# The success rate over all episodes, of which those that report nothing have failed.
_OVER_ALL_EPISODES = "_success_rate"


class InfoLog:
    """Gathers the infos of a chunk. `owners` has the row of each copy's member."""

    def __init__(self, owners: np.ndarray, members: int) -> None:
        self._owners, self._members = owners, members
        self._rows: list[tuple[Any, ...]] = []

    def add(self, steps: list[HostStep]) -> None:
        """Takes in steps of all copies that this process has."""
        self._rows += [(s.info, s.is_step, s.terminated, s.truncated) for s in steps]

    def added_to(self, tally: Tally) -> Tally:
        """`[seed]` means, with these steps and those of the other processes merged in."""
        merged = dict(tally)
        for sums in processes.gather(self._sums()):
            for name, (totals, counts) in sums.items():
                fresh = Mean(*np.array([totals, counts, np.zeros(self._members)]))
                merged[name] = (
                    jax.tree.map(np.add, merged[name], fresh) if name in merged else fresh
                )
        return merged

    @staticmethod
    def read(tally: Tally) -> dict[str, np.ndarray]:
        """Rounded to 32 bits, which hides the order in which the chunks were summed."""
        with np.errstate(invalid="ignore", over="ignore"):
            means = {
                name: (tally[name].total / tally[name].count).astype(np.float32)
                for name in sorted(tally)
            }
        over_all = means.pop(_OVER_ALL_EPISODES, None)
        if over_all is not None and SUCCESS_RATE in means:
            means[SUCCESS_RATE] = over_all
        return means

    def _sums(self) -> dict[str, tuple[list[float], list[float]]]:
        """By metric: each member's total and count."""
        if not self._rows:
            return {}
        infos, *flags = zip(*self._rows, strict=True)
        is_step, terminated, truncated = np.array(flags)
        finished = is_step & (terminated | truncated)
        absent = np.full(is_step.shape[1], np.nan)
        columns = {
            name: np.array([info.get(name, absent) for info in infos])
            for name in set[str]().union(*infos)
        }
        metrics = info_metrics(columns, is_step, finished)
        metrics[_OVER_ALL_EPISODES] = np.nan_to_num(columns.get(SUCCESS, 0.0)), finished
        sums = {}
        for name, (values, counts) in metrics.items():
            counts = counts & np.isfinite(values)
            sums[name] = self._by_member(np.where(counts, values, 0)), self._by_member(counts)
        return sums

    def _by_member(self, values: np.ndarray) -> Any:
        totals = np.bincount(self._owners, values.sum(axis=0), minlength=self._members)
        return totals[: self._members].tolist()
