"""Races PQN's preset and DQN's to a score of 20 on MinAtar's Breakout, with a cold cache."""

import itertools

from benchmarks.peers.workers import hardware
from benchmarks.speed.races import Race
from benchmarks.speed.time_to_score import SEEDS, describe, median_seconds, run

ENV = "gymnax:Breakout-MinAtar"
SCORE = 20
# Each is evaluated about as often by the clock.
EVAL_EVERY = {"pqn": 65_536, "dqn": 16_384}

if __name__ == "__main__":
    results = {algorithm: [] for algorithm in EVAL_EVERY}
    for seed, algorithm in itertools.product(SEEDS, EVAL_EVERY):
        race = Race(ENV, SCORE, algorithm, EVAL_EVERY[algorithm], peers={})
        results[algorithm].append(run(race, "jaxrl", seed))
    print("| Agent | Median s | Seeds |\n|---|--:|---|")
    for algorithm, runs in results.items():
        print(f"| {algorithm} | {median_seconds(runs):.1f} | {', '.join(map(describe, runs))} |")
    print(f"\nHardware: {hardware()}")
