"""What evaluations add to a run: in time under the CPU's presets, and in steps under a GPU's.

An accelerator's time goes by the simulator's steps in a row, which any machine can count. For that,
its presets run with as many such steps, but with few environments and small networks.
"""

import argparse
import contextlib
import time
from unittest import mock

import jaxrl
from benchmarks.kept_runs import FIRST_SEED
from jaxrl.runs import waiting
from jaxrl.runs.config.presets import ACCELERATOR, GENERAL
from jaxrl.runs.config.stored import encode_config
from jaxrl.runs.train import configure
from jaxrl.training.trainer import Trainer

ON_A_CPU = ["brax:inverted_pendulum", "brax:hopper", "brax:ant", "playground:CheetahRun"]
ON_A_GPU = [("ppo", "brax:ant"), ("ppo", "playground:CheetahRun"), ("td3", "brax:ant")]
FEW_ENVS = 8


@contextlib.contextmanager
def recorded_calls():
    """Gives a list of each call's seconds, its evaluations, and its longest episode."""
    calls, evaluate = [], Trainer.evaluate_together

    def recording(trainer, versions):
        began = time.perf_counter()
        results = evaluate(trainer, versions)
        longest = max(result.lengths.max() for result in results)
        calls.append((time.perf_counter() - began, len(results), int(longest)))
        return results

    with mock.patch.object(Trainer, "evaluate_together", recording):
        yield calls


def time_row(task):
    with recorded_calls() as calls:
        run = jaxrl.train("ppo", task, preset=f"{task},quick", seed=FIRST_SEED, progress=False)
    seconds, evaluations, _ = map(sum, zip(*calls, strict=True))
    training = run.summary["train_seconds"]
    return f"| {task} | {evaluations} | {seconds:.2f} | {training:.1f} | {seconds / training:.1%} |"


def steps_row(algorithm, task):
    name = f"{GENERAL},{ACCELERATOR}"
    preset = encode_config(configure(algorithm, task, None, {"preset": name})[0])
    factor = preset["num_envs"] // FEW_ENVS
    sizes = ("steps", "num_envs", "batch_size", "warmup_steps")
    settings = {size: preset[size] // factor for size in sizes if size in preset}
    settings["eval_every"] = settings["steps"] // 10
    settings |= {"hidden": (16,), "critic_hidden": (16,), "eval_episodes": 4}
    # A CPU's clock must not cut the batch short.
    with recorded_calls() as calls, mock.patch.object(waiting, "_LONGEST_WAIT", float("inf")):
        jaxrl.train(algorithm, task, preset=name, seed=FIRST_SEED, progress=False, **settings)
    _, evaluations, steps = map(sum, zip(*calls, strict=True))
    training = preset["steps"] // preset["num_envs"]
    counts = f"{evaluations} | {steps:,} | {training:,}"
    return f"| {algorithm}, {task} | {counts} | {steps / training:.1%} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["time", "steps"])
    only = parser.parse_args().only
    if only != "steps":
        print("| PPO on | Evaluations | Seconds | Of training | Added |\n|---|--:|--:|--:|--:|")
        for task in ON_A_CPU:
            print(time_row(task), flush=True)
    if only != "time":
        print("\n| Preset | Evaluations | Steps in a row | Of training | Added |")
        print("|---|--:|--:|--:|--:|")
        for case in ON_A_GPU:
            print(steps_row(*case), flush=True)
