"""Runs on Gymnasium's environments: resuming, failing, masks and videos."""

import io
import multiprocessing
import threading

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.wrappers import TimeLimit
from PIL import Image

import jaxrl
from jaxrl.cli.main import main
from jaxrl.training.host import evaluate as host_evaluation
from tests.host_probes import FRAGILE, TAGGED, Doors, Fragile, Tagged, in_processes, tagged
from tests.probes import KEY, is_finite, small
from tests.runs.tools import resume, saved_arrays, saved_steps, train

# The same programs as in the adapters' tests, which the compilation cache then has.
AGENT = small("ddpg", warmup_steps=160)
SMALL = {"hidden": 16, "batch_size": 16, "replay_size": 1024, "warmup_steps": 160, "num_envs": 2}


@pytest.mark.slow
def test_a_resume_starts_fresh_episodes_and_joins_none(tmp_path):
    train(AGENT, TAGGED, steps=164, num_envs=2, out=tmp_path)
    run = resume(tmp_path, steps=176, **{"env.workers": 1})
    stored = {name.rpartition(".")[2]: x[0] for name, x in saved_arrays(tmp_path).items()}
    time, tag = stored["obs"][:88, :, 0], stored["obs"][:88, :, 1]
    assert time[80:85, 0].tolist() == [2, 0, 0, 1, 2]
    assert stored["truncated"][80:85, 0].tolist() == [True, True, False, False, True]
    assert len(np.unique(tag)) == (time == 0).sum()
    assert np.nanmin(run.metrics["episode_length"]) == np.nanmax(run.metrics["episode_return"]) == 3
    np.testing.assert_array_equal(jaxrl.load(tmp_path).evaluate(11), [[3] * 11])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "workers", "shown"),
    [
        ("raises", 0, ["host_probes.py", "StubbornError: the gears jammed"]),
        ("raises", 2, ["host_probes.py", "StubbornError: the gears jammed"]),
        ("dies", 2, ["died with signal 9"]),
    ],
)
def test_a_failure_leaves_a_traceback_a_checkpoint_and_no_process(
    how, workers, shown, tmp_path, capsys
):
    before = set(psutil.Process().children())
    settings = [f"{name}={value}" for name, value in SMALL.items()]
    settings += [f"env.how={how}", f"env.workers={workers}"]
    flags = [part for setting in settings for part in ("--set", setting)]
    assert main(["train", "ddpg", "--env", FRAGILE, *flags, "--out", str(tmp_path)]) == 1
    printed = capsys.readouterr().err
    assert all(text in printed for text in ["Traceback", "Stopped at step 98, and saved", *shown])
    assert saved_steps(tmp_path) == [98]
    assert set(psutil.Process().children()) == before


@pytest.mark.slow
def test_the_users_own_workers_are_ended_when_one_dies(tmp_path):
    with pytest.raises(jaxrl.EnvError):
        train(AGENT, in_processes(lambda: Fragile("dies")), out=tmp_path)
    assert saved_steps(tmp_path)
    assert not multiprocessing.active_children()


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_a_rollout(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(small("ppo"), FRAGILE, out=tmp_path, **{"env.how": "signals"})
    assert saved_steps(tmp_path) == [48]


@pytest.mark.slow
def test_one_nan_is_dropped_and_counted_and_steps_are_those_that_the_env_counted():
    env, seen = TimeLimit(Fragile("nan"), 3), []
    count = lambda row: seen.append((row["steps"], env.unwrapped.steps))  # noqa: E731
    run = train(small("ppo"), env, steps=96, log_every=16, callback=count)
    assert run.summary["dropped_transitions"] == 1
    assert is_finite(run.agent_state)
    # The last row comes after the evaluation.
    assert seen[:-1] == [(steps, steps) for steps in range(16, 96, 16)]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_masked_agents_never_try_a_closed_door_and_find_the_best(algorithm):
    agent = small(algorithm, gamma=0, learning_rate=0.02)
    run = train(agent, Doors, steps=1024, num_envs=4, **{"env.max_episode_steps": 5})
    policy, masks = run.policy(), np.eye(4)[:3] + np.eye(4)[0]
    assert policy([5, 6, 7], action_mask=masks).tolist() == [0, 1, 2]
    assert policy(7, action_mask=masks[1]) in (0, 1)
    with pytest.raises(jaxrl.InputError, match="action_mask="):
        policy(7)


@pytest.mark.slow
def test_a_video_shows_the_first_evaluation_episode():
    run = train(small("ppo"), "gym:Pendulum-v1", steps=16, **{"env.max_episode_steps": 6})
    recording = run.render()
    assert recording.episode_return == pytest.approx(run.evaluate()[0, 0], rel=1e-5)
    assert Image.open(io.BytesIO(recording.content)).n_frames == recording.steps + 1 == 7
    assert run.policy()(np.zeros(3)) in gymnasium.make("Pendulum-v1").action_space


@pytest.mark.slow
def test_an_endless_evaluation_is_cut_with_a_warning(monkeypatch):
    monkeypatch.setattr(host_evaluation, "_STEPS_WITHOUT_A_LIMIT", 20)
    env = jaxrl.make_env(Doors)
    with pytest.warns(UserWarning, match="cut after 20 steps"):
        returns = jaxrl.evaluate(small("dqn"), small("dqn").init(KEY, env.spec), env, KEY, 2)
    assert returns.shape == (2,)


def test_what_a_host_environment_cannot_do_is_refused():
    locked = Tagged()
    locked.lock = threading.Lock()
    with pytest.raises(jaxrl.InputError, match="cannot be copied"):
        train(AGENT, locked, eval_every=100)
    with pytest.raises(jaxrl.InputError, match="need 2 copies"):
        train(AGENT, tagged(), num_seeds=2)
    with pytest.raises(jaxrl.InputError, match="needs a pure-JAX environment"):
        jaxrl.make_train(AGENT, TAGGED, steps=1000)
