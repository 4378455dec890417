"""Whole runs on several simulated CPU devices."""

import json
import shutil

import chex
import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.cli import cpu_devices
from jaxrl.ops import replicas
from jaxrl.runs.train import configure
from jaxrl.training.trainer import Trainer
from tests.probes import DISTINCT, flat, small, task_for
from tests.runs.tools import (
    StopHereError,
    assert_same_run,
    logged_rows,
    resume,
    saved_arrays,
    stop_at,
    train,
)

SHORT = {"steps": 128, "log_every": 64, "eval_every": 0, "env.max_episode_steps": 10}


def in_parallel(algorithm, **settings):
    agent = small(algorithm, normalize_obs=True, normalize_reward=True, learning_rate=0.01)
    return train(agent, task_for(algorithm), **SHORT | {"devices": 4, "num_envs": 4} | settings)


# Each algorithm's update is compared with that of one device in `test_replicas`.
@pytest.mark.slow(in_ci="td3")
@pytest.mark.parametrize("algorithm", DISTINCT)
def test_replicas_stay_identical_and_the_run_resumes_on_fewer(algorithm, tmp_path, monkeypatch):
    copies, evaluate = [], Trainer.evaluate

    def watched(programs, agents):
        shards = (leaf.addressable_shards for leaf in jax.tree.leaves(agents))
        copies.append([flat([x.data for x in one]) for one in zip(*shards, strict=True)])
        return evaluate(programs, agents)

    monkeypatch.setattr(Trainer, "evaluate", watched)
    first = in_parallel(algorithm, out=tmp_path / "4")
    assert first.metrics["updates"].sum() > 0
    before = saved_arrays(first.path)
    for count in (1, 2):
        path = shutil.copytree(first.path, tmp_path / str(count))
        later = resume(path, steps=192, devices=count)
        assert later.metrics["steps"].tolist() == [[64, 128, 192]]
        assert later.summary["devices"] == later.config["devices"] == count
        after = saved_arrays(path)
        for name in (name for name in before if name.startswith("state.memory.storage")):
            np.testing.assert_array_equal(after[name][:, :32], before[name][:, :32])
    assert [len(each) for each in copies] == [4, 1, 2]
    assert [len({copy.tobytes() for copy in each}) for each in copies] == [1, 1, 1]
    # The episodes go on where they were, and both take the same steps in them.
    ones, twos = (logged_rows(tmp_path / count)[-1] for count in "12")
    assert ones["episodes"] == twos["episodes"] > 0
    assert not np.array_equal(copies[0][0], copies[2][0])


@pytest.mark.slow
def test_a_resume_in_parallel_is_exact_and_falls_back_where_devices_are_gone(tmp_path):
    whole = in_parallel("td3", out=tmp_path / "whole")
    with pytest.raises(StopHereError):
        in_parallel("td3", out=tmp_path / "cut", callback=stop_at(64))
    resume(tmp_path / "cut")
    assert_same_run(tmp_path / "cut", whole.path)

    config = whole.path / "config.json"
    config.write_text(json.dumps(whole.config | {"devices": 64}))
    with pytest.warns(UserWarning, match="the run had devices=64"):
        assert resume(whole.path, steps=192).summary["devices"] == 1


@pytest.mark.slow(in_ci="td3")
@pytest.mark.parametrize(("algorithm", "row"), [("ppo", 1), ("td3", 2)])
def test_a_member_of_a_batch_matches_its_seed_alone(algorithm, row, tmp_path):
    """Three seeds on two devices: two side by side, and one beside padding."""
    together = in_parallel(algorithm, num_seeds=3, devices=2, seed=5, out=tmp_path)
    alone = in_parallel(algorithm, seed=5 + row, devices=1)
    stored = jaxrl.load(tmp_path).policy(5 + row)
    chex.assert_trees_all_close(stored.state, alone.policy().state, rtol=2e-3, atol=2e-4)
    for name in ("episode_return", "critic_loss", "eval_return"):
        np.testing.assert_allclose(together.metrics[name][row], alone.metrics[name][0], 2e-3)
    assert len(set(together.metrics["critic_loss"][:, -1])) == 3


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_seeds_of_a_host_environment_are_spread_too():
    agent = small("ppo", batch_size=32)
    runs = [
        train(agent, "gym:Pendulum-v1", num_seeds=3, num_envs=2, devices=each, **SHORT)
        for each in (2, 1)
    ]
    chex.assert_trees_all_close(*(run.agent_state for run in runs), rtol=2e-3, atol=2e-4)
    np.testing.assert_allclose(*(run.metrics["episode_return"] for run in runs), rtol=2e-3)


@pytest.mark.slow
def test_networks_and_transitions_are_taken_over_in_parallel(tmp_path):
    source = in_parallel("td3", out=tmp_path / "source")
    source.save_replay(tmp_path / "replay.npz")
    taken = {"init_from": source.path, "replay_from": tmp_path / "replay.npz", "steps": 4}
    with pytest.warns(UserWarning, match="nothing will be learned"):
        run = in_parallel("td3", out=tmp_path / "run", **taken)
    chex.assert_trees_all_equal(run.agent_state.actor.params, source.agent_state.actor.params)
    assert run.save_replay(tmp_path / "more.npz") == 132
    assert int(run.policy().state.normalizer.obs.count) == 128 + 132


@pytest.mark.parametrize(
    ("algorithm", "cadence"), [("td3", (4, 1, 4)), ("ppo", (4, 512, None))], ids=str
)
def test_a_default_num_envs_grows_with_the_devices_at_the_same_updates_per_step(algorithm, cadence):
    config, _ = configure(algorithm, "Pendulum-v1", None, {"devices": 4, "preset": False})
    updates = getattr(config.agent, "updates_per_step", None)
    assert (config.run.num_envs, config.agent.update_every, updates) == cadence


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"devices": 5}, "JAX has 4 cpu device.*jax_num_cpu_devices"),
        ({"devices": 0}, "devices must be between 1"),
        ({"num_envs": 6}, "num_envs=6 is a total over the 4 devices"),
        ({"batch_size": 18}, "batch_size=18 is a total over the 4 devices"),
    ],
)
def test_what_cannot_be_divided_is_refused_before_anything_is_written(settings, message, tmp_path):
    with pytest.raises(jaxrl.InputError, match=message):
        in_parallel("td3", out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("env", "members", "count"),
    [("Pendulum-v1", 1, 1), ("brax:ant", 3, 3), ("CartPole-v1", 64, 2), ("Hopper-v5", 3, 1)],
)
def test_the_command_divides_the_cpu_for_seeds_of_compiled_tasks(env, members, count, monkeypatch):
    monkeypatch.setattr(cpu_devices, "usable_cores", lambda: 2)
    assert cpu_devices.fastest_cpu_devices(env, members) == count


@pytest.mark.slow
def test_an_update_that_averages_nothing_ends_the_run(monkeypatch):
    monkeypatch.setattr(replicas, "mean", lambda tree: tree)
    with pytest.raises(jaxrl.RunError, match="parameters differ between devices"):
        in_parallel("dqn")
