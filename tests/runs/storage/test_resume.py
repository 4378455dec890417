import json
import resource
import shutil
from pathlib import Path

import flax.linen as nn
import numpy as np
import pytest

import jaxrl
from jaxrl.runs.storage.checkpoint import Checkpoint, write
from jaxrl.runs.storage.folder import RunFolder
from tests.probes import counter, flat, small
from tests.runs.tools import (
    StopHereError,
    assert_same_run,
    contents,
    logged_rows,
    resume,
    saved_arrays,
    saved_steps,
    stop_at,
    train,
)

# Every part that has a state: OU noise, normalisers, a schedule, and a replay that wraps.
AGENT = small(
    "td3",
    noise="ou",
    normalize_obs=True,
    normalize_reward=True,
    learning_rate_decay="linear",
    schedule_steps=400,
    replay_size=128,
)
# Checkpoints fall between the rows.
SETTINGS = {
    "num_seeds": 2,
    "num_envs": 2,
    "log_every": 40,
    "eval_every": 80,
    "checkpoint_every": 110,
    "env.max_episode_steps": 15,
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(AGENT, out=tmp_path_factory.mktemp("whole"), **SETTINGS).path


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "copy")


@pytest.mark.slow
def test_the_last_few_checkpoints_stay(whole):
    assert sorted(path.name for path in (whole / "checkpoints").iterdir()) == ["220", "330", "400"]
    assert not [path for path, data in contents(whole).items() if data.startswith(b"\x80\x04")]


@pytest.mark.slow
def test_five_stops_change_nothing(whole, tmp_path):
    with pytest.raises(StopHereError):
        train(AGENT, out=tmp_path, callback=stop_at(40), **SETTINGS)
    for steps in (80, 200, 280, 400):
        with pytest.raises(StopHereError):
            resume(tmp_path, callback=stop_at(steps))
        assert saved_steps(tmp_path)[-1] == steps
        assert not (tmp_path / "summary.json").exists()
        assert jaxrl.load(tmp_path).summary["finished"] == (steps == 400)
    run = resume(tmp_path)
    assert_same_run(tmp_path, whole)
    assert (tmp_path / "config.json").read_text() == (whole / "config.json").read_text()
    np.testing.assert_equal(run.metrics["eval_return"], jaxrl.load(whole).metrics["eval_return"])
    assert (np.diff(run.metrics["seconds"]) > 0).all()


def test_an_extended_run_equals_one_that_was_long_from_the_start(whole, tmp_path):
    train(AGENT, out=tmp_path, **SETTINGS | {"steps": 160})
    assert resume(tmp_path, steps="400").summary["steps"] == 400
    assert_same_run(tmp_path, whole)
    assert json.loads((tmp_path / "manifest.json").read_text())["changes"] == [
        {"at_steps": 160, "from": {"steps": 160}, "to": {"steps": 400}}
    ]


def test_a_finished_run_stays_as_it_is(copy):
    before = contents(copy)
    assert resume(copy).summary["steps"] == 400
    assert contents(copy) == before


def test_a_changed_setting_takes_effect(copy):
    before = jaxrl.load(copy).agent_state.actor.params
    run = resume(copy, steps=440, schedule_steps=800, learning_rate=1e-30)
    np.testing.assert_array_equal(flat(run.agent_state.actor.params), flat(before))
    assert jaxrl.load(copy).agent.learning_rate == 1e-30


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"steps": 800}, "decays to 0 at step 400; .* schedule_steps=800"),
        ({"steps": 100}, "has taken 400 already"),
        ({"hidden": "8"}, "hidden cannot change"),
        ({"activation": "tanh"}, "activation cannot change"),
        ({"num_seeds": 3}, "num_seeds cannot change"),
        ({"env.gravity": 1}, "env.gravity cannot change"),
        ({"replay_size": 256}, "leave replay_size as it was"),
        ({"eval_episodes": 1000}, "has ended, so a new eval_episodes would do nothing"),
        ({"gama": 0.5}, "did you mean gamma"),
    ],
)
def test_a_change_that_cannot_work_is_refused_and_touches_nothing(copy, settings, message):
    before = contents(copy)
    with pytest.raises(jaxrl.InputError, match=message):
        resume(copy, **settings)
    assert contents(copy) == before


def largest_file(checkpoint, store="arrays"):
    return max((checkpoint / store).rglob("d/*"), key=lambda path: path.stat().st_size)


