"""Trains on the compiled MuJoCo tasks, and prints the scores beside CleanRL's at 1M steps.

PPO has CleanRL's settings, with all seeds in one run. TD3 and SAC have their general presets, in a
process for each seed. Every process is held to one core. Runs are kept in --out.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from benchmarks.kept_runs import FIRST_SEED, describe_scores, train_on_one_core
from benchmarks.peers.workers import hardware, run_worker
from benchmarks.scores.mujoco import last_training_returns
from benchmarks.speed.workloads import WORKLOADS

PPO_SEEDS = 10
# The mean and the standard deviation of the training returns of 3 seeds, on the v4 tasks.
CLEANRL = {
    "ppo": {"HalfCheetah": (1443, 46), "Hopper": (2383, 272), "Walker2d": (2288, 572)},
    "td3": {"HalfCheetah": (9583, 126), "Hopper": (3135, 360), "Walker2d": (4058, 659)},
    "sac": {"HalfCheetah": (9635, 1424), "Hopper": (2310, 343), "Walker2d": (3591, 911)},
}


def ppo(task, out):
    """The training returns, and the run's steps and seconds."""
    flags = f"--env mjx:{task}-v5 --seed {FIRST_SEED} --num-seeds {PPO_SEEDS} --set eval_every=0"
    preset = "--set", "preset=gym:HalfCheetah-v5"
    run, seconds = train_on_one_core(out / f"ppo-{task}", "ppo", *flags.split(), *preset)
    return last_training_returns(run), run.summary["steps"], seconds


def with_replay(algorithm, task, seeds, out):
    """The final evaluations, and the steps and seconds of the slowest run."""
    scores, times = [], []
    for seed in seeds:
        flags = "--env", f"mjx:{task}-v5", "--seed", str(seed)
        run, seconds = train_on_one_core(out / f"{algorithm}-{task}-{seed}", algorithm, *flags)
        scores += run.summary["eval_return"]
        times.append(seconds)
    return scores, run.summary["steps"], max(times)


def sb3_seconds(task, steps):
    """What Stable-Baselines3 would need for all seeds, at its steps per second."""
    settings, timed = WORKLOADS["ppo-halfcheetah"]
    job = settings | {"env": f"gym:{task}-v5", "library": "sb3", "seed": 0, "steps": timed["sb3"]}
    return PPO_SEEDS * steps / run_worker("sb3", "sb3_speed.py", json.dumps(job))["speed"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=CLEANRL, default=list(CLEANRL))
    parser.add_argument("--tasks", nargs="+", choices=CLEANRL["ppo"], default=list(CLEANRL["ppo"]))
    parser.add_argument("--seeds", nargs="+", type=int, default=[FIRST_SEED], help="of TD3 and SAC")
    parser.add_argument("--out", type=Path, default=Path("runs/mjx"))
    arguments = parser.parse_args()
    print("| Agent | Task | Steps | Return | CleanRL | Core seconds | SB3's seconds |")
    print("|---|---|--:|---|--:|--:|--:|")
    for algorithm in arguments.algorithms:
        for task in arguments.tasks:
            if algorithm == "ppo":
                scores, steps, seconds = ppo(task, arguments.out)
                result = f"{np.mean(scores):.0f} ± {np.std(scores):.0f}"
                peer = f"{sb3_seconds(task, steps):,.0f}"
            else:
                scores, steps, seconds = with_replay(
                    algorithm, task, arguments.seeds, arguments.out
                )
                result, peer = describe_scores(scores, ".0f"), ""
            published = "{} ± {}".format(*CLEANRL[algorithm][task])
            cells = algorithm, task, f"{steps:,}", result, published, f"{seconds:.0f}", peer
            print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\nHardware: {hardware()}")
