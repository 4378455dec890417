"""What logging, evaluation and checkpoints cost at their default intervals, in time and in memory.

Each task runs once in full, and then for a tenth of the steps.
"""

import argparse
import json

from benchmarks.peers.workers import hardware, run_worker

TASKS = {
    "td3/Pendulum-v1": {"steps": 240_000, "replay_size": 1_000_000},
    "ppo/CartPole-v1": {"steps": 10_000_000},
    "ppo/brax:hopper": {"steps": 3_000_000, "preset": "brax:hopper,quick"},
    "td3/brax:inverted_pendulum": {"steps": 900_000},
}


def measure(task, **changes):
    algorithm, env = task.split("/")
    job = {"algorithm": algorithm, "env": env, "out": "run"} | TASKS[task] | changes
    return run_worker("jaxrl", "jaxrl_overhead.py", json.dumps(job))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    arguments = parser.parse_args()
    print(f"{hardware()}\n")
    print("| Task | Seconds | Pauses | Background | Peak MB | At a tenth | Ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for task in arguments.tasks:
        full, tenth = measure(task), measure(task, steps=TASKS[task]["steps"] // 10)
        seconds, peak = full["seconds"], full["peak_bytes"]
        print(
            f"| `{task}` | {seconds:.0f} | {1 - full['train_seconds'] / seconds:.1%} "
            f"| {full['save_seconds'] / seconds:.1%} | {peak / 1e6:,.0f} "
            f"| {tenth['peak_bytes'] / 1e6:,.0f} | {peak / tenth['peak_bytes']:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
