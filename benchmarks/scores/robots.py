"""Real robots under their presets, and what delays, a curriculum and a limit on costs gain."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

import jaxrl
from benchmarks.kept_runs import FIRST_SEED
from benchmarks.peers.workers import hardware, run_worker
from benchmarks.robots import GO1
from benchmarks.scores.randomization import ARM, GOALS
from notebooks.drive_arm import drive

EPISODES = 256
TASKS = "py:benchmarks.scores.robot_tasks"
COST_LIMIT = 25_000


def on_robot(task, seed, **settings):
    """One run in a process of its own, so that its time includes all compilation."""
    job = {"task": task, "seed": seed, "episodes": EPISODES, "settings": settings}
    result = run_worker("jaxrl", "jaxrl_robot.py", json.dumps(job))
    return {"task": task, "seed": seed} | settings | result


def go1(seed):
    yield on_robot(GO1, seed, **{"env.randomize": True})


def g1(seed):
    yield on_robot("G1JoystickFlatTerrain", seed, **{"env.randomize": True})


def panda(seed):
    yield on_robot("PandaPickCube", seed)


def curriculum(seed):
    sides = {"ppo": {"env.randomize.distance": (0.5, 5)}}
    sides["ppo+curriculum"] = {"curriculum": "distance:0.5/5"}
    for algorithm, settings in sides.items():
        run = jaxrl.train(algorithm, f"{TASKS}:Errand", seed=seed, progress=False, **settings)
        success = run.score(EPISODES, eval_seed=1)["eval_return"][0]
        yield {"agent": algorithm, "seed": seed, "steps": run.summary["steps"], "success": success}


def lagrange(seed):
    for algorithm, settings in {"ppo": {}, "ppo+lagrange": {"cost_limit": COST_LIMIT}}.items():
        run = jaxrl.train(algorithm, f"{TASKS}:Speeding", seed=seed, progress=False, **settings)
        score = run.score(EPISODES, eval_seed=1)
        figures = {"return": score["eval_return"][0], "cost": score["eval_sum/cost"][0]}
        yield {"agent": algorithm, "seed": seed} | figures


def delay(seed):
    """The arm's mean error in degrees, in plain MuJoCo through ONNX."""
    goals = np.random.default_rng(0).uniform(-1.5, 1.5, (GOALS, 2))
    for name, drawn in {"nominal": {}, "drawn": {"env.randomize.action_delay": (0, 3)}}.items():
        run = jaxrl.train(
            "ppo", "py:notebooks.arm:Arm", seed=seed, **ARM | {"num_seeds": 1} | drawn
        )
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "arm.onnx")
            jaxrl.export.write_controller(run.policy(), file)
            errors = {
                f"delay {steps}": np.degrees(np.mean([drive(file, x, delay=steps) for x in goals]))
                for steps in range(4)
            }
        yield {"training": name, "seed": seed} | errors


def print_table(rows):
    for number, row in enumerate(rows):
        if number == 0:
            print(f"\n| {' | '.join(row)} |\n|{'---|' * len(row)}")
        cells = (f"{x:.5g}" if isinstance(x, float | np.floating) else x for x in row.values())
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (go1, g1, panda, curriculum, lagrange, delay)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--seed", type=int, default=FIRST_SEED, help="the first seed")
    parser.add_argument("--num-seeds", type=int, default=3)
    asked = parser.parse_args()
    for name in asked.parts:
        seeds = range(asked.seed, asked.seed + asked.num_seeds)
        print_table(row for seed in seeds for row in parts[name](seed))
    print(f"\nHardware: {hardware()}")
