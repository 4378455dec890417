"""Times the command from process start to its first step, cold and on a second run."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict

from benchmarks.peers.workers import print_machine
from benchmarks.speed.stopwatch import timed_rows, train_command

IMPORTS = "import jax, flax, optax"
# task: the steps of one iteration
TASKS = {"td3 Pendulum-v1": 1, "ppo CartPole-v1": 2048}


def seconds_for(*arguments):
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - began


def seconds_to_first_row(task, cache):
    command = train_command(*task.split(), steps=2 * TASKS[task], log_every=1)
    with timed_rows(command, cache=cache) as rows:
        # To the end, so that the cache is written.
        return next(row for row in list(rows) if row["steps"])["clock"]


def measure(repeats=3):
    results = defaultdict(list)
    for _ in range(repeats):
        results["jaxrl --help"].append(seconds_for("-m", "jaxrl", "--help"))
        for task in TASKS:
            with tempfile.TemporaryDirectory() as cache:
                results[f"{task}, cold"].append(seconds_to_first_row(task, cache))
                # Python's exit is no part of the import.
                results[IMPORTS].append(seconds_for("-c", f"{IMPORTS}, os; os._exit(0)"))
                results[f"{task}, second run"].append(seconds_to_first_row(task, cache))
    return results


def report(results):
    imports = statistics.median(results[IMPORTS])
    print("| What | Seconds | Range | Without imports |\n|---|--:|--:|--:|")
    for name, times in results.items():
        seconds = statistics.median(times)
        beyond = f"{seconds - imports:.2f}" if name.startswith(tuple(TASKS)) else ""
        print(f"| {name} | {seconds:.2f} | {min(times):.2f} to {max(times):.2f} | {beyond} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    report(measure(parser.parse_args().repeats))
    print_machine()
