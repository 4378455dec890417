"""`+curriculum`, on a task that succeeds up to a known height."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.runs.train import configure
from tests.probes import KEY, UNIT, fit, gather, small
from tests.runs.tools import assert_same_run, resume, train


class Hurdle(jaxrl.Environment):
    """Shows its height, and pays minus that. An episode is one step."""

    spec = jaxrl.EnvSpec(jaxrl.Box(-np.inf, np.inf, (1,)), UNIT, 5)
    params = {"height": 100.0, "reach": 2.5}  # noqa: RUF012

    def reset(self, key, params):
        return (), jnp.array([params["height"]])

    def step(self, state, action, key, params):
        info = {"is_success": params["height"] < params["reach"]}
        return (), jaxrl.TimeStep(jnp.zeros(1), -params["height"], True, info=info)


def heights(curriculum="height:0/4", count=1, steps=8, reach=2.5, **settings):
    agent = jaxrl.with_curriculum(small("ppo"), curriculum=curriculum, levels=5, **settings)
    _, played, metrics = gather(agent, jaxrl.make_env(Hurdle(), reach=reach), count, steps)
    return np.asarray(played.obs[..., 0]), metrics


def test_a_success_moves_up_a_failure_down_and_both_are_logged():
    seen, metrics = heights("height:10/2", reach=11, steps=5)
    assert seen[:, 0].tolist() == [10, 8, 6, 4, 2]
    assert (metrics["episode_level"], metrics["episode_params/height"]) == (2, 6)
    assert heights()[0][:, 0].tolist() == [0, 1, 2, 3, 2, 3, 2, 3]
    assert not heights(reach=-1)[0].any()


def test_returns_take_the_place_of_success_and_one_in_between_stays():
    seen, _ = heights(promote_return=-1.5, demote_return=-2.5)
    assert seen[:, 0].tolist() == [0, 1, 2, 2, 2, 2, 2, 2]


def test_past_the_top_each_environment_draws_a_level():
    seen, _ = heights(count=1000, steps=6, reach=9)
    assert (seen[4] == 4).all()
    np.testing.assert_allclose(np.bincount(seen[5].astype(int)), [200] * 5, rtol=0.2)


def test_a_range_widens_with_the_level():
    seen, _ = heights({"height": (1, (-3, 9))}, count=2000, steps=5, reach=10)
    ends = np.transpose([seen.min(axis=1), seen.max(axis=1)])
    np.testing.assert_allclose(ends, [(1, 1), (0, 3), (-1, 5), (-2, 7), (-3, 9)], atol=0.05)


def test_a_delay_grows_in_whole_steps():
    agent = jaxrl.with_curriculum(
        small("ppo"), curriculum="action_delay:0/3", levels=5, promote_return=-1e9
    )
    env = jaxrl.make_env("Pendulum-v1", action_delay=3, max_episode_steps=1)
    assert gather(agent, env, 1, 5)[2]["episode_params/action_delay"] == pytest.approx(8 / 5)


@pytest.mark.slow
def test_a_resumed_run_is_exact_and_evaluations_have_the_tasks_own_values(tmp_path):
    settings = {"curriculum": "height:0/1..4", "preset": False, "hidden": 8, "update_every": 4}
    settings |= {"batch_size": 8, "num_envs": 4, "steps": 64, "checkpoint_every": 32}
    whole = train("ppo+curriculum", f"py:{__name__}:Hurdle", out=tmp_path / "whole", **settings)
    cut = shutil.copytree(whole.path, tmp_path / "cut")
    shutil.rmtree(cut / "checkpoints" / "64")
    (cut / "summary.json").unlink()
    resume(cut)
    assert_same_run(cut, whole.path)
    assert whole.metrics["episode_level"][0, -1] > 4
    assert (whole.evaluate() == -100).all()


def test_the_general_preset_takes_it_and_cuts_no_episode_short():
    config, _ = configure("ppo+curriculum", "brax:ant", None, {"curriculum": "body_mass:1/2"})
    assert (config.agent.head, config.agent.short_episodes) == ("tanh_gaussian", None)


@pytest.mark.parametrize(
    ("env", "curriculum", "message"),
    [
        (Hurdle(), (), "needs the setting curriculum=NAME:EASY/HARD"),
        (Hurdle(), "height:1", "curriculum takes NAME:EASY/HARD"),
        (Hurdle(), "height:1/tall", "curriculum's height"),
        (Hurdle(), {"height": 3}, r"maps height to \(easy, hard\)"),
        (Hurdle(), "hieght:0/1", "height"),
        (Hurdle(), "obs_delay:0/2", "give env.obs_delay"),
        (jaxrl.make_env(Hurdle(), obs_delay=1), "obs_delay:0/2", "between 0 and the value of"),
        ("Pendulum-v1", "mass:1/2", "reports no is_success, so give a promote_return"),
        ("Pendulum-v1", "mass:1/-2", "mass must be"),
    ],
)
def test_a_curriculum_that_cannot_work_is_refused(env, curriculum, message):
    with pytest.raises(jaxrl.InputError, match=message):
        jax.eval_shape(
            lambda: fit(jaxrl.with_curriculum(small("ppo"), curriculum=curriculum), env, 32, 1, KEY)
        )
