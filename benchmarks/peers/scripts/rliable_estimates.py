"""rliable's `[estimate, low, high]` of each statistic, for `[seed, task]` scores."""

import json
import sys

import numpy as np
from rliable import library, metrics

job = json.loads(sys.argv[1])
first, second = np.array(job["first"]), np.array(job["second"])
AGGREGATES = {
    "iqm": metrics.aggregate_iqm,
    "median": metrics.aggregate_median,
    "mean": metrics.aggregate_mean,
    "optimality_gap": metrics.aggregate_optimality_gap,
}


def aggregates(scores):
    return np.array([aggregate(scores) for aggregate in AGGREGATES.values()])


def stacked(estimates, intervals):
    return np.vstack([estimates["x"], intervals["x"]])


np.random.seed(0)
columns = stacked(*library.get_interval_estimates({"x": first}, aggregates, reps=10_000)).T
found = dict(zip(AGGREGATES, columns, strict=True))
found["profile"] = stacked(*library.create_performance_profile({"x": first}, job["thresholds"]))
pair = {"x": (first, second)}
improvement = library.get_interval_estimates(pair, metrics.probability_of_improvement, reps=4000)
found["improvement"] = stacked(*improvement)[:, 0]
print(json.dumps({name: values.tolist() for name, values in found.items()}))
