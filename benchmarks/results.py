"""Writes the robots' tables and curves of docs/results.md, by `jaxrl benchmark` and `compare`.

It takes six hours of one core. Start it once for each core, under `taskset`: the processes share
the runs in --out, and the command goes on after a kill. --tables-only writes what has finished.
"""

import argparse
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/results.md"
PUBLISHED = Path(__file__).with_name("published.toml")
CONTROL = ",".join(tomllib.loads(PUBLISHED.read_text("utf-8")))
MORE_CONTROL = "playground:AcrobotSwingupSparse,playground:PointMass,playground:SwimmerSwimmer6"
LEGGED = "brax:ant,brax:halfcheetah,brax:hopper,brax:humanoid,brax:walker2d"
# The algorithms, the tasks and the number of seeds.
BENCHMARKS = [
    ("sac,ppo", CONTROL, 1),
    ("ppo", f"brax,{MORE_CONTROL}", 1),
    ("td3,ddpg,sac", LEGGED, 1),
    ("td3,ddpg", CONTROL, 1),
    ("sac", CONTROL, 2),
]
# One seed a run, so that the seconds are a seed's.
FLAGS = "--seed 400 --seeds-per-run 1 --set checkpoint_replay=false --set keep_checkpoints=1"


def jaxrl(*arguments):
    """Without the cache, so that every run's seconds include its compilation."""
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    command = [sys.executable, "-m", "jaxrl", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=sys.stderr, env=environment)


def write_tables(family, out, *flags):
    """Replaces what stands between the family's two marks."""
    tables = out / f"{family}.md"
    jaxrl("compare", *sorted(out.glob(f"{family}-*")), "--out", tables, *flags)
    before, _, after = re.split(f"<!-- /?{family} -->", PAGE.read_text("utf-8"))
    marked = f"<!-- {family} -->\n{tables.read_text('utf-8')}<!-- /{family} -->"
    PAGE.write_text(before + marked + after, "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/results"))
    parser.add_argument("--tables-only", action="store_true")
    arguments = parser.parse_args()
    out = arguments.out
    for algorithms, tasks, seeds in [] if arguments.tables_only else BENCHMARKS:
        flags = "--env", tasks, "--num-seeds", seeds, "--out", out, *FLAGS.split()
        jaxrl("benchmark", algorithms, *flags)
    write_tables("brax", out)
    write_tables("playground", out, "--reference", PUBLISHED)
    legged = [out / task.replace(":", "-") for task in LEGGED.split(",")]
    jaxrl("compare", *legged, "--x", "seconds", "--out", PAGE.with_name("curves.png"))
