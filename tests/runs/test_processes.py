"""Two real processes on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import chex
import numpy as np
import pytest

import jaxrl
from jaxrl.cli import launch
from jaxrl.cli.main import main
from tests.probes import small
from tests.runs.tools import logged_rows, saved_steps, train

pytestmark = pytest.mark.slow


@pytest.fixture
def pair():
    children = []

    def start(*arguments, under_slurm=False, second=()):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        for index in range(2):
            flags = f"--coordinator 127.0.0.1:{port} --num-processes 2 --process-id {index}".split()
            slurm = {"JOB_ID": 1, "STEP_NODELIST": "127.0.0.1", "NTASKS": 2, "STEP_NUM_TASKS": 2}
            slurm = {f"SLURM_{name}": str(value) for name, value in slurm.items()}
            slurm |= dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID"), str(index))
            slurm |= {"JAX_COORDINATOR_PORT": str(port)}
            slurm |= {"JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
            own = [*arguments, *(second if index else ()), *([] if under_slurm else flags)]
            children.append(
                subprocess.Popen(
                    [sys.executable, "-m", "jaxrl", *map(str, own)],
                    env=os.environ | (slurm if under_slurm else {}),
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    text=True,
                )
            )
            # On a busy machine, a thread of Gloo's would interrupt the one that it then spins for.
            if hasattr(os, "SCHED_BATCH"):
                os.sched_setscheduler(children[-1].pid, os.SCHED_BATCH, os.sched_param(0))
        return children[-2:]

    yield start
    for child in children:
        child.kill()
        child.communicate()


def wait_until(condition, children):
    deadline = time.monotonic() + 400
    while not condition():
        for child in children:
            assert child.poll() is None, child.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)


def ended(children, status=0):
    outputs = [child.communicate(timeout=600)[0] for child in children]
    assert [child.returncode for child in children] == [status] * len(children), outputs
    return outputs


def test_two_processes_train_td3_and_survive_the_kill_of_one(pair, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "false")
    flags = [
        "--env",
        "Pendulum-v1",
        "--set",
        "checkpoint_every=3000",
        "--steps",
        "10k",
        "--set",
        "eval_episodes=100",
    ]
    children = pair("train", "td3", *flags, "--out", tmp_path)
    wait_until(lambda: saved_steps(tmp_path), children)
    children[1].kill()
    (message,) = ended(children[:1], status=1)
    assert "another process has ended" in message
    assert saved_steps(tmp_path) == [3000]

    leader, follower = ended(pair("resume", tmp_path))
    assert "from 3,000 to 10,000 steps" in leader
    assert "Run:" in leader
    assert "step" not in follower
    run = jaxrl.load(tmp_path)
    assert (run.summary["processes"], run.summary["devices"]) == (2, 2)
    assert run.summary["eval_return"][0] >= -200
    np.testing.assert_allclose(run.evaluate().mean(), run.summary["eval_return"][0], rtol=0.02)
    steps = [row["steps"] for row in logged_rows(tmp_path)]
    assert steps == sorted(set(steps))


@pytest.mark.exhaustive
def test_each_process_steps_its_own_host_environments_and_a_signal_saves_all(pair, tmp_path):
    """With one minibatch, PPO learns as it does in one process."""
    settings = {"num_envs": 2, "steps": 64, "log_every": 32, "env.max_episode_steps": 10}
    alone = train(small("ppo", batch_size=32), "gym:Pendulum-v1", **settings)
    config = alone.config | {"devices": 2, "steps": 10**9, "eval_every": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    out = tmp_path / "run"
    children = pair("train", "--config", tmp_path, "--out", out, under_slurm=True)
    metrics = out / "metrics.jsonl"
    wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") >= 3, children)
    children[1].send_signal(signal.SIGTERM)
    assert "and saved" in ended(children, status=128 + signal.SIGTERM)[0]
    run = jaxrl.load(out)
    for name in ("episode_return", "critic_loss"):
        np.testing.assert_allclose(run.metrics[name][:, 1:3], alone.metrics[name], rtol=2e-3)
    np.testing.assert_allclose(run.metrics["eval_return"][:, 2], alone.summary["eval_return"], 2e-3)
    assert run.summary["steps"] == saved_steps(out)[-1] >= 64


@pytest.mark.exhaustive
def test_a_sweep_spreads_over_processes(pair, tmp_path):
    """Three members on two devices, so that the checkpoint holds padding."""
    alone = train(small("ppo", learning_rate=0.03), steps=64, eval_every=0)
    (tmp_path / "config.json").write_text(json.dumps(alone.config | {"devices": None}))
    grid = "--grid", "learning_rate=0.001,0.01,0.03"
    ended(pair("sweep", "--config", tmp_path, *grid, "--out", tmp_path / "sweep"))
    last = jaxrl.load_sweep(tmp_path / "sweep").run(2)
    chex.assert_trees_all_close(last.agent_state, alone.agent_state, rtol=2e-3, atol=2e-4)
    assert last.summary["processes"] == 2


def test_processes_that_were_asked_for_different_runs_say_so(pair, tmp_path):
    arguments = "train", "td3", "--env", "Pendulum-v1", "--out", tmp_path / "run"
    for message in ended(pair(*arguments, second=("--seed", 1)), status=2):
        assert "process 0 has seed=0, but process 1 has 1" in message
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--coordinator 127.0.0.1", "takes HOST:PORT"),
        ("--coordinator 127.0.0.1:0", "between 1 and 65535"),
        ("--num-processes 2 --process-id 2", "--process-id must be between 0 and 1"),
        ("--no-distributed --process-id 0", "cannot be combined with"),
    ],
)
def test_bad_flags_are_refused_without_waiting_for_anyone(flags, message, capsys):
    assert main(["train", "td3", "--env", "Pendulum-v1", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("variables", "wanted", "joins"),
    [
        ({"SLURM_NTASKS": "8"}, None, False),
        ({"SLURM_STEP_NUM_TASKS": "1"}, None, False),
        ({"SLURM_STEP_NUM_TASKS": "8"}, False, False),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, None, True),
        ({"TPU_WORKER_HOSTNAMES": "a"}, None, False),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, None, True),
        ({}, True, True),
    ],
)
def test_a_launcher_of_several_processes_is_noticed(variables, wanted, joins, monkeypatch):
    calls = []
    monkeypatch.setattr(
        "jax.distributed.initialize", lambda *arguments, **_: calls.append(arguments)
    )
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    unset = dict.fromkeys(("coordinator", "num_processes", "process_id"))
    launch.join_processes(unset | {"distributed": wanted})
    assert calls == [(None, None, None)] * joins
