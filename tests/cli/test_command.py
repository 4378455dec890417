import json
import os
import re
import subprocess
import sys

import jax.monitoring
import numpy as np
import onnxruntime
import pytest

import jaxrl
from jaxrl.cli.main import main
from tests.runs.tools import assert_same_run

TINY = "train td3 --env Pendulum-v1 --steps 300 --num-envs 1 --set hidden=8 --set warmup-steps=100"


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


@pytest.fixture
def compilations():
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train td4 --env Pendulum-v1", "did you mean td3"),
        ("train td3 --env pendulum", "did you mean Pendulum-v1"),
        ("train td3 --env Pendulum-v1 --set learning_rat=1", "did you mean learning_rate"),
        ("train td3 --env Pendulum-v1 --set env.gravty=1", "did you mean gravity"),
        ("train td3 --env Pendulum-v1 --set out=x", "unknown TD3 setting 'out'"),
        ("train ppo --env Pendulum-v1 --set tau=0.1", "unknown PPO setting 'tau'"),
        ("train td3 --env CartPole-v1", "TD3 needs continuous actions"),
        ("train td3 --env Pendulum-v1 --set gamma=1.5", "gamma must be between 0 and 1"),
        ("train td3 --env Pendulum-v1 --set gamma", "KEY=VALUE"),
        ("train td3 --env Pendulum-v1 --steps 0", "steps must be above 0"),
        ("train td3 --env Pendulum-v1 --num-seeds two", "num_seeds must be a whole number"),
        ("train ppo --env CartPole-v1 --set batch_size=77", "does not divide"),
        ("train td3 --env Pendulum-v1 --num-envs 8 --set replay_size=4", "cannot hold"),
        (
            "train td3 --env Pendulum-v1 --set replay_size=2e9 --num-seeds 999",
            "replay buffer will not fit",
        ),
        ("train td3 --env Pendulum-v1 --set replay_size=1e12", "replay buffer will not fit"),
        ("train td3 --env Pendulum-v1 --stps 5", "--steps"),
        ("train td3", "--env"),
        ("train --env Pendulum-v1", "name an algorithm"),
        ("train --config missing.toml", "missing.toml: No such file"),
        ("train td3 --env Pendulum-v1 --init-from missing", "holds no run"),
        ("train td3 --env Pendulum-v1 --replay-from missing.npz", "No such file"),
        ("train ppo --env Pendulum-v1 --replay-from any.npz", "PPO has no replay"),
        ("train td3 --env Pendulum-v1 --steps 20.000", "ambiguous"),
        ("train td3 --env Pendulum-v1 --set hidden=1,024", "commas between numbers"),
    ],
)
def test_bad_input_gets_one_line_before_anything_compiles(
    arguments, message, tmp_path, capsys, compilations
):
    assert main([*arguments.split(), "--out", str(tmp_path / "run")]) == 2
    printed = capsys.readouterr()
    assert re.fullmatch(f"jaxrl: error: .*{message}.*\n", printed.err)
    assert (printed.out, compilations, list(tmp_path.iterdir())) == ("", [], [])


def test_a_run_reports_exports_and_is_never_overwritten(tmp_path, capsys, compilations):
    arguments = [*TINY.split(), "--num-seeds", "2", "--out", str(tmp_path)]
    assert main(arguments) == 0
    printed, summary = capsys.readouterr(), json.loads((tmp_path / "summary.json").read_text())
    assert f"seed 1: {summary['eval_return'][1]:.1f}" in printed.out
    assert re.search(r"step 300/300  eval .* return .* steps/s  0:00:00 left\n", printed.err)
    assert "\x1b" not in printed.err
    assert sum(event["fun_name"].startswith("jit(chunk") for event in compilations) == 1

    assert main(["export", str(tmp_path), "--seed", "1"]) == 0
    assert main(["export", str(tmp_path), "--format", "polar", "--seed", "1"]) == 0
    expected = jaxrl.load(tmp_path).policy(1)(obs := np.float32([[0.6, 0.8, -2]]))
    exported = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"obs": obs})[0]
    read = jaxrl.export.read_controller(tmp_path / "policy.polar.txt")(obs)
    np.testing.assert_allclose([exported, read], [expected] * 2, atol=1e-5)

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before = contents()
    assert main(arguments) == 2
    assert "already holds a run" in capsys.readouterr().err
    assert main([*TINY.split(), "--out", str(tmp_path / "config.json")]) == 2
    assert main([*TINY.split(), "--out", str(tmp_path / "config.json" / "run")]) == 2
    assert contents() == before


@pytest.mark.slow
def test_a_diverged_run_fails_loudly(tmp_path, capsys):
    assert main([*TINY.split(), "--set", "learning_rate=1e30", "--out", str(tmp_path)]) == 1
    assert re.search(
        r"seed 0 diverged at step 10\d: non-finite .*critic_loss", capsys.readouterr().err
    )
    assert json.loads((tmp_path / "summary.json").read_text())["diverged_seeds"] == [0]


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_the_run_a_folder_of_its_own(tmp_path):
    terminal = os.environ | {
        "TTY_COMPATIBLE": "1",
        "TTY_INTERACTIVE": "1",
        "TERM": "xterm",
        "COLUMNS": "100",
    }
    done = python("-m", "jaxrl", *TINY.split(), cwd=tmp_path, env=terminal)
    assert done.returncode == 0
    assert re.search("━.*100%.*return.*steps/s.*left", done.stderr)
    assert len(list(tmp_path.glob("runs/td3-Pendulum-v1-*/summary.json"))) == 1


@pytest.mark.slow
def test_the_command_keeps_its_programs_in_the_users_cache(tmp_path):
    variables = {name: x for name, x in os.environ.items() if "CACHE" not in name}
    variables["XDG_CACHE_HOME"] = str(tmp_path)
    words = "train ppo --env CartPole-v1 --steps 16 --set num_envs=2 --set update_every=4"
    for out in ("cold", "warm"):
        arguments = *words.split(), "--set", "batch_size=8", "--out", out
        done = python("-m", "jaxrl", *arguments, cwd=tmp_path, env=variables)
        assert done.returncode == 0, done.stderr
        assert len(list(tmp_path.glob("jaxrl/jit_chunk*"))) == 1
    assert_same_run(tmp_path / "warm", tmp_path / "cold")


def test_help_and_import_load_no_heavy_package():
    code = (
        "import sys, jaxrl.cli.main as cli; cli.main(['train', '--help']);"
        "assert 'jax' not in sys.modules; from jaxrl import *;"
        "assert not {'brax', 'matplotlib', 'orbax.checkpoint'} & set(sys.modules)"
    )
    done = python("-c", code)
    assert (done.returncode, done.stderr) == (0, "")
    assert "--num-seeds" in done.stdout
