"""Long runs of the `jaxrl` command, kept in folders so that a benchmark can be split up."""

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


def as_flags(settings):
    return [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]


def describe_scores(scores, form):
    """Their mean, and then each seed's."""
    return f"{statistics.fmean(scores):{form}} ({', '.join(f'{x:{form}}' for x in scores)})"
