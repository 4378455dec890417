"""Runs the same benchmarks in jaxrl and other libraries, interleaved, and compares throughput."""

import argparse
import json
import statistics
import sys

from benchmarks.peers.workers import print_machine, python_for, run_worker
from benchmarks.speed.workloads import VARIANTS, WORKLOADS, td3_flops

LIMIT = "matmul limit"


def run(workload, library, repeat):
    settings, steps = WORKLOADS[workload]
    if library == LIMIT:
        return {"speed": run_worker("jaxrl", "matmul_limit.py")["flops"] / td3_flops(settings)}
    script = {"sbx": "sb3"}.get(library, library.partition(",")[0])
    job = settings | VARIANTS.get(library, {}) | {"library": library, "steps": steps[library]}
    return run_worker(library, f"{script}_speed.py", json.dumps(job | {"seed": repeat}))


def measure(workloads, repeats=3):
    results = {
        workload: {library: [] for library in WORKLOADS[workload][1]} for workload in workloads
    }
    for library in {library for runs in results.values() for library in runs}:
        python_for(library)
    for workload in results.keys() & {"td3", "td3-wide"}:
        results[workload][LIMIT] = []
    for repeat in range(repeats):
        for workload, by_library in results.items():
            for library, runs in by_library.items():
                runs.append(run(workload, library, repeat))
                print(f"{workload}, {library}: {runs[-1]['speed']:,.0f} steps/s", file=sys.stderr)
    return results


def median(runs, figure="speed"):
    return statistics.median(result.get(figure, 0.0) for result in runs)


def is_peer(library):
    return library != LIMIT and not library.startswith("jaxrl")


def report(results):
    print("| Benchmark | Library | Steps/s | Range | Compile s | Against the fastest peer |")
    print("|---|---|--:|--:|--:|--:|")
    for workload, by_library in results.items():
        peer = max((median(runs) for x, runs in by_library.items() if is_peer(x)), default=0)
        for library, runs in by_library.items():
            speeds, compiling = (
                [result["speed"] for result in runs],
                median(runs, "compile_seconds"),
            )
            print(
                f"| {workload} | {library} | {median(runs):,.0f} "
                f"| {min(speeds):,.0f} to {max(speeds):,.0f} "
                f"| {f'{compiling:.1f}' if compiling else ''} "
                f"| {f'{median(runs) / peer:.2f}×' if peer and not is_peer(library) else ''} |"
            )
    print()
    for workload, by_library in results.items():
        ours = by_library["jaxrl"]
        if LIMIT in by_library:
            share = median(ours) / median(by_library[LIMIT])
            print(f"Benchmark {workload}: {share:.0%} of its {LIMIT}.")
        if "rejax" in by_library:
            share = median(ours, "compile_seconds") / median(by_library["rejax"], "compile_seconds")
            print(f"Benchmark {workload} compiles in {share:.0%} of Rejax's time.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    report(measure(arguments.workloads, arguments.repeats))
    print_machine()
