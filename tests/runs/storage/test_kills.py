"""Real processes and real signals. benchmarks/checks/kills.py does the same at random moments."""

import signal
import subprocess
import sys
import threading
import time

import pytest

import jaxrl
from jaxrl.runs.stop_signals import Stop, StopSignals
from jaxrl.training.trainer import Trainer
from tests.probes import small, task_for
from tests.runs.tools import assert_same_run, resume, saved_steps, train

SETTINGS = {"steps": 6400, "num_envs": 2, "checkpoint_every": 700, "env.max_episode_steps": 30}


@pytest.fixture(scope="module")
def whole(request, tmp_path_factory):
    agent = small(request.param, normalize_obs=True, learning_rate_decay="linear")
    return train(
        agent, task_for(request.param), out=tmp_path_factory.mktemp("whole"), **SETTINGS
    ).path


@pytest.fixture
def launch():
    children = []

    def start(*arguments, until):
        command = [sys.executable, "-m", "jaxrl", *map(str, arguments)]
        children.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        deadline = time.monotonic() + 300
        while not until():
            assert children[-1].poll() is None, children[-1].stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.005)
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.communicate()


@pytest.mark.slow(in_ci="td3")
@pytest.mark.parametrize("whole", ["ppo", "td3"], indirect=True)
def test_a_run_killed_during_a_save_ends_like_its_twin(whole, tmp_path, launch):
    def is_saving_again():
        return saved_steps(tmp_path) and any(tmp_path.glob("checkpoints/*[0-9].partial"))

    child = launch("train", "--config", whole, "--out", tmp_path, until=is_saving_again)
    child.kill()
    assert child.wait() == -signal.SIGKILL
    assert 0 < saved_steps(tmp_path)[-1] < 6400
    resume(tmp_path)
    assert_same_run(tmp_path, whole)


@pytest.mark.slow
@pytest.mark.parametrize("whole", ["td3"], indirect=True)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_a_run_whose_next_row_is_days_away(whole, tmp_path, launch, number):
    endless = ["--steps", "1e12", "--set", "checkpoint_every=0", "--out", tmp_path]
    child = launch("train", "--config", whole, *endless, until=(tmp_path / "metrics.jsonl").exists)
    with pytest.raises(jaxrl.InputError, match="another process is writing"):
        resume(tmp_path)
    child.send_signal(number)
    child.send_signal(number)
    message = child.communicate(timeout=120)[1]
    assert child.returncode == 128 + number
    (steps,) = saved_steps(tmp_path)
    assert f"Stopped at step {steps:,}, and saved; go on with `jaxrl resume {tmp_path}`" in message
    assert "Traceback" not in message


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("whole", ["ppo"], indirect=True)
@pytest.mark.parametrize("steps", [0, 640])
def test_ctrl_c_does_not_wait_for_an_evaluation_and_loses_no_row(
    whole, steps, tmp_path, monkeypatch
):
    earlier = [Trainer.evaluate] if steps else []

    def endless(*arguments):
        if earlier:
            return earlier.pop()(*arguments)
        signal.raise_signal(signal.SIGINT)
        return threading.Event().wait()

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "evaluate", endless)
        with pytest.raises(KeyboardInterrupt):
            jaxrl.train(config=whole, out=tmp_path, progress=False)
    assert saved_steps(tmp_path) == [steps]
    resume(tmp_path)
    assert_same_run(tmp_path, whole)


def test_the_programs_own_handler_runs_after_the_save_and_is_put_back():
    events = []
    usual = signal.signal(signal.SIGTERM, lambda *_: events.append("own handler"))

    def work():
        with StopSignals() as signals:
            signal.raise_signal(signal.SIGTERM)
            with pytest.raises(Stop):
                signals.check()
            events.append("saved")

    try:
        with pytest.raises(SystemExit, match="143"):
            work()
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert events == ["saved", "own handler", "own handler"]
