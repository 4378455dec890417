"""Sweeps that train."""

import json
import re
import shutil
import signal
import subprocess
import sys
import time

import chex
import jax
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl._platform import compilation
from jaxrl._platform.kept import Kept
from jaxrl.cli.main import main
from jaxrl.training import footprint
from tests.probes import small
from tests.runs.tools import assert_same_run, logged_rows, resume, saved_steps, train

SHORT = {"steps": 128, "log_every": 64, "eval_every": 0, "eval_episodes": 3, "devices": 1}
SHORT |= {"env.max_episode_steps": 10}
RATES = [1e-4, 1e-3, 1e-2, 1e30]


def sweep(env="Pendulum-v1", **settings):
    return jaxrl.sweep(small("td3"), env, **SHORT | {"progress": False} | settings)


@pytest.fixture
def compiled(monkeypatch):
    """The names of the programs that a test compiles, also from the cache on disk."""
    names, compile_ = [], jax.stages.Lowered.compile

    def counted(lowered, *arguments, **options):
        names.append(re.search(r"module @jit_(\w+)", lowered.as_text())[1])
        return compile_(lowered, *arguments, **options)

    monkeypatch.setattr(jax.stages.Lowered, "compile", counted)
    monkeypatch.setattr(compilation, "_PROGRAMS", Kept("programs", 0))
    return names


@pytest.mark.slow
def test_four_rates_by_eight_seeds_compile_once_and_each_is_its_own_run(tmp_path, compiled):
    rows = []
    with pytest.warns(UserWarning, match="seed . of trial-3 diverged"):
        result = sweep(
            grid={"learning_rate": RATES},
            num_seeds=8,
            devices=2,
            out=tmp_path,
            callback=rows.append,
        )
    assert (compiled.count("chunk"), len(compiled)) == (1, 3)
    assert {(row["trial"], row["seed"]) for row in rows} >= {(0, 0), (2, 7)}

    stored = jaxrl.load_sweep(tmp_path)
    assert (
        stored.ranking
        == result.ranking
        == json.loads((tmp_path / "ranking.json").read_text())["ranking"]
    )
    assert [len(entry["diverged_seeds"]) for entry in stored.ranking] == [0, 0, 0, 8]
    assert (tmp_path / "ranking.png").read_bytes().startswith(b"\x89PNG")
    assert not (tmp_path / "checkpoints").exists()

    # It trained on one device with all that diverged.
    alone = train(small("td3", learning_rate=RATES[2]), seed=5, **SHORT)
    chex.assert_trees_all_close(
        stored.policy(2, 5).state, alone.policy().state, rtol=2e-3, atol=2e-4
    )
    assert stored.run(2).summary["eval_return"][5] == pytest.approx(
        alone.summary["eval_return"][0], 1e-3
    )
    np.testing.assert_allclose(
        stored.run(2).metrics["q_value"][5], alone.metrics["q_value"][0], 2e-3
    )

    best = stored.ranking[0]
    again = jaxrl.train(config=tmp_path / "best.json", progress=False, seed=5, num_seeds=1)
    assert again.config["learning_rate"] == best["settings"]["learning_rate"]
    assert again.summary["eval_return"][0] == pytest.approx(best["eval_return"][5], 1e-3)

    warm = {"init_from": tmp_path / "trial-2", "steps": 1, "num_seeds": 2, "wave_size": 1}
    with pytest.warns(UserWarning, match="nothing will be learned"):
        second = sweep(grid={"tau": [0.1]}, **warm).policy(seed=1)
    chex.assert_trees_all_equal(second.state.actor.params, stored.policy(2, 1).state.actor.params)

    assert resume(tmp_path / "trial-1", steps=192).metrics["steps"][0].tolist() == [64, 128, 192]
    assert jaxrl.resume_sweep(tmp_path, progress=False).ranking == result.ranking
    with pytest.raises(jaxrl.InputError, match="holds a sweep; name one of its trials"):
        jaxrl.load(tmp_path)
    with pytest.raises(jaxrl.InputError, match="already holds a sweep"):
        sweep(grid={"tau": [0.1]}, out=tmp_path)
    assert main(["resume", str(tmp_path), "--steps", "500"]) == 2


@pytest.mark.slow
def test_what_does_not_fit_goes_in_waves_that_share_a_compilation(monkeypatch, compiled):
    # Room for two members with a replay of 3.6 MB each, and not for a trial's four.
    monkeypatch.setattr(footprint, "free_memory", lambda: 12_000_000)
    result = sweep(grid={"env.gravity": [1, 20]}, num_seeds=4, replay_size=100_000)
    assert compiled.count("chunk") == 1
    runs = {entry["trial"]: entry["runs"] for entry in result.ranking}
    assert runs[1] == ["trial-1-seeds-0-1", "trial-1-seeds-2-3"]
    alone = train(small("td3"), seed=3, replay_size=100_000, **SHORT | {"env.gravity": 20})
    chex.assert_trees_all_close(
        result.policy(1, 3).state, alone.policy().state, rtol=2e-3, atol=2e-4
    )
    assert result.run(1, 3).summary["eval_return"][1] == pytest.approx(
        alone.summary["eval_return"][0], 1e-3
    )


@pytest.mark.exhaustive
@pytest.mark.slow
def test_host_environments_and_objects_can_be_swept(tmp_path):
    grid = {"optimizer": [optax.sgd], "gamma": [0.5, 0.9]}
    with pytest.raises(jaxrl.InputError, match="cannot hold the objects swept as optimizer"):
        sweep("gym:Pendulum-v1", grid=grid, out=tmp_path)
    result = sweep("gym:Pendulum-v1", grid=grid)
    alone = train(small("td3", gamma=0.9, optimizer=optax.sgd), "gym:Pendulum-v1", **SHORT)
    chex.assert_trees_all_close(result.policy(1).state, alone.policy().state, rtol=2e-3, atol=2e-4)
    assert "sgd" in repr(result)


@pytest.mark.slow
def test_a_sweep_killed_in_its_second_wave_ends_like_its_twin(tmp_path, capsys):
    grid = {"tau": [0.01, 0.1, 0.2, 0.5]}
    settings = {"steps": 2048, "log_every": 256, "checkpoint_every": 700, "wave_size": 2}
    whole = sweep(grid=grid, out=tmp_path / "whole", **settings)
    config = whole.best_config | {"grid": grid, "wave_size": 2, "devices": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    cut = tmp_path / "cut"
    command = [sys.executable, "-m", "jaxrl", "sweep", "--config", tmp_path, "--out", cut]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as child:
        while child.poll() is None and not ((cut / "trial-3").exists() and saved_steps(cut)):
            time.sleep(0.005)
        child.kill()
    assert child.returncode == -signal.SIGKILL
    assert len(jaxrl.load_sweep(cut).ranking) == 2
    with pytest.raises(jaxrl.InputError, match="part of a sweep"):
        resume(cut / "trial-3")

    early = shutil.copytree(cut, tmp_path / "early")
    shutil.rmtree(early / "checkpoints")
    first_rows = logged_rows(cut / "trial-0", without=())
    for folder, start in ((cut, "from 700 to 2,048"), (early, ": 2,048")):
        assert main(["resume", str(folder)]) == 0
        printed = capsys.readouterr()
        assert start in printed.err
        assert repr(whole) in printed.out
        for trial in range(4):
            assert_same_run(folder / f"trial-{trial}", whole.path / f"trial-{trial}")
    assert logged_rows(cut / "trial-0", without=()) == first_rows
