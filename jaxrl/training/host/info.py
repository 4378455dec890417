"""Means of what Python environments put into `info`.

They add up on the host, since a name may first appear at any step, and compiled sums are fixed.
"""

from typing import Any

import jax
import numpy as np

from jaxrl.core.signals import SUCCESS
from jaxrl.envs.host.base import HostStep
from jaxrl.training import distributed
from jaxrl.training.collect import EPISODE_SUM, SUCCESS_RATE, info_metrics
from jaxrl.training.metrics import Mean, MetricSums

# The success rate over all episodes, of which those that report nothing have failed.
_OVER_ALL_EPISODES = "_success_rate"


def add_infos(
    sums: MetricSums, steps: list[HostStep], owners: np.ndarray, members: int
) -> MetricSums:
    """`[seed]` sums, with these steps and those of the other processes merged in.

    `owners` has the index of each copy's member.
    """
    merged = dict(sums)
    for of_process in distributed.gather(_sum_steps(steps, owners, members)):
        for name, (totals, counts) in of_process.items():
            fresh = Mean(*np.array([totals, counts, np.zeros(members)]))
            merged[name] = jax.tree.map(np.add, merged[name], fresh) if name in merged else fresh
    return merged


def read_infos(sums: MetricSums) -> dict[str, np.ndarray]:
    """Rounded to 32 bits, which hides the order in which the chunks were summed."""
    with np.errstate(invalid="ignore", over="ignore"):
        means = {
            name: (sums[name].total / sums[name].count).astype(np.float32) for name in sorted(sums)
        }
    over_all = means.pop(_OVER_ALL_EPISODES, None)
    if over_all is not None and SUCCESS_RATE in means:
        means[SUCCESS_RATE] = over_all
    return means


def _sum_steps(
    steps: list[HostStep], owners: np.ndarray, members: int
) -> dict[str, tuple[list[float], list[float]]]:
    """By metric: each member's total and count."""
    if not steps:
        return {}

    def by_member(values: np.ndarray) -> Any:
        return np.bincount(owners, values.sum(axis=0), minlength=members)[:members].tolist()

    is_step = np.array([step.is_step for step in steps])
    finished = is_step & np.array([step.terminated | step.truncated for step in steps])
    absent = np.full(len(owners), np.nan)
    columns = {
        name: np.array([step.info.get(name, absent) for step in steps])
        for name in {name for step in steps for name in step.info}
    }
    metrics = info_metrics(columns, is_step, finished)
    metrics[_OVER_ALL_EPISODES] = np.nan_to_num(columns.get(SUCCESS, 0.0)), finished
    for name in steps[-1].reward_sums:
        totals = [step.reward_sums.get(name, np.zeros(len(owners))) for step in steps]
        metrics[EPISODE_SUM + name] = np.array(totals), finished
    sums = {}
    for name, (values, counts) in metrics.items():
        counts = counts & np.isfinite(values)
        sums[name] = by_member(np.where(counts, values, 0)), by_member(counts)
    return sums
