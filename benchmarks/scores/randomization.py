"""Domain randomisation: what it costs, and what it gains on the manual's arm."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import jaxrl
from benchmarks.kept_runs import FIRST_SEED
from benchmarks.peers.workers import hardware
from benchmarks.robots import GO1, menagerie
from jaxrl.runs.train import configure
from jaxrl.training.loop import Loop
from notebooks.drive_arm import drive

GO1_ID = f"playground:{GO1}"
RANDOMIZED = {
    "brax:ant": dict.fromkeys(["body_mass", "geom_friction", "actuator_gear"], (0.5, 1.5)),
    GO1_ID: True,
}
STEPS_PER_ROUND = 200_000
ROUNDS = 7
ARM = {"env.history": 4, "steps": "2M", "num_seeds": 5, "progress": False}
PAYLOADS = [0.1, 1, 2, 4, 5]
GOALS = 20


def timers(task, settings):
    """Functions that give the steps/s of PPO's preset, and of its collection alone."""
    preset = True if task == GO1_ID else f"{task},quick"
    config, env = configure("ppo", task, None, settings | {"preset": preset})
    agent = config.agent
    loop = Loop(agent, env, config.run.num_envs)
    iterations = STEPS_PER_ROUND // loop.steps_per_iteration
    state = jax.jit(loop.init)(agent, jax.random.key(0))

    @jax.jit
    def train(state):
        return loop.chunk(agent, state, iterations)[0]

    @jax.jit
    def collect(state):
        def iterate(index, collector):
            key = jax.random.fold_in(state.key, index)
            return loop.collector.collect(agent, state.agent, collector, key)[0]

        return state.replace(collector=jax.lax.fori_loop(0, iterations, iterate, state.collector))

    def speed(program):
        nonlocal state
        began = time.perf_counter()
        state = jax.block_until_ready(program(state))
        return iterations * loop.steps_per_iteration / (time.perf_counter() - began)

    return {"training": lambda: speed(train), "collection alone": lambda: speed(collect)}


def cost(_):
    print("| Task | Part | Nominal, steps/s | Randomised | Cost |\n|---|---|--:|--:|--:|")
    for task, ranges in RANDOMIZED.items():
        sides = timers(task, {}), timers(task, {"env.randomize": ranges})
        for part in sides[0]:
            # In turns, since the machine's speed drifts. The first round compiles.
            _, *rounds = ([side[part]() for side in sides] for _ in range(1 + ROUNDS))
            nominal, randomized = np.median(rounds, axis=0)
            lost = statistics.median(1 - with_it / without for without, with_it in rounds)
            print(f"| {task} | {part} | {nominal:,.0f} | {randomized:,.0f} | {lost:.0%} |")


def arm(seed):
    goals = np.random.default_rng(0).uniform(-1.5, 1.5, (GOALS, 2))
    print(f"| Trained | {' | '.join(f'payload × {x}' for x in PAYLOADS)} |")
    print("|---|" + "--:|" * len(PAYLOADS))
    ranges = {"env.randomize": {"body_mass.payload": (0.1, 4)}}
    for name, settings in {"nominal": {}, "randomised": ranges}.items():
        run = jaxrl.train("ppo", "py:notebooks.arm:Arm", seed=seed, **ARM, **settings)
        errors = []
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "arm.onnx")
            for each in run.seeds:
                jaxrl.export.write_controller(run.policy(each), file)
                errors.append([np.mean([drive(file, x, y) for x in goals]) for y in PAYLOADS])
        cells = (f"{x.mean():.2f} ({x.min():.2f} to {x.max():.2f})" for x in np.degrees(errors).T)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cost, arm)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--seed", type=int, default=FIRST_SEED, help="the first seed")
    asked = parser.parse_args()
    with menagerie():
        for name in asked.parts:
            parts[name](asked.seed)
    print(f"\nHardware: {hardware()}")
