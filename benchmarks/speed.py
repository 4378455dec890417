"""Runs the same work in jaxrl and its peers, in turns, and prints the ratios of their speeds."""

import argparse
import json
import statistics
import sys
from collections import defaultdict

from benchmarks.peers import hardware, python_for, run_worker
from benchmarks.works import WORKS


def measure(works, repeats):
    jobs = [(work, library) for work in works for library in WORKS[work][1]]
    for _, library in jobs:
        python_for(library)
    results = defaultdict(list)
    for repeat in range(repeats):
        for work, library in jobs:
            settings, steps = WORKS[work]
            script = "sb3_speed.py" if library == "sbx" else f"{library}_speed.py"
            job = settings | {"library": library, "steps": steps[library], "seed": repeat}
            result = run_worker(library, script, json.dumps(job))
            print(f"{work}, {library}: {result['speed']:,.0f} steps/s", file=sys.stderr)
            results[work, library].append(result)
    return results


def report(results):
    def median(job, figure):
        return statistics.median(result[figure] for result in results[job])

    print("| Work | Library | Steps/s | Range | Compile s | jaxrl is faster by |")
    print("|---|---|--:|--:|--:|--:|")
    for job, runs in results.items():
        (work, library), speeds = job, [run["speed"] for run in runs]
        ratio = median((work, "jaxrl"), "speed") / median(job, "speed")
        print(
            f"| {work} | {library} | {median(job, 'speed'):,.0f} "
            f"| {min(speeds):,.0f} to {max(speeds):,.0f} | {median(job, 'compile_seconds'):.1f} "
            f"| {'' if library == 'jaxrl' else f'{ratio:.2f}×'} |"
        )
    print()
    small = ("A, replay 1e4", "jaxrl")
    for large in (("A", "jaxrl"), ("A, replay 1e6 full", "jaxrl")):
        if small in results and large in results:
            share = median(large, "speed") / median(small, "speed")
            print(f"jaxrl: '{large[0]}' runs at {share:.0%} of the speed of '{small[0]}'.")
    print(f"Hardware: {hardware()}")
    for library, run in {library: runs[0] for (_, library), runs in results.items()}.items():
        versions = ", ".join(f"{name} {number}" for name, number in run["versions"].items())
        print(f"{library} on {run['device']}: {versions}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    report(measure(arguments.works, arguments.repeats))
