"""Writes the robots' tables and curves of docs/results.md, by `jaxrl benchmark` and `compare`.

It takes two to three hours of one core. Runs are kept in --out, which several processes may share.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from jaxrl.envs.suites import SUITES

PAGE = Path(__file__).parents[1] / "docs/results.md"
PUBLISHED = Path(__file__).with_name("published.toml")
LEGGED = "brax:ant,brax:halfcheetah,brax:hopper,brax:humanoid,brax:walker2d"
WITH_SAC = "playground:ReacherHard,playground:WalkerRun,playground:WalkerWalk"
# The humanoids need an accelerator.
CONTROL = ",".join(task for task in SUITES["dm_control"] if "Humanoid" not in task)
BENCHMARKS = [("ppo", f"brax,{CONTROL}"), ("td3,ddpg,sac", LEGGED), ("sac", WITH_SAC)]
# One seed a run, so that the seconds are a seed's.
FLAGS = (
    "--seed 200 --num-seeds 3 --seeds-per-run 1 --set checkpoint_replay=false "
    "--set keep_checkpoints=1"
)


def jaxrl(*arguments):
    subprocess.run([sys.executable, "-m", "jaxrl", *arguments], check=True, stdout=sys.stderr)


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
    out = parser.parse_args().out
    for algorithms, tasks in BENCHMARKS:
        jaxrl("benchmark", algorithms, "--env", tasks, "--out", out, *FLAGS.split())
    write_tables("brax", out)
    write_tables("playground", out, "--reference", PUBLISHED)
    legged = [out / task.replace(":", "-") for task in LEGGED.split(",")]
    jaxrl("compare", *legged, "--x", "seconds", "--out", PAGE.with_name("curves.png"))
