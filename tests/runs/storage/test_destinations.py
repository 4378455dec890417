"""Every call that writes a file which the user names."""

import contextlib
import functools
import os
import resource
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import jaxrl
from jaxrl.analysis.plots import goal_map
from jaxrl.analysis.video import recording
from jaxrl.cli.main import main
from jaxrl.control import linear, run_pipeline
from jaxrl.control.pipeline.result import PipelineResult
from jaxrl.export import write_controller
from tests.probes import small
from tests.runs.tools import contents, train

GAIN = linear(np.arange(40) / 7)
# By name: the suffix, and the call on a sweep and a path.
WRITERS = {
    "plot": (".png", lambda sweep, path: jaxrl.plot(sweep.run().path, path)),
    "Run.plot": (".svg", lambda sweep, path: sweep.run().plot(path)),
    "Comparison.save": (".json", lambda sweep, path: jaxrl.compare(sweep.path).save(path)),
    "Sweep.plot": (".png", lambda sweep, path: sweep.plot(path)),
    "Recording.save": (
        ".gif",
        lambda _, path: recording.Recording(bytes(999), ".gif", 1, 0).save(path),
    ),
    "write_controller": (".txt", lambda _, path: write_controller(GAIN, path, format="polar")),
    "save_replay": (".npz", lambda sweep, path: sweep.run().save_replay(path)),
}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    sweep = jaxrl.sweep(
        small("ddpg"),
        "Pendulum-v1",
        grid={"gamma": [0.9, 0.99]},
        steps=40,
        eval_episodes=1,
        devices=1,
        progress=False,
        out=tmp_path_factory.mktemp("sweep"),
    )
    # Loaded once, so that nothing compiles, and is cached, while the disk is full.
    sweep.run = functools.cache(sweep.run)
    return sweep


@contextlib.contextmanager
def full_disk():
    """A write beyond a file's first 100 bytes fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        # An import would leave a cut .pyc file.
        with mock.patch("sys.dont_write_bytecode", True):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_a_failed_write_leaves_the_folder_as_it_was(name, sweep, tmp_path):
    suffix, write = WRITERS[name]
    write(sweep, tmp_path / f"old{suffix}")
    before = contents(tmp_path)
    # A replay file replaces nothing.
    stem = "new" if name == "save_replay" else "old"
    with pytest.raises(Exception, match="File too large") as caught, full_disk():
        write(sweep, tmp_path / f"{stem}{suffix}")
    assert contents(tmp_path) == before
    assert caught.type is jaxrl.RunError


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_urls_and_a_runs_checkpoints_are_refused(name, sweep, tmp_path, monkeypatch):
    suffix, write = WRITERS[name]
    monkeypatch.chdir(tmp_path)
    for url in (f"gs://bucket/file{suffix}", Path(f"s3://bucket/file{suffix}")):
        with pytest.raises(jaxrl.InputError, match="is a URL"):
            write(sweep, url)
    assert not list(tmp_path.iterdir())
    with pytest.raises(jaxrl.InputError, match="checkpoints belongs to the run"):
        write(sweep, sweep.run().path / "checkpoints" / "99" / f"file{suffix}")


@pytest.mark.slow
def test_no_file_of_a_run_or_a_sweep_is_overwritten_even_through_a_link(sweep, tmp_path):
    shutil.copytree(sweep.path, tmp_path / "stored" / "sweep")
    train(small("ddpg"), steps=40, eval_episodes=1, out=tmp_path / "stored" / "run")
    before = contents(tmp_path / "stored")
    assert {"config.json", "curve.png", "ranking.png"} < {path.name for path in before}
    for number, path in enumerate(before):
        (link := tmp_path / f"link-{number}").symlink_to(path)
        for spelling in (path, link):
            with pytest.raises(jaxrl.InputError, match=r"belongs to the (run|sweep)"):
                write_controller(GAIN, spelling, format="polar")
    assert contents(tmp_path / "stored") == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "suffix"),
    [("plot", ".png"), ("render", ".gif"), ("export", ".onnx"), ("replay", ".npz")],
)
def test_the_commands_refuse_before_they_play(
    command, suffix, sweep, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(recording, "record_episode", lambda *_, **__: pytest.fail("it played"))
    Path("file").touch()
    run = sweep.run().path
    for out, cause in {
        f"gs://bucket/out{suffix}": "is a URL",
        f"file/out{suffix}": "is no folder",
        f"{run}/config.json": "belongs to the run",
    }.items():
        assert main([command, str(run), "--out", out]) == 2
        assert cause in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.slow
def test_a_map_of_goals_refuses_before_it_plays(monkeypatch):
    run = train(small("ddpg"), "PointReach-v0", steps=40, eval_episodes=1)
    monkeypatch.setattr(
        goal_map, "rate_seeds", lambda *_, **__: lambda *_: pytest.fail("it played")
    )
    with pytest.raises(jaxrl.InputError, match="is a URL"):
        run.plot_goals("gs://bucket/goals.png")


def test_the_control_pipeline_refuses_a_url_before_it_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "jaxrl.control.pipeline.start.train_experts", lambda *_: pytest.fail("it trained")
    )
    with pytest.raises(jaxrl.InputError, match="is a URL"):
        run_pipeline("vanderpol", out="gs://bucket/control")


def test_the_control_pipeline_does_not_pass_over_a_failed_write(tmp_path):
    result = PipelineResult(None, 0, {}, {"expert 1": GAIN}, {}, {}, None)
    with pytest.raises(jaxrl.RunError, match=r"expert_1\.polar\.txt"), full_disk():
        result.save(tmp_path)


def test_another_programs_manifest_reserves_no_names(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    write_controller(GAIN, tmp_path / "goals" / "gain.txt", format="polar")
    assert (tmp_path / "goals" / "gain.txt").read_text().startswith("40\n1\n")


def test_a_replaced_file_keeps_its_links_and_permissions(tmp_path):
    (file := tmp_path / "file.txt").touch(0o600)
    (link := tmp_path / "link.txt").symlink_to(file)
    write_controller(GAIN, link, format="polar")
    assert file.read_text().startswith("40\n1\n")
    assert file.stat().st_mode & 0o777 == 0o600


def test_a_pipe_or_a_device_is_not_replaced_by_a_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(jaxrl.InputError, match="no regular file"):
        write_controller(GAIN, pipe, format="polar")
    assert pipe.is_fifo()
