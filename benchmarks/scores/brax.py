"""Gives Brax's own trainers a fixed time on the spring backend, and prints their scores."""

import argparse
import statistics

from benchmarks.peers.workers import hardware, run_worker
from benchmarks.scores.presets import FIRST_SEED

SETUPS = ["reacher/notebook-ppo"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=SETUPS)
    parser.add_argument("--seconds", type=float, default=300)
    arguments = parser.parse_args()
    print("| Configuration | Steps | Median | Seeds | Seconds |\n|---|--:|--:|---|--:|")
    for setup in arguments.setups:
        runs = [
            run_worker("brax", "brax_score.py", setup, seed, arguments.seconds)
            for seed in range(FIRST_SEED, FIRST_SEED + 3)
        ]
        steps, score, seconds = (
            statistics.median(run[figure] for run in runs)
            for figure in ("steps", "score", "seconds")
        )
        each = ", ".join(f"{run['score']:.1f}" for run in runs)
        print(f"| {setup} | {steps:,} | {score:.1f} | {each} | {seconds:.0f} |", flush=True)
    print(f"\nHardware: {hardware()}\nVersions: {runs[0]['versions']}")
