import re

import jax
import pytest

from benchmarks import accelerator
from jaxrl.envs.tasks.classic import Pendulum


@pytest.mark.slow
def test_the_suite_runs_at_a_small_size_and_claims_no_agreement_on_a_cpu(capsys, monkeypatch):
    # A task that compiles in seconds stands in for Brax's, under the hopper's preset.
    train = accelerator.train
    monkeypatch.setattr(
        accelerator,
        "train",
        lambda agent, task, **x: train(agent, task.replace("brax:hopper", "Pendulum-v1"), **x),
    )
    accelerator.main(
        [
            "--small",
            "--algorithms",
            "td3",
            "--tasks",
            "brax:hopper",
            "--parts",
            "resume",
            "throughput",
            "learning",
        ]
    )
    printed = capsys.readouterr().out
    assert "Agreement was not checked" in printed
    assert "this device and the CPU" not in printed
    assert "| td3 | a whole run and a resumed one | 0.0e+00 |" in printed
    assert re.search(r"\| 4 \| 2 \| [\d,]+ \|", printed)
    assert re.search(r"\| brax:hopper \| td3 \| 64 \| -\d+ \|", printed)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_suite_times_the_kernel_and_braxs_trainers(capsys):
    accelerator.main(["--small", "--parts", "physics", "peers"])
    printed = capsys.readouterr().out
    for row in ("brax:ant | 8 | kernel |", "Brax's PPO | 60 |", "Brax's SAC |"):
        assert row in printed


def test_the_full_suite_refuses_a_machine_without_an_accelerator():
    with pytest.raises(SystemExit, match="no GPU or TPU"):
        accelerator.main([])


@pytest.fixture
def second_device(monkeypatch):
    """Stands in for an accelerator, in a suite that checks agreement only."""
    device = jax.devices()[1]
    monkeypatch.setattr(accelerator, "find_accelerator", lambda: device)
    return device


@pytest.mark.slow
def test_the_suite_passes_a_sound_device_and_fails_one_that_rounds_to_bfloat16(
    second_device, capsys, monkeypatch
):
    arguments = ["--algorithms", "td3", "--parts"]
    accelerator.main(arguments)
    assert "| td3 | this device and the CPU | 0.0e+00 |" in capsys.readouterr().out

    step = Pendulum.step

    def rounding_step(*arguments):
        state, timestep = step(*arguments)
        if jax.config.jax_default_device == second_device:
            state = jax.tree.map(lambda x: jax.lax.reduce_precision(x, 8, 7), state)
        return state, timestep

    monkeypatch.setattr(Pendulum, "step", rounding_step)
    with pytest.raises(SystemExit, match="differ by more than"):
        accelerator.main(arguments)
    difference = float(re.search(r"\| td3 \| .* \| (\S+) \|", capsys.readouterr().out)[1])
    assert accelerator.TOLERANCE < difference < 1


@pytest.mark.usefixtures("second_device")
def test_the_suite_fails_on_a_device_that_gives_nan(monkeypatch):
    monkeypatch.setattr(accelerator, "disagreement", lambda algorithm, device: float("nan"))
    with pytest.raises(SystemExit, match="differ by more than"):
        accelerator.main(["--parts"])
