"""The command's cache of compiled programs."""

import json
import os
import subprocess
import sys
import zlib

import pytest

from jaxrl.cli import startup

TASK = """
import pathlib, brax.envs, brax.envs.fast
class Mine(brax.envs.fast.Fast):
    def step(self, state, action):
        state = super().step(state, action)
        return state.replace(reward=0 * state.reward + float(pathlib.Path("pay").read_text()))
brax.envs.register_environment("mine", Mine)
"""
LAUNCHER = "import runpy, mine; runpy.run_module('jaxrl', run_name='__main__')"
SETTINGS = ["preset=false", "hidden=2", "update_every=4", "batch_size=4", "env.max_episode_steps=4"]


@pytest.mark.slow
def test_a_run_never_gets_the_program_of_another_environment(tmp_path):
    (tmp_path / "mine.py").write_text(TASK)
    os.utime(tmp_path / "mine.py", (0, 0))
    flags = [word for setting in SETTINGS for word in ("--set", setting)]
    for pay in (1, 25):
        (tmp_path / "pay").write_text(str(pay))
        arguments = [
            "train",
            "ppo",
            "--env",
            "brax:mine",
            "--steps",
            "4",
            "--out",
            str(pay),
            *flags,
        ]
        subprocess.run([sys.executable, "-c", LAUNCHER, *arguments], cwd=tmp_path, check=True)
        summary = json.loads((tmp_path / str(pay) / "summary.json").read_text())
        assert summary["eval_return"] == [4 * pay]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)})
    monkeypatch.setattr(startup.gc, "set_threshold", lambda *_: None)
    (tmp_path / "jaxrl").mkdir()
    return tmp_path / "jaxrl"


# A frame of Zstandard with a raw block of "ab", a last block that repeats "c", and no checksum.
ZSTANDARD = bytes.fromhex("28b52ffd 2005 100000 6162 1b0000 63")


@pytest.mark.parametrize("whole", [zlib.compress(b"program"), ZSTANDARD], ids=["zlib", "zstd"])
def test_entries_that_were_cut_short_are_deleted(whole, folder):
    for start in (1, 2):
        for length in range(len(whole) + 1):
            entry = folder / f"{start}-{length}-cache"
            entry.write_bytes(whole[:length])
            os.utime(entry, (start, start))
        startup.speed_up_process()
    assert [path.read_bytes() for path in folder.glob("*-cache")] == [whole] * 2


def test_the_cache_is_cut_to_its_bound_from_the_least_recently_used(folder):
    for name, used_at in {"newest": 3, "oldest": 1, "middle": 2}.items():
        with (folder / name).open("wb") as file:
            file.truncate(400_000_000)
        os.utime(folder / name, (used_at, 0))
    startup.speed_up_process()
    assert os.environ["JAX_COMPILATION_CACHE_DIR"] == str(folder)
    assert sorted(path.name for path in folder.iterdir()) == ["middle", "newest"]
