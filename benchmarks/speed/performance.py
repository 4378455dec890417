"""Measures speed, time to score, start-up and scaling, prints their tables, and draws a picture."""

import argparse
import functools
import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.peers.workers import print_machine
from benchmarks.speed import scaling, startup, throughput, time_to_score
from benchmarks.speed.races import RACES

WORKLOADS = ["td3", "td3-replay-1e4", "td3-replay-1e3", "td3-wide", "ppo"]
OURS = "#d1495b"
PEERS = ("#00798c", "#30638e", "#edae49", "#66a182")


def kept(folder, name, measure):
    """A part that the folder holds is not measured again."""
    path = folder / f"{name}.json"
    if not path.exists():
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def draw(races):
    figure = Figure(figsize=(3.1 * len(races), 3.2), layout="constrained")
    for axes, (task, race) in zip(figure.subplots(1, len(races)), races.items(), strict=True):
        for (name, runs), color in zip(race["runs"].items(), (OURS, *PEERS), strict=False):
            for index, curve in enumerate(result["curve"] for result in runs if result["curve"]):
                label = None if index else name
                axes.plot(*zip(*curve, strict=True), ".-", ms=3, lw=1, color=color, label=label)
        axes.axhline(RACES[task].score, color="gray", linestyle=":")
        axes.set(title=task, xlabel="seconds from process start", xlim=(0, None))
        axes.legend(fontsize="small")
    figure.axes[0].set_ylabel("deterministic return")
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs", "performance"))
    folder = parser.parse_args().out
    folder.mkdir(parents=True, exist_ok=True)
    speeds = kept(folder, "speed", functools.partial(throughput.measure, WORKLOADS))
    starts = kept(folder, "startup", startup.measure)
    growth = kept(folder, "scaling", scaling.measure)
    races = {
        task: kept(folder, task, functools.partial(time_to_score.measure_race, race))
        for task, race in RACES.items()
    }
    for part, results in (
        (throughput, speeds),
        (time_to_score, races),
        (startup, starts),
        (scaling, growth),
    ):
        part.report(results)
        print()
    print_machine()
    draw(races).savefig(folder / "performance.png", dpi=90)


if __name__ == "__main__":
    main()
