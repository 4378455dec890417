"""Trains the presets with the `jaxrl` command on fresh seeds, and prints their scores.

Built-in tasks are evaluated on Gymnasium's own environments, with all seeds in one run. The others
are evaluated on the training environment, with one process per seed. The seconds are the slowest
process's: the first compiles with a cold cache, and the others reuse its programs.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

import gymnasium
import numpy as np

import jaxrl
from benchmarks.kept_runs import FIRST_SEED
from benchmarks.peers.workers import hardware

EPISODES = 100
TASKS = [
    "td3/Pendulum-v1",
    "ddpg/Pendulum-v1",
    "sac/Pendulum-v1",
    "ppo/Pendulum-v1",
    "dqn/CartPole-v1",
    "ppo/CartPole-v1",
    "pqn/CartPole-v1",
    "flashsac/Pendulum-v1",
    "ddpg/MountainCarContinuous-v0",
    "td3/brax:inverted_pendulum",
    "ddpg/brax:inverted_pendulum",
    "ppo/gymnax:Breakout-MinAtar",
    "pqn/gymnax:Acrobot-v1",
    "pqn/gymnax:Breakout-MinAtar",
]


def train(algorithm, env_id, seed, num_seeds, cache):
    """Returns the run, and its seconds from the process's start to its end."""
    with tempfile.TemporaryDirectory() as out:
        flags = ["--env", env_id, "--seed", str(seed), "--num-seeds", str(num_seeds), "--out", out]
        command = [sys.executable, "-m", "jaxrl", "train", algorithm, *flags]
        began = time.perf_counter()
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
        subprocess.run(command, check=True, stdout=sys.stderr, env=environment)
        seconds = time.perf_counter() - began
        return jaxrl.load(out), seconds


def score_on_gymnasium(policy, env_id, seed):
    envs = gymnasium.make_vec(env_id, EPISODES, vectorization_mode="sync")
    obs, _ = envs.reset(seed=seed * EPISODES)
    returns, playing = np.zeros(EPISODES), np.ones(EPISODES, bool)
    while playing.any():
        obs, reward, terminated, truncated, _ = envs.step(policy(obs))
        returns += np.where(playing, reward, 0)
        playing &= ~(terminated | truncated)
    return returns.mean()


def measure(task, first_seed, cache):
    algorithm, env_id = task.split("/")
    if ":" in env_id:
        runs = [train(algorithm, env_id, first_seed + index, 1, cache) for index in range(3)]
        scores = [run.summary["eval_return"][0] for run, _ in runs]
        run, seconds = max(runs, key=lambda result: result[1])
    else:
        run, seconds = train(algorithm, env_id, first_seed, 5, cache)
        scores = [score_on_gymnasium(run.policy(seed), env_id, seed) for seed in run.seeds]
    return (
        f"| {algorithm} | {env_id} | {run.summary['steps']:,} | {statistics.fmean(scores):.1f} "
        f"| {statistics.median(scores):.1f} | {', '.join(f'{score:.1f}' for score in scores)} "
        f"| {seconds:.0f} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=TASKS, metavar="ALGO/ENV")
    parser.add_argument("--seed", type=int, default=FIRST_SEED, help="the first seed")
    arguments = parser.parse_args()
    print(
        "| Agent | Task | Steps | Mean | Median | Seeds | Seconds |\n|---|---|--:|--:|--:|---|--:|"
    )
    for task in arguments.tasks:
        with tempfile.TemporaryDirectory() as cache:
            print(measure(task, arguments.seed, cache), flush=True)
    print(f"\nHardware: {hardware()}")
