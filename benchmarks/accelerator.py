"""The suite for a GPU or TPU: agreement with the CPU, throughput, and Brax's hopper and ant.

It runs on JAX's default device, and needs nothing but jaxrl. `--small` tries it out on a CPU,
where there is no agreement to check.
"""

import argparse
import contextlib
import functools
import math
import time

import jax
import numpy as np

import jaxrl
from benchmarks.kept_runs import FIRST_SEED
from jaxrl.runs.presets import ACCELERATOR
from jaxrl.runs.progress import this_machine

ALGORITHMS = {"td3": jaxrl.TD3, "sac": jaxrl.SAC, "ppo": jaxrl.PPO}
TOLERANCE = 1e-3
# task: (the steps, or the preset's; the score at which to stop)
GOALS = {"brax:hopper": (1_000_000, math.inf), "brax:ant": (None, 5000)}
LONGEST_TRAINING = 40
SMALL = {"num_envs": 4, "batch_size": 8, "update_every": 4, "hidden": (8,), "critic_hidden": (8,)}

train = functools.partial(jaxrl.train, seed=FIRST_SEED, progress=False)


class EnoughError(Exception):
    """Ends a run from its callback."""


def find_accelerator():
    """JAX's default device, or None if that is a CPU, which would agree with itself."""
    device = jax.devices()[0]
    return None if device.platform == "cpu" else device


def disagreement(algorithm, device):
    """The largest difference from the CPU's losses over a few updates; relative if above 1."""
    agent = ALGORITHMS[algorithm](matmul_precision="float32", update_every=16, batch_size=64)
    agent = agent if algorithm == "ppo" else agent.replace(warmup_steps=0, replay_size=1000)

    def losses(device):
        with jax.default_device(device):
            run = jaxrl.make_train(agent, "Pendulum-v1", steps=256, num_envs=4)
            _, metrics = jax.jit(run)(jax.random.key(0))
        return np.array([metrics["actor_loss"], metrics["critic_loss"]])

    here, on_cpu = losses(device), losses(jax.devices("cpu")[0])
    return float((np.abs(here - on_cpu) / np.maximum(np.abs(on_cpu), 1)).max())


def throughput(num_envs, num_seeds, iterations):
    """Steps/s of PPO on CartPole, with 4 epochs of 4 minibatches on rollouts of 32 steps."""
    agent = jaxrl.PPO(update_every=32, epochs=4, batch_size=8 * num_envs)
    sizes = {"steps": 32 * num_envs * iterations, "num_envs": num_envs, "num_seeds": num_seeds}
    return train(agent, "CartPole-v1", eval_every=0, **sizes).summary["steps_per_second"]


def learn(algorithm, task, *, small):
    """The last row with a score, of a run with the accelerator's preset."""
    steps, goal = GOALS[task]
    settings = {"preset": f"{task},{ACCELERATOR}"} | ({"steps": steps} if steps else {})
    if small:
        settings |= SMALL | {"steps": 64, "eval_episodes": 2, "env.max_episode_steps": 5}
        settings |= {} if algorithm == "ppo" else {"warmup_steps": 16, "replay_size": 64}
    rows = []

    def note(row):
        if row.get("eval_return") is not None:
            rows.append(row)
            if row["eval_return"] >= goal or row["seconds"] > LONGEST_TRAINING:
                raise EnoughError

    with contextlib.suppress(EnoughError):
        train(algorithm, task, callback=note, **settings)
    return rows[-1]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=list(ALGORITHMS))
    parser.add_argument("--tasks", nargs="*", choices=GOALS, default=list(GOALS))
    asked, began = parser.parse_args(arguments), time.perf_counter()
    show = functools.partial(print, flush=True)

    device = find_accelerator()
    if device is None and not asked.small:
        raise SystemExit("JAX finds no GPU or TPU; --small tries the suite out on a CPU")

    show(f"{this_machine(1)}\n")
    if device is None:
        differences = {}
        show("Agreement was not checked: JAX finds no GPU or TPU to compare with the CPU.")
    else:
        differences = {name: disagreement(name, device) for name in asked.algorithms}
        show("| Algorithm | Difference from the CPU |\n|---|--:|")
    for name, difference in differences.items():
        show(f"| {name} | {difference:.1e} |")

    show("\n| Environments | Seeds | Steps/s |\n|--:|--:|--:|")
    full = [(64, 1), (1024, 1), (16_384, 1), (64, 16), (64, 256)]
    for sizes in [(4, 2)] if asked.small else full:
        show(f"| {sizes[0]} | {sizes[1]} | {throughput(*sizes, 2 if asked.small else 200):,.0f} |")

    show("\n| Task | Algorithm | Steps | Score | Seconds | Steps/s |\n|---|---|--:|--:|--:|--:|")
    for task in asked.tasks:
        for name in asked.algorithms:
            row = learn(name, task, small=asked.small)
            show(
                f"| {task} | {name} | {row['steps']:,} | {row['eval_return']:,.0f} "
                f"| {row['seconds']:.1f} | {row['steps_per_second']:,.0f} |"
            )
    show(f"\nThe suite took {time.perf_counter() - began:.0f} s.")
    if not all(difference <= TOLERANCE for difference in differences.values()):
        raise SystemExit(f"this device and the CPU differ by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
