"""Aggregates over seeds and tasks, with their intervals (Agarwal et al. 2021, arXiv:2108.13264).

`Scores` have a `[..., seed]` array for each task. Tasks weigh equally, whatever their seed counts.
"""

from collections.abc import Callable, Sequence

import numpy as np

Scores = Sequence[np.ndarray]

_RESAMPLES = 10_000
# Fewer resamples, since a learning curve needs an interval at each of its points.
_RESAMPLES_OF_ONE_TASK = 2000
_BATCH_SIZE = 500


def interquartile_mean(scores: Scores) -> np.ndarray:
    """The mean of all seeds without the lowest and highest quarters, each rounded down."""
    values = np.concatenate(scores, axis=-1)
    count = values.shape[-1]
    # With equally many seeds in all tasks, each weight is exactly 1.
    per_task = count / len(scores)
    weights = np.concatenate([np.full(x.shape[-1], per_task / x.shape[-1]) for x in scores])
    order = np.argsort(values, axis=-1)
    cut = count // 4
    below = np.clip(np.cumsum(weights[order], axis=-1), cut, count - cut)
    kept = np.diff(below, axis=-1, prepend=cut)
    total = (np.take_along_axis(values, order, -1) * kept).sum(axis=-1)
    return np.asarray(total / (count - 2 * cut))


def median(scores: Scores) -> np.ndarray:
    """The median over tasks of their means."""
    return np.asarray(np.median([task.mean(axis=-1) for task in scores], axis=0))


def mean(scores: Scores) -> np.ndarray:
    """The mean over tasks of their means."""
    return np.asarray(np.mean([task.mean(axis=-1) for task in scores], axis=0))


def optimality_gap(scores: Scores) -> np.ndarray:
    """By how much a seed falls short of 1, on average."""
    return mean([np.maximum(1 - task, 0) for task in scores])


def profile(scores: Scores, thresholds: np.ndarray) -> np.ndarray:
    """The performance profile: the `[..., threshold]` fraction of seeds above each threshold."""
    return mean([task[..., None, :] > thresholds[:, None] for task in scores])


def improvement(first: Scores, second: Scores) -> np.ndarray:
    """The probability that a seed of `first` beats one of `second` on a task. Ties count half."""
    signs = (np.sign(x[..., :, None] - y[..., None, :]) for x, y in zip(first, second, strict=True))
    return mean([(sign.mean(axis=-1) + 1) / 2 for sign in signs])


def bootstrap(
    statistic: Callable[..., np.ndarray], *samples: Scores, resamples: int = _RESAMPLES
) -> np.ndarray:
    """The estimate and its 95% interval as `[3, ...]`, by a bootstrap stratified by task.

    With a single seed for every task there is nothing to resample, and the interval is NaN.
    """
    estimate = statistic(*samples)
    if all(len(task) == 1 for scores in samples for task in scores):
        return np.stack([estimate, estimate + np.nan, estimate + np.nan])
    generator = np.random.default_rng(0)

    def resample(scores: Scores) -> Scores:
        return [generator.choice(task, (_BATCH_SIZE, len(task))) for task in scores]

    batches = range(resamples // _BATCH_SIZE)
    estimates = np.concatenate([statistic(*map(resample, samples)) for _ in batches])
    return np.stack([estimate, *np.percentile(estimates, [2.5, 97.5], axis=0)])


def with_interval(values: np.ndarray) -> tuple[float, float, float]:
    """The interquartile mean of one task's `[seed]` values, and its 95% interval.

    All three are NaN if a value is not finite, since trimming would drop it as if it were the best.
    The interval of a single seed is its value.
    """
    if not np.isfinite(values).all():
        return np.nan, np.nan, np.nan
    if len(values) == 1:
        return float(values[0]), float(values[0]), float(values[0])
    iqm, low, high = bootstrap(interquartile_mean, [values], resamples=_RESAMPLES_OF_ONE_TASK)
    return float(iqm), float(low), float(high)


AGGREGATES = {
    "iqm": interquartile_mean,
    "median": median,
    "mean": mean,
    "optimality_gap": optimality_gap,
}
