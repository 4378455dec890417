"""Trains MAPPO beside MADDPG on Spread, and on SMAX. Each process is held to one core.

Runs are kept in --out.
"""

import argparse
from pathlib import Path

from benchmarks.kept_runs import FIRST_SEED, describe_scores, train_on_one_core
from benchmarks.peers.workers import hardware

EPISODES = 1000
# (algorithm, task, seeds, metric)
TASKS = {
    "spread": [(name, "Spread-v0", 3, "eval_return") for name in ("mappo", "maddpg")],
    "smax": [("mappo", "jaxmarl:2s3z", 1, "eval_success_rate")],
}


def measure(algorithm, env_id, num_seeds, metric, first_seed, out):
    scores, times = [], []
    for seed in range(first_seed, first_seed + num_seeds):
        folder = out / f"{algorithm}-{env_id.rpartition(':')[2]}-{seed}"
        run, seconds = train_on_one_core(folder, algorithm, "--env", env_id, "--seed", str(seed))
        scores += run.score(EPISODES, eval_seed=1)[metric]
        times.append(seconds)
    cells = algorithm, env_id, f"{run.summary['steps']:,}", metric, describe_scores(scores, ".2f")
    return f"| {' | '.join(cells)} | {describe_scores(times, '.0f')} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seed", type=int, default=FIRST_SEED, help="the first seed")
    parser.add_argument("--out", type=Path, default=Path("runs/mappo"))
    arguments = parser.parse_args()
    print("| Agent | Task | Steps | Metric | Score | Core seconds |\n|---|---|--:|---|---|---|")
    for task in arguments.tasks:
        for row in TASKS[task]:
            print(measure(*row, arguments.seed, arguments.out), flush=True)
    print(f"\nHardware: {hardware()}")
