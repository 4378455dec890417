"""Times MADDPG on the compiled spread beside `mpe2`'s, and its compilation for 3 and 16 agents.

Every run has the preset of Spread-v0, and a fresh process without a cache of programs.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

from benchmarks.kept_runs import train_or_resume
from benchmarks.peers.workers import hardware
from jaxrl.runs.config.presets import preset

COMPILED, HOST = "Spread-v0", "pettingzoo:mpe2.simple_spread_v4"
NEVER = 10**9
# figure: (what to read, then for each side of the ratio its environment and settings)
FIGURES = {
    "Collection, steps/s: compiled, `mpe2`": (
        "steps_per_second",
        (COMPILED, {"steps": 2_000_000, "warmup_steps": NEVER}),
        (HOST, {"steps": 20_000, "warmup_steps": NEVER}),
    ),
    "Training, steps/s: compiled, `mpe2`": (
        "steps_per_second",
        (COMPILED, {"steps": 100_000, "warmup_steps": 0}),
        (HOST, {"steps": 20_000, "warmup_steps": 0}),
    ),
    "Compilation, seconds: 16 agents, 3 agents": (
        "compile_seconds",
        (COMPILED, {"steps": 1, "warmup_steps": 0, "env.num_agents": 16}),
        (COMPILED, {"steps": 1, "warmup_steps": 0}),
    ),
}


def measure(name, env_id, settings):
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.json")
        config.write_text(json.dumps(preset("maddpg", COMPILED) | {"eval_every": 0} | settings))
        run = train_or_resume(Path(folder, "run"), "maddpg", "--env", env_id, "--config", config)
    return run.summary[name]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    print("| Metric | First | Second | Ratio |\n|---|--:|--:|--:|")
    for figure, (name, *sides) in FIGURES.items():
        rounds = [[measure(name, *side) for side in sides] for _ in range(repeats)]
        first, second = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {figure} | {first:,.0f} | {second:,.0f} | {first / second:.1f}× |", flush=True)
    print(f"\nHardware: {hardware()}")
