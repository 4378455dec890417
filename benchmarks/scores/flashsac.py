"""Trains FlashSAC's and SAC's presets for a CPU on fresh seeds, for equal steps and updates.

It takes about an hour of one core. Runs are kept in --out, so tasks can be split over processes.
"""

import argparse
import statistics
from pathlib import Path

from benchmarks.kept_runs import FIRST_SEED, as_flags, describe_scores, train_or_resume
from benchmarks.peers.workers import hardware

SEEDS = range(FIRST_SEED, FIRST_SEED + 3)
# FlashSAC's preset has these. SAC's quick one has four times the steps for as many updates.
PLAYGROUND = {"steps": 256_000, "num_envs": 32, "warmup_steps": 6400, "eval_every": 0}
# task: (environment, settings)
TASKS = {
    "HalfCheetah": (
        "gym:HalfCheetah-v5",
        {"steps": 100_000, "eval_every": 25_000, "eval_episodes": 10},
    ),
    "CheetahRun": ("playground:CheetahRun", PLAYGROUND),
    "WalkerRun": ("playground:WalkerRun", PLAYGROUND),
    "HopperHop": ("playground:HopperHop", PLAYGROUND),
}


def train(algorithm, task, seed, out):
    env, settings = TASKS[task]
    if algorithm == "sac" and settings is PLAYGROUND:
        settings = settings | {"preset": "playground:*,quick"}
    flags = as_flags(settings | {"seed": seed})
    return train_or_resume(out / f"{algorithm}-{task}-{seed}", algorithm, "--env", env, *flags)


def measure(task, out):
    cells = []
    for algorithm in ("flashsac", "sac"):
        runs = [train(algorithm, task, seed, out) for seed in SEEDS]
        cells.append(describe_scores([run.summary["eval_return"][0] for run in runs], ".0f"))
        cells.append(f"{statistics.median(run.metrics['seconds'][0, -1] for run in runs):.0f}")
    return f"| {task} | {runs[0].summary['steps']:,} | {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--out", type=Path, default=Path("runs/flashsac"))
    arguments = parser.parse_args()
    print("| Task | Steps | FlashSAC | Seconds | SAC | Seconds |\n|---|--:|---|--:|---|--:|")
    for task in arguments.tasks:
        print(measure(task, arguments.out), flush=True)
    print(f"\nHardware: {hardware()}")
