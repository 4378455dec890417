"""Kills runs with SIGKILL, resumes them, and compares each with an uninterrupted run.

A task's first kill comes while it compiles, and the others at a uniformly random time of its
training. Every second one then waits for a save to begin.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from jaxrl.runs.storage.checkpoint import oldest_first, read_newest
from jaxrl.runs.storage.folder import RunFolder

TASKS = {
    "td3/Pendulum-v1": "--steps 6000 --set checkpoint_every=850 --set replay_size=3000",
    "ppo/CartPole-v1": "--steps 102400 --set checkpoint_every=11000",
    "ddpg/MountainCarContinuous-v0": "--steps 48000 --set checkpoint_every=5000",
    "ppo/brax:inverted_pendulum": "--steps 102400 --set checkpoint_every=11000",
}
TIMES = ("seconds", "steps_per_second")


def launch(*arguments):
    command = [sys.executable, "-m", "jaxrl", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def start(task, folder):
    algorithm, env = task.split("/")
    flags = [*TASKS[task].split(), "--num-seeds", 2, "--out", folder]
    child = launch("train", algorithm, "--env", env, *flags)
    wait_until(child, (folder / "config.json").exists)
    return child


def wait_until(child, condition):
    while child.poll() is None and not condition():
        time.sleep(0.002)


def is_saving(folder):
    return any(folder.glob("checkpoints/*.partial"))


def outcome(folder):
    """The last checkpoint's bytes, and the logs without their times."""
    arrays = read_newest(RunFolder(folder), lambda last: last.read(last.shapes))
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return (
        {name: array.tobytes() for name, array in arrays.items()},
        [{name: row[name] for name in row if name not in TIMES} for row in rows],
    )


def run_whole(task, folder):
    """Returns the seconds that its training took."""
    if start(task, folder).wait():
        sys.exit(f"{task} failed without a kill")
    return json.loads((folder / "summary.json").read_text())["wall_seconds"]


def kill_once(task, folder, seconds, number):
    """Says whether the kill came before the run had ended by itself."""
    child = start(task, folder)
    if number:
        wait_until(child, (folder / "metrics.jsonl").exists)
        time.sleep(random.uniform(0, seconds))
    if number % 2:
        wait_until(child, lambda: is_saving(folder))
        time.sleep(random.uniform(0, 0.05))
    child.kill()
    return child.wait() != 0 and not (folder / "summary.json").exists()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--kills", type=int, default=6, help="kills per task")
    arguments, lost = parser.parse_args(), 0
    print("| Task | Kills | During a save | Before any checkpoint | Identical |")
    print("|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{scratch}/compiled")
        for task in arguments.tasks:
            whole = Path(tempfile.mkdtemp(dir=scratch))
            seconds = run_whole(task, whole)
            kills = saving = early = equal = 0
            while kills < arguments.kills:
                folder = Path(tempfile.mkdtemp(dir=scratch))
                if not kill_once(task, folder, seconds, kills):
                    continue
                kills, saving = kills + 1, saving + is_saving(folder)
                early += not oldest_first(RunFolder(folder))
                equal += launch("resume", folder).wait() == 0 and outcome(folder) == outcome(whole)
            lost += kills - equal
            print(f"| `{task}` | {kills} | {saving} | {early} | {equal} |", flush=True)
    sys.exit(f"{lost} runs differ from the uninterrupted run" if lost else 0)


if __name__ == "__main__":
    main()
