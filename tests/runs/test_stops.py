"""Ctrl-C at awkward moments, a terminal or a pipe that goes, and a kill with a stuck worker."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import jaxrl
from jaxrl.cli.main import main
from jaxrl.runs.stop_signals import StopSignals
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.studies.sweeps.record import Record
from tests import stop_probes
from tests.probes import small
from tests.runs.tools import saved_steps, train

ROOT = Path(__file__).parents[2]
INTERRUPTED = "gym:tests.stop_probes:Interrupted-v0"
TINY = "train td3 --num-envs 1 --set hidden=8 --set replay_size=1000 --set eval_episodes=1"


@pytest.fixture
def python():
    children = []

    def start(*arguments, **options):
        command = [sys.executable, *map(str, arguments)]
        children.append(subprocess.Popen(command, cwd=ROOT, **options))
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.wait()


@pytest.fixture
def on_hangup():
    """Sets what SIGHUP does, here and in the processes started from here."""
    previous = signal.getsignal(signal.SIGHUP)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, previous)


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("command", ["train", "sweep --grid gamma=0.9"])
def test_ctrl_c_ends_a_command_that_is_starting(command, tmp_path, capsys):
    arguments = f"{command} ppo --env {INTERRUPTED} --set env.how=ctrl_c --out".split()
    assert main([*arguments, str(tmp_path / "run")]) == 130
    assert not capsys.readouterr().err.strip()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("how", ["ctrl_c", "ctrl_c_in_an_import"])
def test_ctrl_c_ends_the_wait_for_a_compilation(how):
    with pytest.raises(KeyboardInterrupt), StopSignals() as signals, signals.at_once():
        stop_probes.interrupted(how)


def test_a_second_ctrl_c_does_not_cut_the_cleaning_up_short():
    cleaned = []

    def compile_():
        try:
            stop_probes.ctrl_c()
        finally:
            stop_probes.ctrl_c()
            cleaned.append(True)

    with pytest.raises(KeyboardInterrupt), StopSignals() as signals, signals.at_once():
        compile_()
    assert cleaned


def test_a_run_stops_at_its_next_check_if_a_library_swallows_the_stop():
    def train_():
        with signals.at_once():
            stop_probes.ctrl_c_under_a_bare_except()
        signals.check()
        pytest.fail("Ctrl-C was lost")

    with pytest.raises(KeyboardInterrupt), StopSignals() as signals:
        train_()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["ctrl_c_in_native_code", "ctrl_c_under_a_bare_except"])
def test_ctrl_c_ends_a_command_that_does_not_hear_it(python, how):
    arguments = f"train ppo --env {INTERRUPTED} --set env.how={how}"
    assert python("-m", "jaxrl", *arguments.split()).wait(120) == 130


def test_ctrl_c_ends_a_command_that_is_importing_its_own_modules(python):
    code = (
        "import signal, sys\n"
        "def hook(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'click':\n"
        "        signal.raise_signal(signal.SIGINT)\n"
        "sys.addaudithook(hook)\n"
        "import jaxrl.__main__"
    )
    child = python("-c", code, stderr=subprocess.PIPE)
    assert child.communicate(timeout=120)[1] == b""
    assert child.returncode == 130


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "writer", "file"),
    [("train", RunFolder, "config.json"), ("sweep --grid gamma=0.9", Record, "sweep.json")],
)
def test_ctrl_c_waits_until_a_new_folder_can_be_resumed(
    command, writer, file, tmp_path, monkeypatch
):
    create = writer.create

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        create(*arguments)

    monkeypatch.setattr(writer, "create", interrupted)
    assert main([*f"{command} td3 --env Pendulum-v1 --out".split(), str(tmp_path)]) == 130
    assert (tmp_path / file).exists()


@pytest.mark.slow
def test_a_run_whose_terminal_hangs_up_is_saved(python, on_hangup, tmp_path):
    on_hangup(signal.SIG_DFL)
    window, terminal = pty.openpty()
    arguments = f"{TINY} --env Pendulum-v1 --steps 1e12 --set log_every=100 --out".split()
    variables = os.environ | {"TERM": "xterm", "TTY_INTERACTIVE": "1"}
    child = python(
        "-m", "jaxrl", *arguments, tmp_path, stdout=terminal, stderr=terminal, env=variables
    )
    os.close(terminal)
    shown = b""
    while b"steps/s" not in shown:
        shown += os.read(window, 4096)
    os.close(window)
    # The progress shows before the first row does.
    wait_until(lambda: (tmp_path / "metrics.jsonl").stat().st_size)
    child.send_signal(signal.SIGHUP)
    assert child.wait(120) == 128 + signal.SIGHUP
    assert saved_steps(tmp_path)[-1] >= jaxrl.load(tmp_path).metrics["steps"].max() > 0


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_is_ignored_stays_so(number):
    previous = signal.signal(number, signal.SIG_IGN)
    try:
        with StopSignals():
            assert signal.getsignal(number) is signal.SIG_IGN
    finally:
        signal.signal(number, previous)


def test_the_control_pipeline_outlives_its_terminal(on_hangup, monkeypatch, tmp_path):
    hangups = []
    on_hangup(lambda *_: hangups.append(True))
    monkeypatch.setattr(
        jaxrl.control, "run_pipeline", lambda *_, **__: signal.raise_signal(signal.SIGHUP)
    )
    assert main(["control", "vanderpol", "--out", str(tmp_path)]) == 0
    assert not hangups


@pytest.mark.slow
def test_a_command_whose_output_nobody_reads_trains_to_its_end(python, tmp_path):
    arguments = "train dqn --env gym:tests.stop_probes:Chatty-v0 --steps 64 --num-envs 1"
    settings = "--set hidden=8 --set warmup_steps=32 --set eval_episodes=1 --set env.workers=1"
    reader, writer = os.pipe()
    os.close(reader)
    words = f"{arguments} {settings} --out".split()
    child = python("-m", "jaxrl", *words, tmp_path, stdout=writer, stderr=writer)
    os.close(writer)
    assert child.wait(300) == 0
    assert saved_steps(tmp_path) == [64]


@pytest.mark.slow
def test_a_call_whose_progress_nobody_reads_trains_to_its_end(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", pipe)
        assert train(small("td3"), steps=40, progress=True).summary["steps"] == 40


@pytest.mark.slow
def test_a_stuck_worker_and_what_it_started_end_with_a_killed_run(python, tmp_path):
    note = tmp_path / "pids"
    code = (
        "from jaxrl.envs.host.workers import Workers\n"
        "from tests.stop_probes import Stuck\n"
        f"Workers(lambda: Stuck({str(note)!r}), 1, False, 1).call('step', {{0: 0}})"
    )
    run = python("-c", code)
    wait_until(lambda: note.exists() and note.read_text().endswith("\n"))
    started = psutil.Process(run.pid).children(recursive=True)
    assert {int(pid) for pid in note.read_text().split()} <= {each.pid for each in started}

    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    run.kill()
    try:
        wait_until(lambda: not any(map(is_alive, started)), seconds=40)
    finally:
        for process in filter(is_alive, started):
            process.kill()
