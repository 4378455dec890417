"""Lists Playground's robot tasks: what runs each, how soon it is built, and its speed."""

import argparse
import json

from benchmarks.peers.workers import hardware, run_worker
from benchmarks.robots import real_robots


def row(task, num_envs, seconds):
    # EnvPool's ports repeat no action.
    job = {"num_envs": num_envs, "seconds": seconds, "settings": {"action_repeat": 1}}
    job |= {"task": f"{task}-v1", "env": f"playground:{task}"}
    ours, peer = (
        run_worker(library, "mujoco_steps.py", json.dumps(job | {"library": library}))
        for library in ("jaxrl", "envpool")
    )
    speeds = f"{ours['speed']:,.0f} | {peer['speed']:,.0f} | {ours['speed'] / peer['speed']:.1f}"
    return f"| {task} | {ours['path']} | {ours['build_seconds']:.0f} | {speeds} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help="such as Go1Getup; by default all")
    parser.add_argument("--num-envs", type=int, default=128)
    parser.add_argument("--seconds", type=float, default=2)
    arguments = parser.parse_args()
    print("| Task | Runs on | Built in, s | Steps/s | EnvPool | Ratio |\n|---|---|--:|--:|--:|--:|")
    for task in arguments.tasks or real_robots():
        print(row(task, arguments.num_envs, arguments.seconds), flush=True)
    print(f"\nHardware: {hardware()}")
