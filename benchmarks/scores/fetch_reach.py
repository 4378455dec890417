"""Trains DDPG with HER on FetchReach in jaxrl and in Stable-Baselines3, alternately.

Both get the preset's networks, batch size, update frequency and steps. Each is timed in a fresh
process from start to exit, including imports, compilation and the final evaluation.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.kept_runs import FIRST_SEED, train_or_resume
from benchmarks.peers.workers import hardware, python_for, run_worker

ENV_ID, EPISODES = "FetchReach-v4", 100


def timed(function, *arguments):
    began = time.perf_counter()
    return function(*arguments), time.perf_counter() - began


def ours(seed):
    flags = f"--env {ENV_ID} --seed {seed} --set eval_every=0 --set eval_episodes={EPISODES}"
    with tempfile.TemporaryDirectory() as out:
        return train_or_resume(Path(out), "ddpg+her", *flags.split())


def measure(seed):
    run, seconds = timed(ours, seed)
    peer, peers_seconds = timed(run_worker, "sb3", "sb3_her.py", json.dumps(run.config))
    print(
        f"| {seed} | {run.summary['steps']:,} | {run.summary['eval_success_rate'][0]:.2f} "
        f"| {seconds:.0f} | {peer['success_rate']:.2f} | {peers_seconds:.0f} |",
        flush=True,
    )
    return seconds / peers_seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(FIRST_SEED, FIRST_SEED + parser.parse_args().seeds)
    python_for("sb3")
    print("| Seed | Steps | Success | Seconds | SB3's success | SB3's seconds |")
    print("|--:|--:|--:|--:|--:|--:|")
    ratio = statistics.median(map(measure, seeds))
    print(f"\njaxrl takes {ratio:.2f} of SB3's time.\nHardware: {hardware()}")
