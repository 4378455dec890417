import shutil

import pytest

from tests.probes import small
from tests.runs.tools import assert_same_run, resume, train


@pytest.mark.slow
def test_a_run_resumes_exactly_from_within_an_episode(tmp_path):
    settings = {"env.backend": "spring", "env.max_episode_steps": 7, "num_envs": 2}
    settings |= {"steps": 96, "log_every": 24, "checkpoint_every": 48, "eval_every": 0}
    agent = small("td3", normalize_obs=True)
    whole = train(agent, "brax:inverted_pendulum", out=tmp_path / "whole", **settings).path
    # As a kill would leave it. A second training would trace Brax once more.
    cut = shutil.copytree(whole, tmp_path / "cut")
    shutil.rmtree(cut / "checkpoints" / "96")
    (cut / "summary.json").unlink()
    rows = []
    resume(cut, callback=rows.append)
    # A run that started again from nothing would end the same.
    assert [row["steps"] for row in rows] == [72, 96]
    assert_same_run(cut, whole)
