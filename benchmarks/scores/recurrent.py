"""Trains PPO with memory and without, on fresh seeds of tasks that need it, and prints the scores.

Both have the same settings but for `recurrent`. Runs are kept in --out.
"""

import argparse
from pathlib import Path

from benchmarks.kept_runs import FIRST_SEED, as_flags, describe_scores, train_or_resume
from benchmarks.peers.workers import hardware

EPISODES = 100
SHARED = {
    "preset": False,
    "steps": 204_800,
    "hidden": 64,
    "epochs": 4,
    "learning_rate_decay": "linear",
    "entropy_coef": 0.01,
    "eval_every": 0,
    "eval_episodes": EPISODES,
}
CARTPOLE = {
    "recurrent": "lstm",
    "recurrent_size": 32,
    "num_envs": 16,
    "update_every": 32,
    "batch_size": 128,
    "learning_rate": 2e-3,
    "clip_range_decay": "linear",
    "normalize_reward": True,
}
CUE = {
    "recurrent": "gru",
    "num_envs": 32,
    "update_every": 64,
    "batch_size": 256,
    "learning_rate": 3e-3,
}
POPGYM = CUE | {"gamma": 0.95, "gae_lambda": 0.5, "normalize_reward": True}
# task: (environment, seeds, settings)
TASKS = {
    "cartpole": ("py:benchmarks.memory_tasks:BlindCartPole", 5, CARTPOLE),
    "cue": ("py:benchmarks.memory_tasks:Cue", 5, CUE | {"steps": 102_400}),
    "repeat-previous": ("gym:popgym:popgym-RepeatPreviousEasy-v0", 3, POPGYM),
    "repeat-first": ("gym:popgym:popgym-RepeatFirstEasy-v0", 3, POPGYM),
}


def measure(task, out):
    env, seeds, settings = TASKS[task]
    settings = SHARED | settings | {"seed": FIRST_SEED, "num_seeds": seeds}
    cells = []
    for cell in (settings["recurrent"], "none"):
        flags = as_flags(settings | {"recurrent": cell})
        run = train_or_resume(out / f"{task}-{cell}", "ppo", "--env", env, *flags)
        cells.append(describe_scores(run.summary["eval_return"], ".3g"))
    return f"| {task} | {settings['steps']:,} | {settings['recurrent']} | {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--out", type=Path, default=Path("runs/recurrent"))
    arguments = parser.parse_args()
    print("| Task | Steps | Cell | With it | Without |\n|---|--:|---|---|---|")
    for task in arguments.tasks:
        print(measure(task, arguments.out), flush=True)
    print(f"\nHardware: {hardware()}")
