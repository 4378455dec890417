"""Runs `jaxrl control` on fresh seeds, prints each plant's table, and checks what it should show.

Results are kept in --out. The times count only on a quiet machine.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.kept_runs import FIRST_SEED
from benchmarks.peers.workers import hardware
from jaxrl.envs.tasks.plants.built_in import PLANTS

SEEDS = range(FIRST_SEED, FIRST_SEED + 3)


def controllers_of(plant, seed, out):
    folder = out / f"{plant}-{seed}"
    if not (folder / "table.json").exists():
        began, options = time.monotonic(), ["--seed", str(seed), "--out", folder]
        command = [sys.executable, "-m", "jaxrl", "control", plant, *options]
        subprocess.run(command, check=True, stdout=sys.stderr)
        print(f"{plant}, seed {seed}: {time.monotonic() - began:.0f} s")
    return json.loads((folder / "table.json").read_text())["controllers"]


def row(name, seeds):
    def mean(values, factor=1):
        return "" if None in values else f"{factor * np.mean(values):.1f}"

    own = [each[name] for each in seeds]
    cells = [", ".join(f"{100 * each['safe_rate']['clean']:.1f}" for each in own)]
    cells += [mean([each["safe_rate"][x] for each in own], 100) for x in ("noise", "attack")]
    cells += [mean([each["energy"]["clean"] for each in own]), mean([x["lipschitz"] for x in own])]
    return f"| {name} | {' | '.join(cells)} |"


def claims(controllers):
    safe = {name: each["safe_rate"]["clean"] for name, each in controllers.items()}
    experts = [safe["expert 1"], safe["expert 2"]]
    direct, robust = controllers["direct student"], controllers["robust student"]
    return {
        "experts are 75% to 92% safe": all(0.75 <= rate <= 0.92 for rate in experts),
        "switching >= best expert": safe["switching"] >= max(experts),
        "mixing >= switching": safe["mixing"] >= safe["switching"],
        "students >= 97% safe": min(safe["direct student"], safe["robust student"]) >= 0.97,
        "robust has the smaller Lipschitz bound": robust["lipschitz"] < direct["lipschitz"],
    } | {
        f"robust >= direct under {name}": robust["safe_rate"][name] >= direct["safe_rate"][name]
        for name in ("noise", "attack")
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plants", nargs="+", choices=PLANTS, default=list(PLANTS))
    parser.add_argument("--out", type=Path, default=Path("runs/control"))
    arguments = parser.parse_args()
    print(hardware())
    for plant in arguments.plants:
        seeds = [controllers_of(plant, seed, arguments.out) for seed in SEEDS]
        print(f"\n| {plant} | S by seed | S, noise | S, attack | E | L |\n|---{'|--:' * 5}|")
        print(*(row(name, seeds) for name in seeds[0]), sep="\n")
        held = [*map(claims, seeds)]
        for claim in held[0]:
            print(f"{claim}: {sum(each[claim] for each in held)} of {len(held)} seeds")


if __name__ == "__main__":
    main()
