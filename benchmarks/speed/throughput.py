"""Runs the same benchmarks in jaxrl and other libraries, interleaved, and compares throughput.

The IDs are A: TD3 on Pendulum; B: wide TD3 on Pendulum; C: PPO on CartPole; D: PPO on Brax's
inverted pendulum; E: TD3 on HalfCheetah; F: PPO on HalfCheetah; G: PPO on Pong;
H: recurrent PPO on CartPole.
"""

import argparse
import json
import statistics
import sys

from benchmarks.peers.workers import print_machine, python_for, run_worker
from benchmarks.speed.workloads import VARIANTS, WORKS, td3_flops

LIMIT = "matmul limit"


def run(work, library, repeat):
    settings, steps = WORKS[work]
    if library == LIMIT:
        return {"speed": run_worker("jaxrl", "matmul_limit.py")["flops"] / td3_flops(settings)}
    script = {"sbx": "sb3"}.get(library, library.partition(",")[0])
    job = settings | VARIANTS.get(library, {}) | {"library": library, "steps": steps[library]}
    return run_worker(library, f"{script}_speed.py", json.dumps(job | {"seed": repeat}))


def measure(works, repeats=3):
    results = {work: {library: [] for library in WORKS[work][1]} for work in works}
    for library in {library for runs in results.values() for library in runs}:
        python_for(library)
    for work in results.keys() & {"A", "B"}:
        results[work][LIMIT] = []
    for repeat in range(repeats):
        for work, by_library in results.items():
            for library, runs in by_library.items():
                runs.append(run(work, library, repeat))
                print(f"{work}, {library}: {runs[-1]['speed']:,.0f} steps/s", file=sys.stderr)
    return results


def median(runs, figure="speed"):
    return statistics.median(result.get(figure, 0.0) for result in runs)


def is_peer(library):
    return library != LIMIT and not library.startswith("jaxrl")


def report(results):
    print("| Benchmark | Library | Steps/s | Range | Compile s | Against the fastest peer |")
    print("|---|---|--:|--:|--:|--:|")
    for work, by_library in results.items():
        peer = max((median(runs) for x, runs in by_library.items() if is_peer(x)), default=0)
        for library, runs in by_library.items():
            speeds, compiling = (
                [result["speed"] for result in runs],
                median(runs, "compile_seconds"),
            )
            print(
                f"| {work} | {library} | {median(runs):,.0f} "
                f"| {min(speeds):,.0f} to {max(speeds):,.0f} "
                f"| {f'{compiling:.1f}' if compiling else ''} "
                f"| {f'{median(runs) / peer:.2f}×' if peer and not is_peer(library) else ''} |"
            )
    print()
    for work, by_library in results.items():
        ours = by_library["jaxrl"]
        if LIMIT in by_library:
            print(
                f"Benchmark {work}: {median(ours) / median(by_library[LIMIT]):.0%} of its {LIMIT}."
            )
        if "rejax" in by_library:
            share = median(ours, "compile_seconds") / median(by_library["rejax"], "compile_seconds")
            print(f"Benchmark {work} compiles in {share:.0%} of Rejax's time.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    report(measure(arguments.works, arguments.repeats))
    print_machine()
