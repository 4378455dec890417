"""Short runs, and what their folders hold."""

import json

import numpy as np
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import jaxrl
from jaxrl.runs.storage.checkpoint import oldest_first, read_newest
from jaxrl.runs.storage.folder import RunFolder

TIMES = ("seconds", "steps_per_second")


class StopHereError(Exception):
    pass


def train(agent, env="Pendulum-v1", **settings):
    usual = {"steps": 400, "progress": False, "eval_episodes": 3, "devices": 1}
    return jaxrl.train(agent, env, **usual | settings)


def resume(path, **settings):
    return jaxrl.resume(path, progress=False, **settings)


def stop_at(steps):
    def callback(row):
        if row["steps"] >= steps:
            raise StopHereError

    return callback


def saved_steps(path):
    return [int(each.name) for each in oldest_first(RunFolder(path))]


def saved_arrays(path):
    return read_newest(RunFolder(path), lambda newest: newest.read(newest.shapes))


def logged_rows(path, without=TIMES):
    rows = map(json.loads, (path / "metrics.jsonl").read_text().splitlines())
    return [{name: row[name] for name in row if name not in without} for row in rows]


def tensorboard_scalars(path, seed):
    """(step, tag, value), as TensorBoard's own reader finds them."""
    return [
        (event.step, value.tag, value.simple_value)
        for file in sorted((path / "tensorboard" / f"seed_{seed}").iterdir())
        for event in LegacyEventFileLoader(str(file)).Load()
        for value in event.summary.value
    ]


def assert_same_run(path, expected):
    """Every stored array, bit for bit, and all logs and scores, times aside."""
    arrays, wanted = saved_arrays(path), saved_arrays(expected)
    assert list(arrays) == list(wanted)
    assert [name for name in wanted if arrays[name].tobytes() != wanted[name].tobytes()] == []
    assert logged_rows(path) == logged_rows(expected)
    summary, whole = (json.loads((each / "summary.json").read_text()) for each in (path, expected))
    assert {
        name for name in whole if summary[name] != whole[name] and "second" not in name
    } == set()
    for seed in whole["seeds"]:
        shown = [tensorboard_scalars(each, seed) for each in (path, expected)]
        np.testing.assert_equal(*([x for x in each if x[1] not in TIMES] for each in shown))


def contents(path):
    return {each: each.read_bytes() for each in path.rglob("*") if each.is_file()}
