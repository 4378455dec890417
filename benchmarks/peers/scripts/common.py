"""What workers share: the job is JSON in the one argument, the result one printed line."""

import json
import sys
import time
from importlib.metadata import version
from pathlib import Path

EVAL_EPISODES = 32


def read_job():
    return json.loads(sys.argv[1])


def seconds_for(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def write_result(packages, **figures):
    print(json.dumps(figures | {"versions": {name: version(name) for name in packages}}))


def log_score(score, paused=0.0):
    """Adds a row to the file in which the `jaxrl` command has its own."""
    log = Path("run", "metrics.jsonl")
    log.parent.mkdir(exist_ok=True)
    with log.open("a") as file:
        print(json.dumps({"eval_return": float(score), "paused": paused}), file=file)