def flip_a_bit(checkpoint, store="arrays"):
    data = bytearray(largest_file(checkpoint, store).read_bytes())
    data[len(data) // 2] ^= 1
    largest_file(checkpoint, store).write_bytes(data)


def change_a_digit(checkpoint):
    index = checkpoint / "checkpoint.json"
    index.write_text(index.read_text().replace('"logged_steps": 400', '"logged_steps": 100'))


DAMAGE = {
    "digit": change_a_digit,
    "bit": flip_a_bit,
    "cut": lambda checkpoint: largest_file(checkpoint).write_bytes(b""),
    "index": lambda checkpoint: (checkpoint / "checkpoint.json").write_text('{"stand'),
    "gone": lambda checkpoint: shutil.rmtree(checkpoint / "arrays"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(copy, damage):
    DAMAGE[damage](copy / "checkpoints" / "400")
    with pytest.warns(UserWarning, match="400 is damaged.* step 330"):
        run = jaxrl.load(copy)
    assert (run.summary["steps"], run.metrics["steps"][0, -1]) == (330, 320)


def test_a_damaged_line_of_the_log_costs_that_line_only(copy):
    (copy / "metrics.jsonl").write_bytes(b"\0" * 9 + (copy / "metrics.jsonl").read_bytes())
    with pytest.warns(UserWarning, match="1 damaged line.*from line 1"):
        assert np.isnan(jaxrl.load(copy).metrics["updates"]).sum() == 1


def test_a_kill_while_a_step_is_saved_again_leaves_a_checkpoint(copy, monkeypatch):
    path, arrays, rename = copy / "checkpoints" / "400", saved_arrays(copy), Path.rename
    standing, seen = Checkpoint(path).progress, []

    def watched(*arguments):
        renamed = rename(*arguments)
        seen.append(jaxrl.load(copy).summary["steps"])
        return renamed

    monkeypatch.setattr(Path, "rename", watched)
    write(path, arrays, standing)
    assert set(seen) == {400}
    assert saved_steps(copy) == [220, 330, 400]


def test_a_resume_mends_what_a_power_cut_leaves(whole, copy):
    flip_a_bit(copy / "checkpoints" / "400", "memory")
    (copy / "checkpoints" / "440.partial").mkdir()
    with (copy / "metrics.jsonl").open("ab") as file:
        file.write(b'{"seed": 0, "ste\0\0\n\0\0')
    with pytest.warns(UserWarning, match="400 is damaged"):
        resume(copy)
    assert_same_run(copy, whole)
    names = sorted(path.name for path in (copy / "checkpoints").iterdir())
    assert names == ["220", "330", "400", "400.damaged-1"]


def test_a_run_starts_over_only_if_it_is_unfinished_and_has_no_checkpoint(whole, copy):
    for checkpoint in (copy / "checkpoints").iterdir():
        DAMAGE["index"](checkpoint)
    with pytest.raises(jaxrl.InputError, match="no other is whole"):
        resume(copy)
    shutil.rmtree(copy / "checkpoints")
    with pytest.raises(jaxrl.InputError, match="lost its checkpoints"):
        resume(copy)
    (copy / "summary.json").unlink()
    with pytest.warns(UserWarning, match="starts again from step 0"):
        resume(copy)
    assert_same_run(copy, whole)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_checkpoint_that_cannot_be_written_ends_the_run_and_spares_the_last(whole, copy, caplog):
    shutil.rmtree(copy / "checkpoints" / "400")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit_files(row):
        if row["steps"] == 400:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, usual[1]))

    try:
        with pytest.raises(jaxrl.RunError, match=r"a checkpoint .*File too large.*jaxrl resume"):
            resume(copy, callback=limit_files)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert "Traceback" not in caplog.text
    # orbax's other writes go on after one has failed, and may bring the partial folder back.
    assert {path.name for path in copy.glob("checkpoints/*")} - {"400.partial"} == {"220", "330"}
    resume(copy)
    assert not list(copy.glob("checkpoints/*.partial"))
    assert_same_run(copy, whole)


def test_a_failed_checkpoint_gives_its_space_back(tmp_path, monkeypatch):
    def write_some(path, *_, **__):
        path.write_text("some")
        raise OSError("no space")

    monkeypatch.setattr("jaxrl.runs.storage.checkpoint.write_store", write_some)
    with pytest.raises(OSError, match="no space"):
        write(tmp_path / "400", {"weights": np.ones((1, 2))}, None)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_named(copy):
    shutil.rmtree(copy / "checkpoints" / "400")

    def fill_disk(row):
        (copy / "metrics.jsonl").unlink()
        (copy / "metrics.jsonl").symlink_to("/dev/full")

    with pytest.raises(jaxrl.RunError, match=r"the logs .* the disk is full"):
        resume(copy, callback=fill_disk)
    assert saved_steps(copy) == [220, 330]


def test_a_kill_while_the_folder_is_made_leaves_it_free(whole, tmp_path):
    shutil.copy(whole / "manifest.json", tmp_path)
    RunFolder(tmp_path).check_free()
    (tmp_path / "manifest.json").write_text('{"name": "my app"}')
    with pytest.raises(jaxrl.InputError, match="already holds"):
        RunFolder(tmp_path).check_free()


def test_a_bucket_is_not_taken_for_a_local_folder():
    with pytest.raises(jaxrl.InputError, match="is a URL"):
        train(AGENT, out="gs://bucket/run")


def test_a_replay_that_was_left_out_is_warmed_up_again(tmp_path):
    train(AGENT, out=tmp_path, **SETTINGS | {"steps": 160, "checkpoint_replay": False})
    assert not [name for name in saved_arrays(tmp_path) if "memory" in name]
    with pytest.warns(UserWarning, match="no replay"):
        resume(tmp_path, steps=240)
    updates = [row["updates"] for row in logged_rows(tmp_path) if row["seed"] == 0]
    assert updates == [0, 4, 20, 20, 20, 4, 20]


@pytest.mark.slow
def test_a_run_with_own_parts_resumes_when_they_are_handed_in(tmp_path):
    agent, env = small("ddpg", actor=nn.Dense(1)), counter()
    train(agent, env, out=tmp_path, steps=60)
    with pytest.raises(jaxrl.InputError, match="your own actor"):
        resume(tmp_path)
    with pytest.raises(jaxrl.InputError, match="your own environment"):
        resume(tmp_path, agent=agent)
    with pytest.raises(jaxrl.InputError, match="max_episode_steps=100"):
        resume(tmp_path, agent=agent, env=counter(limit=7))
    run = resume(tmp_path, agent=jaxrl.DDPG(actor=nn.Dense(1)), env=env, steps=90)
    assert (run.metrics["episodes"].sum(), run.metrics["updates"].sum()) == (30, 90 - 32)
