"""Races the `jaxrl` command and its peers to a score, from process start, with a cold cache."""

import argparse
import json
import math
import statistics
import sys

from benchmarks.kept_runs import FIRST_SEED
from benchmarks.peers.workers import SCRIPTS, print_machine, python_for
from benchmarks.speed.races import RACES
from benchmarks.speed.stopwatch import timed_rows, train_command
from jaxrl.runs.config.presets import all_presets

SEEDS = range(FIRST_SEED, FIRST_SEED + 3)
# A peer is stopped at so many times our median.
PATIENCE = 10


def run(race, name, seed, limit=math.inf):
    """The `seconds` to the score, infinite if it is not reached, and the `curve` so far."""
    if name == "jaxrl":
        quick = f"{race.env},quick"
        preset = quick if quick in all_presets()[race.algorithm] else True
        settings = {"seed": seed, "eval_every": race.eval_every, "preset": preset}
        command = train_command(race.algorithm, race.env, **settings)
    else:
        library, settings = race.peers[name]
        script = SCRIPTS / f"{'sb3' if library == 'sbx' else library}_race.py"
        job = settings | {"library": library, "env": race.env, "seed": seed}
        command = [python_for(library), script, json.dumps(job)]
    curve, seconds = [], math.inf
    with timed_rows(command, limit=limit) as rows:
        for row in (row for row in rows if row.get("eval_return") is not None):
            curve.append((row["clock"], row["eval_return"]))
            if row["eval_return"] >= race.score:
                seconds = row["clock"]
                break
    result = {"seconds": seconds, "curve": curve}
    print(f"{race.env}, {name}, seed {seed}: {describe(result)}", file=sys.stderr)
    return result


def measure_race(race, patience=PATIENCE):
    for library, _ in race.peers.values():
        python_for(library)
    runs = {"jaxrl": [run(race, "jaxrl", seed) for seed in SEEDS]}
    ours = median_seconds(runs["jaxrl"])
    if math.isinf(ours):
        ours = max(result["curve"][-1][0] for result in runs["jaxrl"])
    peers, limit = list(race.peers), patience * ours
    # The first seed is the trial. A shorter one would end while the peers are still compiling.
    trials = {name: run(race, name, SEEDS[0], limit) for name in peers}
    if race.is_long:
        peers = [min(peers, key=lambda x: (trials[x]["seconds"], -best_score(trials[x])))]
    for name in peers:
        runs[name] = [trials.pop(name)]
        for seed in SEEDS[1:]:
            # Two failures of three settle the median.
            if sum(math.isinf(result["seconds"]) for result in runs[name]) < 2:
                runs[name].append(run(race, name, seed, limit))
    return {"runs": runs, "trials": trials, "limit": limit}


def measure(races, patience, libraries=None):
    def with_chosen_peers(race):
        peers = {name: x for name, x in race.peers.items() if not libraries or x[0] in libraries}
        return race._replace(peers=peers)

    return {name: measure_race(with_chosen_peers(RACES[name]), patience) for name in races}


def median_seconds(runs):
    return statistics.median(result["seconds"] for result in runs)


def best_score(result):
    return max((score for _, score in result["curve"]), default=-math.inf)


def describe(result):
    if math.isfinite(result["seconds"]):
        return f"{result['seconds']:.1f}"
    return f"not reached (best {best_score(result):,.0f})" if result["curve"] else "no score yet"


def report(results):
    print("| Task | Library | Median s | Seeds | jaxrl's speed-up |\n|---|---|--:|---|--:|")
    for task, race in results.items():
        ours = median_seconds(race["runs"]["jaxrl"])
        for name, runs in race["runs"].items():
            seconds = median_seconds(runs)
            median, ratio = f"{seconds:.1f}", f"{seconds / ours:.2f}×"
            if math.isinf(seconds):
                median, ratio = f"over {race['limit']:.0f}", f"over {race['limit'] / ours:.1f}×"
            if math.isinf(ours):
                median, ratio = "not reached" if name == "jaxrl" else median, ""
            seeds, ratio = ", ".join(map(describe, runs)), "" if name == "jaxrl" else ratio
            print(f"| {task} ({RACES[task].score:,}) | {name} | {median} | {seeds} | {ratio} |")
    for task, race in results.items():
        if trials := [f"{name}: {describe(trial)}" for name, trial in race["trials"].items()]:
            print(f"\nLeft out of {task} after one seed. {'; '.join(trials)}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=RACES, default=list(RACES))
    parser.add_argument("--patience", type=float, default=PATIENCE, help="in multiples of our time")
    parser.add_argument("--peers", nargs="+", choices=["brax", "rejax", "sb3", "sbx"])
    asked = parser.parse_args()
    report(measure(asked.tasks, asked.patience, asked.peers))
    print_machine()
