"""Steps Gymnasium's MuJoCo tasks as kernels, in Gymnasium and in EnvPool, on all cores."""

import argparse
import json

from benchmarks.peers.workers import hardware, run_worker

TASKS = ["HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5", "Humanoid-v5"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=TASKS, metavar="ID")
    parser.add_argument("--num-envs", type=int, default=128)
    parser.add_argument("--seconds", type=float, default=3)
    arguments = parser.parse_args()
    print("| Task | Kernel, steps/s | Gymnasium | Ratio | EnvPool | Ratio |")
    print("|---|--:|--:|--:|--:|--:|")
    for task in arguments.tasks:
        job = {"task": task, "num_envs": arguments.num_envs, "seconds": arguments.seconds}
        job["env"] = f"mjx:{task}"
        ours, *peers = (
            run_worker(library, "mujoco_steps.py", json.dumps(job | {"library": library}))["speed"]
            for library in ("jaxrl", "gymnasium", "envpool")
        )
        cells = " | ".join(f"{peer:,.0f} | {ours / peer:.1f}" for peer in peers)
        print(f"| {task} | {ours:,.0f} | {cells} |", flush=True)
    print(f"\nHardware: {hardware()}")
