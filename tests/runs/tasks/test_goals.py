"""Whole runs with add-ons."""

import shutil

import numpy as np
import pytest

import jaxrl
from tests.probes import KEY, small
from tests.runs.tools import StopHereError, assert_same_run, resume, stop_at, train

SMALL = {
    "preset": False,
    "hidden": [16],
    "batch_size": 16,
    "replay_size": 128,
    "warmup_steps": 32,
    "icm_hidden": [8],
    "gan_generator_hidden": [8],
    "gan_discriminator_hidden": [8],
    "gan_steps": 2,
    "new_goals": 3,
    "old_goals": 1,
    "goals_every": 64,
    "steps": 256,
    "num_envs": 4,
    "log_every": 64,
    "eval_every": 128,
    "env.max_episode_steps": 3,
    "env.tolerance": 0.8,
}


def with_everything(**settings):
    return train("td3+her+icm+goalgan", "PointReach-v0", **SMALL | settings)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return with_everything(out=tmp_path_factory.mktemp("whole"), num_seeds=2)


@pytest.mark.slow
def test_a_resume_is_exact(whole, tmp_path):
    with pytest.raises(StopHereError):
        with_everything(out=tmp_path, num_seeds=2, callback=stop_at(192))
    resume(tmp_path)
    assert_same_run(tmp_path, whole.path)


@pytest.mark.slow
def test_the_logs_and_pictures_follow_the_goals(whole):
    names = "success_rate", "eval_success_rate", "intrinsic_reward", "good_goals", "archived_goals"
    assert all(np.isfinite(whole.metrics[name][:, -1]).all() for name in names)
    assert whole.metrics["archived_goals"][:, -1].min() > 0
    drawn = whole.plot().axes[1].lines[1].get_ydata()
    assert drawn[-1] == pytest.approx(np.mean(whole.summary["eval_success_rate"]))
    pictures = {x.name: x.read_bytes() for x in (whole.path / "goals").iterdir()}
    assert sorted(pictures) == ["0.png", "128.png", "256.png"]
    assert pictures["128.png"] != pictures["256.png"]


@pytest.mark.slow
def test_a_stored_run_is_rated_and_drawn_by_goal(whole):
    run = jaxrl.load(whole.path)
    rates = run.success_rates([[0, 0], [1, 1]], episodes=200)
    # Starts are uniform, and a raw policy moves little: the discs' shares of the square.
    np.testing.assert_allclose(rates, [[0.5, 0.125]] * 2, atol=0.15)
    panel = run.plot_goals().axes[1]
    goals = np.concatenate([dots.get_offsets() for dots in panel.collections[:0:-1]])
    np.testing.assert_array_equal(goals, run.agent.current_goals(run.policy(1).state))


@pytest.mark.exhaustive
@pytest.mark.slow
def test_replicas_share_one_curriculum_and_go_on_as_one(tmp_path):
    """A run ends with an error if its replicas differ at all."""
    run = with_everything(out=tmp_path / "4", devices=4, eval_every=0)
    later = resume(shutil.copytree(run.path, tmp_path / "1"), devices=1, steps=320)
    assert later.policy().state.add_ons["goalgan"].round.number == 5
    assert later.metrics["archived_goals"][0, -1] >= run.metrics["archived_goals"][0, -1] > 0


@pytest.mark.slow
def test_success_is_rated_for_each_goal():
    agent, env = small("td3"), jaxrl.make_env("PointUMaze-v0", max_episode_steps=2)
    state = agent.init(KEY, env.spec)
    assert jaxrl.success_rates(agent, state, env, KEY, [[4, 4], [0, 0.1]], 3).tolist() == [0, 1]
    with pytest.raises(jaxrl.InputError, match=r"goal \[9.0, 0.0\] is outside"):
        jaxrl.success_rates(agent, state, env, KEY, [[9, 0]])


@pytest.mark.slow
def test_a_maze_of_gymnasium_robotics_trains_and_resumes(tmp_path):
    settings = {"env.max_episode_steps": 5, "env.continuing_task": False}
    agent = jaxrl.with_her(small("sac", updates_per_step=2))
    train(agent, "PointMaze_UMaze-v3", steps=48, eval_every=0, out=tmp_path, **settings)
    run = resume(tmp_path, steps=64)
    assert np.isfinite(run.metrics["critic_loss"][0, -1])
    assert run.summary["eval_success_rate"] == [0]


@pytest.mark.slow
@pytest.mark.usefixtures("full_compiler")
def test_hindsight_flips_bits_where_dqn_without_relabelling_cannot():
    settings = {"env.bits": 16, "steps": 128_000, "hidden": [128], "learning_rate": 5e-3}
    result = jaxrl.sweep(
        "dqn+her", "BitFlip-v0", grid={"her_ratio": [4, 0]}, eval_every=0, progress=False,
        num_seeds=1, batch_size=64, target_every=1000, eval_episodes=100, **settings,
    )  # fmt: skip
    with_her, without = (result.run(x).summary["eval_success_rate"][0] for x in (0, 1))
    assert with_her > 0.9 > 0.2 > without
