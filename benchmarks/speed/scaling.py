"""Measures time and memory with 10× the steps, replay buffer size, environments or seeds."""

import argparse
import json
import tempfile

from benchmarks.peers.workers import print_machine, run_worker
from benchmarks.speed.throughput import median
from benchmarks.speed.workloads import PPO, TD3

# Pendulum's two observations, action and reward as floats, and three flags.
BYTES_PER_TRANSITION = 4 * (3 + 3 + 1 + 1) + 3
# Each replay buffer is full before the first update.
BASE_TD3 = TD3 | {"steps": 2000, "replay_size": 100_000, "warmup_steps": 100_000}
BASE_PPO = PPO | {"steps": 204_800}
CASES = {
    "TD3": BASE_TD3,
    "TD3, 10× steps": BASE_TD3 | {"steps": 20_000},
    "TD3, 10× replay": BASE_TD3 | {"replay_size": 1_000_000, "warmup_steps": 1_000_000},
    "PPO": BASE_PPO,
    "PPO, 10× environments": BASE_PPO | {"num_envs": 160, "batch_size": 5120, "steps": 409_600},
    "PPO, 10× seeds": BASE_PPO | {"num_seeds": 10, "steps": 61_440},
}


def measure(repeats=3):
    results = {case: [] for case in CASES}
    with tempfile.TemporaryDirectory() as cache:
        # The first round only fills the cache: the compiler's memory would hide the run's.
        for repeat in range(1 + repeats):
            for case, settings in CASES.items():
                job = json.dumps(settings | {"library": "jaxrl", "seed": repeat})
                result = run_worker("jaxrl", "jaxrl_speed.py", job, cache=cache)
                result["peak_bytes"] -= BYTES_PER_TRANSITION * settings.get("replay_size", 0)
                results[case] += [result] if repeat else []
    return results


def report(results):
    print("| Case | µs per step | Ratio | Peak MB beyond the replay buffer | Ratio |")
    print("|---|--:|--:|--:|--:|")
    for case, runs in results.items():
        base, peak = results[case.partition(",")[0]], median(runs, "peak_bytes")
        print(
            f"| {case} | {1e6 / median(runs):.1f} | {median(base) / median(runs):.2f} "
            f"| {peak / 1e6:.0f} | {peak / median(base, 'peak_bytes'):.2f} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    report(measure(parser.parse_args().repeats))
    print_machine()
