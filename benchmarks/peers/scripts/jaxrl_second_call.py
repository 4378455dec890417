"""Times `jaxrl.train` to its first step, once and then with one setting changed at a time."""

import time

import jax
from common import read_job, write_result

import jaxrl

job = read_job()
train = jaxrl.train
compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: compilations.append(event.endswith("backend_compile_duration"))
)


def start(changes):
    """The seconds until the first step is logged, and the programs that the whole call compiles."""
    stepped = []

    def stop_after_a_step(row):
        stepped.append(time.perf_counter())
        return not row["steps"]

    compilations.clear()
    settings = job["settings"] | changes | {"log_every": 1, "callback": stop_after_a_step}
    began = time.perf_counter()
    train(job["algorithm"], job["env"], progress=False, **settings)
    return stepped[-1] - began, sum(compilations)


write_result([], calls=[start(changes) for changes in ({}, *job["changes"])])
