"""Scores the presets on the robots with `jaxrl benchmark`, and writes docs/results.md's tables.

All runs take six hours of one Zen 5 core, so results.csv keeps their figures, and the command
trains only those that it lacks. To score a changed preset, delete its rows and its folders in
--out. Start the command once for each core, under `taskset`: the processes share the runs.
"""

import argparse
import csv
import json
import os
import re
import subprocess
import sys
import tomllib
from collections import defaultdict
from pathlib import Path
from statistics import mean

from llvmlite.binding import get_host_cpu_name

from jaxrl.envs.suites import SUITES

PAGE = Path(__file__).parents[2] / "docs/results.md"
RECORD = Path(__file__).with_suffix(".csv")
REPPO = tomllib.loads(Path(__file__).with_name("published.toml").read_text("utf-8"))
MORE_CONTROL = [f"playground:{x}" for x in ("AcrobotSwingupSparse", "PointMass", "SwimmerSwimmer6")]
LEGGED = [f"brax:{x}" for x in ("ant", "halfcheetah", "hopper", "humanoid", "walker2d")]
ALGORITHMS = "sac", "td3", "ddpg", "ppo"
# The algorithm, the tasks and the seed.
BENCHMARKS = [
    *((algorithm, REPPO, 400) for algorithm in ALGORITHMS),
    *((algorithm, LEGGED, 400) for algorithm in ALGORITHMS),
    ("ppo", [*SUITES["brax"], *MORE_CONTROL], 400),
    ("sac", [*REPPO, "brax:humanoid"], 401),
    ("sac", ["brax:humanoid"], 402),
]
FLAGS = "--num-seeds 1 --set checkpoint_replay=false --set keep_checkpoints=1"
FIELDS = "task", "algorithm", "seed", "steps", "return", "seconds", "processor"


def train(algorithm, tasks, seed, out):
    """Without the cache, so that every run's seconds include its compilation."""
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    flags = "--env", ",".join(tasks), "--seed", str(seed), "--out", out, *FLAGS.split()
    command = [sys.executable, "-m", "jaxrl", "benchmark", algorithm, *flags]
    subprocess.run(command, check=True, stdout=sys.stderr, env=environment)


def finished_runs(out):
    """The rows of the runs in `out`, which this machine has trained."""
    for path in out.glob("*/*/seed-*/summary.json"):
        run = json.loads(path.read_text("utf-8"))
        if run["finished"]:
            seconds = run["compile_seconds"] + run["train_seconds"]
            names = run["env"], run["algorithm"], *run["seeds"]
            figures = run["steps"], round(run["eval_return"][0]), round(seconds)
            yield dict(zip(FIELDS, (*names, *figures, get_host_cpu_name()), strict=True))


def record(out):
    """Adds the finished runs to the record, and returns its rows by task, algorithm and seed."""
    recorded = csv.DictReader(RECORD.read_text("utf-8").splitlines())
    rows = [*finished_runs(out), *recorded]
    rows = {(row["task"], row["algorithm"], int(row["seed"])): row for row in rows}
    with RECORD.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, FIELDS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows[key] for key in sorted(rows))
    return rows


def table(header, lines):
    rule = "|---" + "|--:" * (len(header) - 1) + "|"
    header, *lines = ("| " + " | ".join(line) + " |" for line in (header, *lines))
    return "\n".join([header, rule, *lines]) + "\n"


def returns_table(rows, tasks, published):
    """Each seed's return. A column has a mean once it has all of the `published` tasks."""
    columns = {algorithm.upper(): defaultdict(list) for algorithm in ALGORITHMS}
    for (task, algorithm, _), row in sorted(rows.items()):
        columns[algorithm.upper()][task].append(int(row["return"]))
    if published:
        columns["REPPO"] = defaultdict(list, {task: [x] for task, x in published.items()})

    def line(task):
        cells = (" / ".join(f"{x:,}" for x in column[task]) for column in columns.values())
        return [task.partition(":")[2], *cells]

    def average(column):
        is_whole = all(column[task] for task in published)
        return f"**{mean(mean(column[task]) for task in published):.0f}**" if is_whole else ""

    lines = [line(task) for task in published]
    if published:
        lines.append([f"**Mean of these {len(published)}**", *map(average, columns.values())])
    return table(["Task", *columns], lines + [line(task) for task in tasks])


def budgets_table(rows, tasks):
    groups = defaultdict(list)
    for (task, algorithm, _), row in sorted(rows.items()):
        if task in tasks:
            groups[f"{algorithm.upper()}, on `{row['processor']}`"].append(row)
    lines = []
    for name, group in groups.items():
        steps = mean(int(row["steps"]) for row in group)
        seconds = [int(row["seconds"]) for row in group]
        spread = f"{mean(seconds):.0f} ({min(seconds)} to {max(seconds)})"
        lines.append([name, str(len(group)), f"{steps / 1e6:.1f}M", spread])
    return table(["On one core", "Runs", "Steps", "Seconds a run, with compilation"], lines)


def write_tables(rows):
    """Replaces what stands between each table's two marks."""
    tables = {
        "brax": returns_table(rows, SUITES["brax"], {}),
        "playground": returns_table(rows, MORE_CONTROL, REPPO),
        "budgets": budgets_table(rows, REPPO),
    }
    page = PAGE.read_text("utf-8")
    for name, text in tables.items():
        before, _, after = re.split(f"<!-- /?{name} -->", page)
        page = f"{before}<!-- {name} -->\n{text}<!-- /{name} -->{after}"
    PAGE.write_text(page, "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/results"))
    parser.add_argument("--tables-only", action="store_true", help="record what has finished")
    arguments = parser.parse_args()
    rows = record(arguments.out)
    for algorithm, tasks, seed in [] if arguments.tables_only else BENCHMARKS:
        if missing := [task for task in tasks if (task, algorithm, seed) not in rows]:
            train(algorithm, missing, seed, arguments.out)
            rows = record(arguments.out)
    write_tables(rows)
