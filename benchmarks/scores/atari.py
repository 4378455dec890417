"""Trains PPO on Pong with its preset, and prints the score.

The run is kept in --out, and one that is there already is resumed or only reported.
"""

import argparse
from pathlib import Path

from benchmarks.kept_runs import train_or_resume
from benchmarks.peers.workers import hardware

SEED = 101
EPISODES = 32


def measure(seed, out):
    run = train_or_resume(out / f"pong-{seed}", "ppo", "--env", "atari:pong", "--seed", str(seed))
    (returns,) = run.evaluate(episodes=EPISODES)
    return (
        f"| {run.summary['steps']:,} | {returns.mean():.1f} "
        f"| {returns.min():.0f} to {returns.max():.0f} | {run.summary['wall_seconds'] / 60:.0f} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--out", type=Path, default=Path("runs/atari"))
    arguments = parser.parse_args()
    print("| Steps | Mean | Games | Minutes |\n|--:|--:|---|--:|")
    print(measure(arguments.seed, arguments.out))
    print(f"\nHardware: {hardware()}")
