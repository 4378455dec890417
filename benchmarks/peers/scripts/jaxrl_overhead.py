"""Times a whole `jaxrl.train` call, less compilation, and the part of it spent on training."""

import resource
import sys
import time

from common import read_job, write_result

import jaxrl
from jaxrl.runs.storage import checkpoint

saves, write = [], checkpoint.write


def timed_write(*arguments):
    began = time.perf_counter()
    write(*arguments)
    saves.append(time.perf_counter() - began)


checkpoint.write = timed_write
job, train = read_job(), jaxrl.train
if job["env"].startswith("brax:"):
    jaxrl.make_env(job["env"])  # Brax's import is no cost of logging.
began = time.perf_counter()
summary = train(**job).summary
seconds = time.perf_counter() - began - summary["compile_seconds"]
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
write_result(
    ["jaxrl", "jax", "orbax-checkpoint"],
    seconds=seconds,
    train_seconds=summary["train_seconds"],
    # The last save is waited for, and so is among the pauses.
    save_seconds=sum(saves[:-1]),
    peak_bytes=peak if sys.platform == "darwin" else peak * 1024,
)
