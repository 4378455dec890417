"""Trains on Gymnasium's MuJoCo tasks with published settings, and prints the scores beside theirs.

All of it takes some four hours of one core. Runs are kept in --out, and one that is there already
is resumed or only reported, so the tasks can be split over processes and days.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from benchmarks.kept_runs import FIRST_SEED, train_or_resume
from benchmarks.peers.workers import hardware, run_worker

EPISODES = 10
# CleanRL reports the returns of training's last episodes; the other sources evaluate.
LAST_TRAINING_STEPS = 50_000
# The settings behind the learning curves that TD3's authors published, where they are not ours.
TD3_PAPER = "--set hidden=400,300 --set batch_size=100 --set learning_rate=1e-3"
# task: (flags, the published mean and standard deviation, or "sb3" for a run beside SB3's)
TASKS = {
    "td3/HalfCheetah": (f"--steps 300k --num-seeds 3 {TD3_PAPER}", (7697, 727)),
    "ppo/HalfCheetah": ("--num-seeds 3 --set eval_every=0", (1443, 46)),
    "ppo/Hopper": ("--num-seeds 3 --set eval_every=0", (2383, 272)),
    "sac/HalfCheetah": ("--steps 100k --set eval_every=0", "sb3"),
    "ddpg/HalfCheetah": ("--steps 100k --set eval_every=0", "sb3"),
}


def train(task, out):
    algorithm, name = task.split("/")
    folder = out / f"{algorithm}-{name}"
    flags = f"--env gym:{name}-v5 --seed {FIRST_SEED} --set eval_episodes={EPISODES}"
    return train_or_resume(folder, algorithm, *flags.split(), *TASKS[task][0].split())


def last_training_returns(run):
    is_late = run.metrics["steps"] > run.summary["steps"] - LAST_TRAINING_STEPS
    episodes = np.where(is_late, run.metrics["episodes"], 0)
    return np.nansum(episodes * run.metrics["episode_return"], axis=1) / episodes.sum(axis=1)


def sb3_score(run, out):
    """With the run's own settings."""
    kept = out / f"sb3_{run.config['algorithm']}.json"
    if not kept.exists():
        job = run.config | {"env": run.config["env"].removeprefix("gym:")}
        kept.write_text(json.dumps(run_worker("sb3", "sb3_score.py", json.dumps(job))))
    return json.loads(kept.read_text())["eval_return"]


def measure(task, out):
    run, published = train(task, out), TASKS[task][1]
    evaluated = np.array(run.summary["eval_return"])
    scores = last_training_returns(run) if task.startswith("ppo") else evaluated
    if published == "sb3":
        beside = f"SB3: {sb3_score(run, out):.0f}"
    else:
        beside = "{} ± {}".format(*published) if published else ""
    return (
        f"| {task} | {run.summary['steps']:,} | {scores.mean():.0f} "
        f"| {', '.join(f'{score:.0f}' for score in scores)} | {evaluated.mean():.0f} | {beside} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--out", type=Path, default=Path("runs/mujoco"))
    arguments = parser.parse_args()
    print("| Task | Steps | Mean | Seeds | Deterministic | Reference |\n|---|--:|--:|---|--:|---|")
    for task in arguments.tasks:
        print(measure(task, arguments.out), flush=True)
    print(f"\nHardware: {hardware()}")
