"""Times the start of the command, cold and on a second run, and of a process's second call."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict

from benchmarks.peers.workers import ROOT, print_machine, run_worker
from benchmarks.speed.regression import unpack
from benchmarks.speed.stopwatch import timed_rows, train_command

IMPORTS = "import jax, flax, optax"
# Two iterations of each.
TASKS = {
    "td3 Pendulum-v1": {"steps": 8},
    "ppo CartPole-v1": {"steps": 4096},
    "ppo brax:ant": {"steps": 4096, "preset": "brax:ant,quick"},
}
CHANGES = [{"seed": 1}, {"learning_rate": 1e-4}, {"steps": 10**8}]
# task: the settings of the first call, and another value of an environment's parameter
SECOND_CALLS = {
    "ppo CartPole-v1": ({}, {"env.gravity": 5}),
    "ppo brax:hopper": ({"env.body_mass": 1}, {"env.body_mass": 1.5}),
}
COLD, WARM, EARLIER = "cold", "second run", "cold, at the commit"


def seconds_for(*arguments):
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - began


def seconds_to_first_step(task, cache=None, source=ROOT):
    command = train_command(*task.split(), log_every=1, **TASKS[task])
    with timed_rows(command, cache=cache, source=source) as rows:
        # To the end, so that the cache is written.
        return next(row for row in (list(rows) if cache else rows) if row["steps"])["clock"]


def second_calls(task):
    settings, parameter = SECOND_CALLS[task]
    job = dict(zip(("algorithm", "env"), task.split(), strict=True))
    job |= {"settings": settings, "changes": [*CHANGES, parameter]}
    return run_worker("jaxrl", "jaxrl_second_call.py", json.dumps(job))["calls"]


def measure(repeats=3, earlier=None):
    """`earlier` is a folder with another commit's package."""
    results = defaultdict(list)
    if earlier:
        seconds_for("-m", "compileall", "-q", earlier, ROOT / "jaxrl")
    for _ in range(repeats):
        results["jaxrl --help"].append(seconds_for("-m", "jaxrl", "--help"))
        # Python's exit is no part of the import.
        results[IMPORTS].append(seconds_for("-c", f"{IMPORTS}, os; os._exit(0)"))
        for task in TASKS:
            with tempfile.TemporaryDirectory() as cache:
                for kind in (COLD, WARM):
                    results[f"{task}, {kind}"].append(seconds_to_first_step(task, cache))
            if earlier:
                results[f"{task}, {EARLIER}"].append(seconds_to_first_step(task, source=earlier))
    return {"command": results, "calls": {task: second_calls(task) for task in SECOND_CALLS}}


def report(results):
    print("| What | Seconds | Range | Against the commit |\n|---|--:|--:|--:|")
    for name, times in results["command"].items():
        before = results["command"].get(name.removesuffix(COLD) + EARLIER)
        ratio = f"{statistics.median(times) / statistics.median(before):.2f}" if before else ""
        spread = f"{min(times):.2f} to {max(times):.2f}"
        print(f"| {name} | {statistics.median(times):.2f} | {spread} | {ratio} |")
    print(
        "\n| In one process | Seconds | Against the first call | Compilations |\n|---|--:|--:|--:|"
    )
    for task, calls in results["calls"].items():
        names = [f"another {min(x)}" for x in (*CHANGES, SECOND_CALLS[task][1])]
        for name, (seconds, count) in zip(("first call", *names), calls, strict=True):
            print(f"| {task}, {name} | {seconds:.2f} | {seconds / calls[0][0]:.2f} | {count} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--against", metavar="COMMIT")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if asked.against:
            unpack(asked.against, folder)
        report(measure(asked.repeats, asked.against and folder))
    print_machine()
