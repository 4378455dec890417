"""Trains PPO under the presets for Jumanji and Craftax, and prints its scores beside chance's.

The random player draws among the actions that the mask allows. Runs are kept in --out.
"""

import argparse
from pathlib import Path

import jax

import jaxrl
from benchmarks.kept_runs import FIRST_SEED, as_flags, describe_scores, train_or_resume
from benchmarks.peers.workers import hardware
from jaxrl.testing.random_play import RandomAgent

EPISODES = 128
# task: (environment, seeds)
TASKS = {
    "snake": ("jumanji:Snake-v1", 1),
    "2048": ("jumanji:Game2048-v1", 3),
    "craftax": ("craftax:Craftax-Symbolic-v1", 1),
}


def random_return(env_id):
    env, agent, key = jaxrl.make_env(env_id), RandomAgent(), jax.random.key(FIRST_SEED)
    return float(jaxrl.evaluate(agent, agent.init(key, env.spec), env, key, EPISODES).mean())


def measure(task, seed, out):
    env, seeds = TASKS[task]
    settings = {"seed": seed, "num_seeds": seeds, "eval_every": 0, "eval_episodes": EPISODES}
    run = train_or_resume(out / f"{task}-{seed}", "ppo", "--env", env, *as_flags(settings))
    deterministic = describe_scores(run.summary["eval_return"], ",.2f")
    sampled = describe_scores(run.evaluate(EPISODES, explore=True).mean(axis=-1).tolist(), ",.2f")
    return f"| `{env}` | {deterministic} | {sampled} | {random_return(env):,.2f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seed", type=int, default=FIRST_SEED, help="the first seed")
    parser.add_argument("--out", type=Path, default=Path("runs/jax_suites"))
    arguments = parser.parse_args()
    print("| Task | Deterministic | Sampled | Random |\n|---|---|---|--:|")
    for task in arguments.tasks:
        print(measure(task, arguments.seed, arguments.out), flush=True)
    print(f"\nHardware: {hardware()}")
