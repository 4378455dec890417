"""Runs the speed benchmarks on this tree and an earlier commit in turns, and prints ratios."""

import argparse
import io
import json
import statistics
import subprocess
import sys
import tarfile
import tempfile

from benchmarks.peers.workers import ROOT, hardware, run_worker
from benchmarks.speed.workloads import TD3
from benchmarks.speed.workloads import WORKLOADS as WORKLOADS_WITH_PEERS

# The sizes of SAC's general preset. The actor steps in every update, as in any earlier commit.
SAC = TD3 | {
    "algorithm": "sac",
    "num_envs": 128,
    "updates_per_step": 3,
    "hidden": [128] * 2,
    "critic_hidden": [128] * 4,
    "critic_layer_norm": True,
    "num_critics": 1,
    "n_step": 3,
}
WORKLOADS = WORKLOADS_WITH_PEERS | {"sac": (SAC, {"jaxrl": 256_000})}


def unpack(commit, folder):
    command = ["git", "archive", commit, "jaxrl"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")


def measure(workload, sources, repeats):
    """For each source, the results of all repeats. Who goes first alternates."""
    settings, steps = WORKLOADS[workload]
    results = {source: [] for source in sources}
    for repeat in range(repeats):
        job = json.dumps(settings | {"library": "jaxrl", "steps": steps["jaxrl"], "seed": repeat})
        for source in reversed(sources) if repeat % 2 else sources:
            results[source].append(run_worker("jaxrl", "jaxrl_speed.py", job, source=source))
            speed = results[source][-1]["speed"]
            print(f"{workload}, {source}: {speed:,.0f} steps/s", file=sys.stderr)
    return results.values()


def ratios(now, before, figure):
    each = [new[figure] / old[figure] for new, old in zip(now, before, strict=True)]
    return f"{statistics.median(each):.2f} ({min(each):.2f} to {max(each):.2f})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=["td3", "td3-wide", "ppo"]
    )
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    print(
        "| Benchmark | Steps/s | Against the commit | Compile time against it |\n|---|--:|--:|--:|"
    )
    with tempfile.TemporaryDirectory() as earlier:
        unpack(arguments.commit, earlier)
        for workload in arguments.workloads:
            now, before = measure(workload, [ROOT, earlier], arguments.repeats)
            speed = statistics.median(result["speed"] for result in now)
            columns = (ratios(now, before, figure) for figure in ("speed", "compile_seconds"))
            print(f"| {workload} | {speed:,.0f} | {' | '.join(columns)} |", flush=True)
    print(f"\nHardware: {hardware()}")
