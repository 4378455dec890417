import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from wandb.proto.wandb_internal_pb2 import Record

import jaxrl
from jaxrl.runs.logs.wandb import WandbLog
from jaxrl.runs.storage.folder import RunFolder
from tests.probes import UNIT, small
from tests.runs.tools import logged_rows, tensorboard_scalars, train


class Reporter(jaxrl.Environment):
    """Lasts 4 steps of 1, 2, 3, 4; the last pays the action, and succeeds if that is positive."""

    spec = jaxrl.EnvSpec(UNIT, UNIT, 4)

    def reset(self, key, params):
        return 0, jnp.zeros(1)

    def step(self, time, action, key, params):
        info = {
            "time": time + 1,
            "is_success": action[0] > 0,
            "<b>": {"$x$": 2},
            "map": jnp.ones(3),
        }
        reward = jnp.where(time == 3, jnp.sign(action[0]), 0)
        return time + 1, jaxrl.TimeStep(jnp.zeros(1), reward, info=info)


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    rows, out = [], tmp_path_factory.mktemp("run")
    settings = {"num_seeds": 2, "log_every": 160, "steps": 320, "eval_every": 0}
    return train(small("ppo"), Reporter(), out=out, callback=rows.append, **settings), rows


@pytest.mark.slow
def test_the_environments_scalars_are_logged_with_their_known_values(logged):
    metrics = logged[0].metrics
    known = {"info/time": 2.5, "final_info/time": 4, "info/<b>/$x$": 2, "episode_length": 4}
    known |= {"episode_return_min": -1, "episode_return_max": 1, "episodes": 40}
    assert {name: np.unique(metrics[name]).item() for name in known} == known
    assert "info/map" not in metrics
    for prefix, returns in (("", "episode_return"), ("eval_", "eval_return")):
        expected = (metrics[returns] + 1) / 2
        np.testing.assert_allclose(metrics[f"{prefix}success_rate"], expected, rtol=1e-6)


@pytest.mark.slow
def test_sampling_differs_from_the_noise_free_policy(logged):
    run = logged[0]
    assert (np.ptp(run.evaluate(50), axis=1) == 0).all()
    score = run.score(50, explore=True)
    assert 0 < score["success_rate"] < 1
    assert score["mean_return"] == pytest.approx(2 * score["success_rate"] - 1, abs=1e-6)


@pytest.mark.slow
def test_a_repeated_action_reports_its_last_step():
    run = train(small("ppo"), Reporter(), steps=16, eval_every=0, **{"env.action_repeat": 2})
    assert (run.metrics["info/time"], run.metrics["final_info/time"]) == (3, 4)


@pytest.mark.slow
def test_tensorboard_and_the_callback_get_what_the_file_has(logged):
    run, from_callback = logged
    rows = logged_rows(run.path, without=())
    assert [{k: v if v == v else None for k, v in row.items()} for row in from_callback] == rows
    for seed in run.seeds:
        assert tensorboard_scalars(run.path, seed) == [
            (row["steps"], name, np.float32(value))
            for row in rows
            for name, value in row.items()
            if row["seed"] == seed and name not in ("seed", "steps") and value is not None
        ]
    assert {"actor_loss", "critic_loss", "entropy", "kl", "clip_fraction"} < rows[0].keys()


def wandb_records(file):
    """The file is a LevelDB log: after a header, records with 7 bytes of their own in front."""
    data, records = file.read_bytes()[7:], []
    assert len(data) < 32_000, "records span blocks"
    while data:
        end = 7 + int.from_bytes(data[4:6], "little")
        records.append(Record.FromString(data[7:end]))
        data = data[end:]
    return records


def wandb_history(file):
    return [
        {
            item.key or item.nested_key[0]: json.loads(item.value_json)
            for item in record.history.item
        }
        for record in wandb_records(file)
        if record.HasField("history")
    ]


@pytest.mark.slow
def test_weights_and_biases_gets_every_row_once_offline_also_after_a_resume(tmp_path):
    homes = {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")}
    offline = os.environ | homes | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    code = (
        "import jaxrl;"
        "jaxrl.train('ddpg', 'Pendulum-v1', preset=False, steps=40, log_every=20, eval_every=0,"
        "num_seeds=2, hidden=4, warmup_steps=9, out='run', wandb_project='trial');"
        "jaxrl.resume('run', steps=60)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=offline, check=True)
    first, second = sorted((tmp_path / "run" / "wandb").glob("offline-run-*/*-1.wandb"))
    assert first.name == second.name
    expected = [(x["steps"], x["critic_loss"]) for x in logged_rows(tmp_path / "run")[1::2]]
    history = wandb_history(first) + wandb_history(second)
    assert [(x["_step"], x["critic_loss"]) for x in history] == expected
    # Without this mark, `wandb sync` starts the run's history afresh.
    assert next(x.run for x in wandb_records(second) if x.HasField("run")).resume


@pytest.mark.slow
def test_online_gets_the_rows_of_an_offline_part_that_was_never_synced(
    logged, tmp_path, monkeypatch
):
    run, rows = logged
    folder = RunFolder(shutil.copytree(run.path, tmp_path / "run"))
    folder.wandb_note.parent.mkdir()
    folder.wandb_note.write_text('{"0": 321, "1": 321}')
    sent = []
    online = SimpleNamespace(offline=False, step=0, log=lambda _, step, commit: sent.append(step))
    fake = mock.Mock(**{"init.return_value": online})
    monkeypatch.setitem(sys.modules, "wandb", fake)
    WandbLog(folder.read_config(None), folder, rows)
    assert sent == [160, 160, 320, 320]


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(jaxrl.InputError, match=r"pip install '\.\[wandb\]'"):
        train("ddpg", wandb_project="trial")


def test_the_first_row_is_the_evaluation_of_the_untrained_policy(tmp_path):
    agent = small("ppo", learning_rate=0.05, normalize_obs=False)
    run = train(agent, steps=32, eval_every=16, log_every=16, out=tmp_path)
    untrained = train(agent.replace(learning_rate=1e-30), steps=32, eval_every=0, log_every=16)
    assert run.metrics["steps"].tolist() == [[0, 16, 32]]
    assert untrained.metrics["steps"].tolist() == [[16, 32]]
    first, _, last = run.metrics["eval_return"][0]
    assert first == pytest.approx(untrained.summary["eval_return"][0], rel=1e-3)
    assert first != pytest.approx(last, rel=1e-3)
    assert run.plot().axes[0].lines[1].get_xdata()[0] == 0
