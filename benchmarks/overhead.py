"""What logging, evaluation and checkpoints cost at their default cadence, in time and in memory.

Each task runs for about two minutes on two cores, and then for a tenth of the steps.
"""

import argparse
import json

from benchmarks.peers import hardware, run_worker

TASKS = {
    "td3/Pendulum-v1": {"steps": 240_000, "replay_size": 1_000_000},
    "ppo/CartPole-v1": {"steps": 8_000_000},
    "ppo/brax:hopper": {"steps": 2_000_000},
    "td3/brax:inverted_pendulum": {"steps": 900_000},
}
BARE = {"out": None, "eval_every": 0, "eval_episodes": 1, "log_every": 2**31 - 1}


def measure(task, **changes):
    algorithm, env = task.split("/")
    job = {"algorithm": algorithm, "env": env, "out": "run"} | TASKS[task] | changes
    return run_worker("jaxrl", "jaxrl_overhead.py", json.dumps(job))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--bare", action="store_true", help="also time a twin without all three")
    arguments = parser.parse_args()
    print(f"{hardware()}\n")
    print("| Task | Seconds | Pauses | Background | Bare twin | Peak MB | At a tenth | Ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for task in arguments.tasks:
        full, tenth = measure(task), measure(task, steps=TASKS[task]["steps"] // 10)
        bare = f"{measure(task, **BARE)['seconds']:.0f} s" if arguments.bare else ""
        seconds, peak = full["seconds"], full["peak_bytes"]
        print(
            f"| `{task}` | {seconds:.0f} | {1 - full['train_seconds'] / seconds:.1%} "
            f"| {full['save_seconds'] / seconds:.1%} | {bare} | {peak / 1e6:,.0f} "
            f"| {tenth['peak_bytes'] / 1e6:,.0f} | {peak / tenth['peak_bytes']:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
