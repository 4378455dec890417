"""Times a training process from outside, from its start, by the rows that it logs."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.kept_runs import as_flags
from benchmarks.peers.workers import ROOT, with_cache_in

LOG = Path("run", "metrics.jsonl")
POLL_SECONDS = 0.01


def train_command(algorithm, env, **settings):
    """The `jaxrl` command, as a user types it."""
    start = [sys.executable, "-m", "jaxrl", "train", algorithm, "--env", env]
    return [*start, *as_flags(settings), "--out", str(LOG.parent)]


@contextlib.contextmanager
def timed_rows(command, *, limit=float("inf"), cache=None, source=ROOT):
    """Gives the rows, each with its `clock`, until `limit` seconds. The cache is cold by default.

    The clock leaves out what a row reports as `paused`.
    """

    def rows():
        seen, paused = 0, 0.0
        while time.perf_counter() - began - paused < limit:
            status = process.poll()
            lines = log.read_text().split("\n")[:-1] if log.exists() else []
            for row in map(json.loads, lines[seen:]):
                paused = row.get("paused", 0.0)
                yield row | {"clock": time.perf_counter() - began - paused}
            seen = len(lines)
            if status:
                raise RuntimeError(f"{command} failed:\n{errors.read_text()[-3000:]}")
            if status == 0:
                return
            time.sleep(POLL_SECONDS)

    with tempfile.TemporaryDirectory() as scratch:
        log, errors = Path(scratch, LOG), Path(scratch, "errors")
        variables, began = with_cache_in(cache or scratch, source), time.perf_counter()
        with (
            errors.open("w") as file,
            subprocess.Popen(
                command, cwd=scratch, env=variables, stdout=file, stderr=file
            ) as process,
        ):
            try:
                yield rows()
            finally:
                process.kill()
