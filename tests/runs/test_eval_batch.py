"""Evaluations that are played side by side, and the rows that wait for them."""

import os
import signal

import chex
import numpy as np
import pytest

from jaxrl.runs import waiting
from jaxrl.runs.config.presets import ACCELERATOR, all_presets
from jaxrl.runs.train import configure
from jaxrl.training import plan
from jaxrl.training.loop import Loop
from jaxrl.training.trainer import Trainer
from tests.probes import small
from tests.runs.tools import assert_same_run, logged_rows, resume, train

AGENT = small("ppo", learning_rate=0.01)
RUN = {"steps": 224, "log_every": 16, "eval_every": 32, "num_seeds": 2, "env.max_episode_steps": 9}


@pytest.fixture
def batches(monkeypatch):
    """The number of evaluations in each call."""
    sizes, evaluate = [], Trainer.evaluate_together

    def counted(trainer, versions):
        sizes.append(len(versions))
        return evaluate(trainer, versions)

    monkeypatch.setattr(Trainer, "evaluate_together", counted)
    return sizes


@pytest.mark.slow
def test_a_batch_changes_nothing_that_is_learned_logged_or_kept(batches, monkeypatch):
    together = train(AGENT, eval_batch=3, **RUN)
    assert batches == [3, 3, 2]
    single = train(AGENT, **RUN)
    chex.assert_trees_all_equal(together.agent_state, single.agent_state)
    chex.assert_trees_all_equal(together.best().agent_state, single.best().agent_state)
    assert together.summary["best_steps"] == single.summary["best_steps"] != [224, 224]
    assert together.metrics.keys() == single.metrics.keys()
    for name in (name for name in single.metrics if "second" not in name):
        np.testing.assert_allclose(together.metrics[name], single.metrics[name], rtol=1e-5)

    batches.clear()
    monkeypatch.setattr(waiting, "_LONGEST_WAIT", -1)
    train(AGENT, eval_batch=3, **RUN)
    assert batches == [1] * 8


@pytest.mark.slow
@pytest.mark.parametrize(
    "stop", [{"stop_at_return": -1e6}, {"callback": lambda row: row["steps"] < 32}]
)
def test_what_may_end_a_run_does_not_wait(stop):
    assert train(AGENT, eval_batch=3, **RUN | stop).summary["steps"] == 32


@pytest.mark.slow
def test_checkpoints_and_signals_lose_no_waiting_row(tmp_path, monkeypatch, batches):
    whole = train(AGENT, out=tmp_path / "whole", eval_batch=3, checkpoint_every=160, **RUN).path
    assert batches == [3, 3, 2]
    add = waiting.Waiting.add

    def interrupting(self, point):
        add(self, point)
        if point.steps == 80:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(waiting.Waiting, "add", interrupting)
    with pytest.raises(KeyboardInterrupt):
        train(AGENT, out=tmp_path / "cut", eval_batch=3, checkpoint_every=160, **RUN)
    assert logged_rows(tmp_path / "cut") == logged_rows(whole)[:12]
    resume(tmp_path / "cut")
    assert_same_run(tmp_path / "cut", whole)


def test_under_an_accelerators_preset_one_call_plays_all_evaluations_in_a_tenth_of_the_steps():
    presets = [x for tasks in all_presets().values() for y, x in tasks.items() if ACCELERATOR in y]
    # These are for environments that are evaluated in Python.
    presets.remove(all_presets()["flashsac"]["*,accelerator"])
    presets.remove(all_presets()["ppo"]["atari:pong,accelerator"])
    assert len(presets) > 3
    for preset in presets:
        assert preset["steps"] <= (preset["eval_batch"] - 1) * preset["eval_every"]
        assert preset["steps"] / preset["num_envs"] > 10 * 1000


@pytest.mark.parametrize("algorithm", ["ppo", "sac", "td3", "ddpg"])
def test_so_it_does_under_a_general_preset_for_an_accelerator(algorithm):
    config, env = configure(algorithm, "Pendulum-v1", None, {"preset": "general,accelerator"})
    run, loop = config.run, Loop(config.agent, env, config.run.num_envs)
    every = plan.default_eval_every(loop, run.steps, run.eval_episodes)
    assert len([0, *plan.marks(loop, run.steps, every)]) <= run.eval_batch
    assert run.steps / run.num_envs > 10 * 1000
