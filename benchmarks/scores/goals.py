"""Trains the add-ons' presets on fresh seeds, beside their baselines, and prints success rates.

A baseline has all the settings of the preset that it can take. Runs are kept in --out.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from benchmarks.kept_runs import FIRST_SEED, train_or_resume
from benchmarks.peers.workers import hardware
from jaxrl.agents.registry import ADD_ONS, make_agent
from jaxrl.runs.config.presets import preset

EPISODES = 200
# task: (algorithm, baseline, environment, seeds)
TASKS = {
    "bits": ("dqn+her", "dqn", "BitFlip-v0", 5),
    "point": ("ddpg+her", None, "PointReach-v0", 5),
    "reacher": ("ddpg+her", None, "brax:goal_reacher", 5),
    "curiosity": ("ddpg+icm", "ddpg", "MountainCarContinuous-v0", 10),
    "curriculum": ("ppo+goalgan", "ppo+goals", "PointWindingMaze-v0", 5),
    "push": ("ddpg+her", None, "gym:FetchPush-v4", 1),
}


def train(algorithm, like, env_id, seeds, out):
    own = make_agent(algorithm).names()
    of_others = {name for add_on in ADD_ONS.values() for name in add_on.names()} - set(own)
    settings = {key: x for key, x in preset(like, env_id).items() if key not in of_others}
    folder = out / f"{algorithm}-{env_id.rpartition(':')[2]}"
    config = folder.with_name(f"{folder.name}.json")
    out.mkdir(parents=True, exist_ok=True)
    config.write_text(
        json.dumps(settings | {"preset": False, "seed": FIRST_SEED, "num_seeds": seeds})
    )
    return train_or_resume(folder, algorithm, "--env", env_id, "--config", config)


def measure(task, out):
    algorithm, baseline, env_id, seeds = TASKS[task]
    for name in filter(None, (algorithm, baseline)):
        run = train(name, algorithm, env_id, seeds, out)
        rates = run.score(EPISODES, eval_seed=1)["eval_success_rate"]
        have_found = (run.metrics["success_rate"] > 0).any(axis=1).sum()
        yield (
            f"| {name} | {env_id} | {run.summary['steps']:,} | {np.mean(rates):.3f} "
            f"| {', '.join(f'{rate:.2f}' for rate in rates)} | {have_found} of {seeds} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--out", type=Path, default=Path("runs/goals"))
    arguments = parser.parse_args()
    print("| Agent | Task | Steps | Success | Seeds | Reached the goal in training |")
    print("|---|---|--:|--:|---|---|")
    for task in arguments.tasks:
        for row in measure(task, arguments.out):
            print(row, flush=True)
    print(f"\nHardware: {hardware()}")
