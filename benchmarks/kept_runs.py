"""Long runs of the `jaxrl` command, kept in folders so that a benchmark can be split up."""

import os
import statistics
import subprocess
import sys

import jaxrl

# The presets were tuned on seeds below this one.
FIRST_SEED = 100


def train_or_resume(folder, *arguments):
    """A run that is in the folder already is resumed, or only opened."""
    start = ["train", *arguments, "--out"]
    if not (folder / "summary.json").exists():
        action = ["resume"] if (folder / "config.json").exists() else start
        command = [sys.executable, "-m", "jaxrl", *action, folder]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return jaxrl.load(folder)


def train_on_one_core(folder, *arguments):
    """The run, and the core's seconds from the start of its processes to their end.

    Those are what the run takes on a quiet machine, and a busy one changes them little.
    """
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [max(cores)])
    before = os.times()
    try:
        run = train_or_resume(folder, *arguments)
    finally:
        os.sched_setaffinity(0, cores)
    after = os.times()
    clock = folder.with_name(f"{folder.name}.seconds")
    seconds = float(clock.read_text()) if clock.exists() else 0.0
    seconds += after.children_user - before.children_user
    seconds += after.children_system - before.children_system
    clock.write_text(str(seconds))
    return run, seconds


def as_flags(settings):
    return [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]


def describe_scores(scores, form):
    """Their mean, and then each seed's."""
    return f"{statistics.fmean(scores):{form}} ({', '.join(f'{x:{form}}' for x in scores)})"
