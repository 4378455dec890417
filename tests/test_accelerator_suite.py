import re

import pytest

from benchmarks import accelerator


@pytest.mark.slow
def test_the_suite_runs_at_a_small_size(capsys, monkeypatch):
    # A task that compiles in seconds stands in for Brax's, under the hopper's preset.
    train = accelerator.train
    monkeypatch.setattr(
        accelerator,
        "train",
        lambda agent, task, **x: train(agent, task.replace("brax:hopper", "Pendulum-v1"), **x),
    )
    accelerator.main(["--small", "--algorithms", "td3", "--tasks", "brax:hopper"])
    printed = capsys.readouterr().out
    assert "| td3 | 0.0e+00 |" in printed
    assert re.search(r"\| 4 \| 2 \| [\d,]+ \|", printed)
    assert re.search(r"\| brax:hopper \| td3 \| 64 \| -\d+ \|", printed)


def test_the_suite_fails_on_a_device_that_disagrees(monkeypatch):
    monkeypatch.setattr(accelerator, "disagreement", lambda algorithm: float("nan"))
    monkeypatch.setattr(accelerator, "throughput", lambda *sizes: 1.0)
    with pytest.raises(SystemExit, match="differ"):
        accelerator.main(["--small", "--tasks"])
