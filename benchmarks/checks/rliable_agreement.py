"""Checks `jaxrl.compare`'s aggregates and intervals against rliable's, on the same scores.

Estimates must be equal up to rounding. The two draw their resamples apart, so the ends of an
interval must agree within a twentieth of its width, or for a profile within one seed's share.
"""

import argparse
import functools
import json

import numpy as np

import jaxrl
from benchmarks.peers.workers import run_worker
from jaxrl.analysis import statistics

THRESHOLDS = np.linspace(0, 1.5, 16)


def drawn_scores():
    """`[seed, task]` scores of two algorithms: skewed, with ties, and not a multiple of four."""
    generator = np.random.default_rng(0)
    levels = generator.uniform(0.2, 1, 11)
    return [(gain * levels * generator.lognormal(0, 0.4, (9, 11))).round(2) for gain in (1.15, 1)]


def stored_scores(folders):
    """Those of the first two algorithms, on the tasks that all have."""
    found = jaxrl.compare(folders)
    scores = found.to_pandas(by_seed=True).pivot_table("normalized", ["algorithm", "seed"], "task")
    return [scores.loc[name, found.shared_tasks].to_numpy() for name in found.algorithms[:2]]


def ours(first, second):
    first, second = list(first.T), list(second.T)
    kinds = statistics.AGGREGATES | {
        "profile": functools.partial(statistics.profile, thresholds=THRESHOLDS)
    }
    found = {name: statistics.bootstrap(statistic, first) for name, statistic in kinds.items()}
    return found | {"improvement": statistics.bootstrap(statistics.improvement, first, second)}


def check(first, second):
    job = {"first": first.tolist(), "second": second.tolist(), "thresholds": THRESHOLDS.tolist()}
    theirs = run_worker("rliable", "rliable_estimates.py", json.dumps(job))
    print("| Statistic | Estimates differ by | Ends differ by | Interval's width |")
    print("|---|--:|--:|--:|")
    agree = True
    for name, estimate in ours(first, second).items():
        other = np.array(theirs[name])
        errors, width = np.abs(estimate - other), (other[2] - other[1]).max()
        allowed = 1.001 / first.size if name == "profile" else width / 20
        agree &= errors[0].max() < 1e-9 and errors[1:].max() <= allowed
        print(f"| {name} | {errors[0].max():.0e} | {errors[1:].max():.4f} | {width:.3f} |")
    return agree


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", help="runs to take the scores from; default: drawn")
    folders = parser.parse_args().folders
    if not check(*(stored_scores(folders) if folders else drawn_scores())):
        raise SystemExit("jaxrl and rliable disagree")
