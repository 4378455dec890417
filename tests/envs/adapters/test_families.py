"""The real environments of gymnax, Playground, ale-py and Gymnasium's MuJoCo."""

import sys

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.core.spaces import zeros
from jaxrl.envs.checked import checked_reset, checked_step
from jaxrl.envs.families import env_ids
from jaxrl.envs.host.episodes import HostEpisodes
from jaxrl.training.episode import record_episode
from tests.probes import KEY, gather, small
from tests.runs.tools import train

FIELDS = ("x", "x_dot", "theta", "theta_dot")


# The bandit downloads its digits.
@pytest.mark.parametrize("env_id", [each for each in env_ids("gymnax") if "MNIST" not in each])
def test_gymnax_environments_step_within_their_specs(env_id):
    env = jaxrl.make_env(env_id)

    def step():
        state, _ = checked_reset(env, KEY, env.params)
        return checked_step(env, state, zeros(env.spec.action_space), KEY, env.params)[1]

    assert jax.eval_shape(step).obs.shape == env.spec.observation_space.shape


@pytest.mark.parametrize("name", ["Breakout-MinAtar", "Catch-bsuite"])
def test_gymnax_draws_its_planes_or_its_own_figure(name):
    env = jaxrl.make_env(f"gymnax:{name}")
    picture = env.render(jax.jit(env.reset)(KEY, env.params)[0], env.params)
    assert (picture.dtype, picture.shape[2]) == (np.uint8, 3)
    assert len(np.unique(picture.reshape(-1, 3), axis=0)) >= 3


@pytest.mark.slow
def test_gymnax_gives_what_its_own_step_gives_and_takes_its_parameters():
    env = jaxrl.make_env("gymnax:CartPole-v1", gravity="20", max_episode_steps=600)
    assert (env.params["gravity"], env.spec.max_episode_steps) == (20, 600)
    _, rows, _ = jax.device_get(gather(small("ppo"), env, num_envs=1, steps=60))
    theirs = env.env.gymnax_env
    params = theirs.default_params.replace(gravity=20.0)
    state = type(theirs.reset(KEY, params)[1])(time=0, **dict.fromkeys(FIELDS, 0.0))
    assert rows.terminated.any()
    for obs, action, next_obs, ends in zip(*(x[:, 0] for x in rows[:2] + rows[3:5]), strict=True):
        now = state.replace(**dict(zip(FIELDS, obs, strict=True)))
        *_, terminated, _, info = theirs.step(KEY, now, action, params)
        np.testing.assert_allclose(info["final_observation"], next_obs, atol=1e-6)
        assert terminated == ends


@pytest.mark.slow
def test_playgrounds_cartpole_has_its_limit():
    assert jaxrl.make_env("playground:CartpoleBalance").spec.max_episode_steps == 1000
    env, agent = jaxrl.make_env("playground:CartpoleBalance", max_episode_steps=4), small("ppo")
    state = agent.init(KEY, env.spec)
    states, total = record_episode(agent, state, env, KEY, explore=False, limit=10)
    assert len(states) == 5
    assert 3.5 < total <= 4


def test_atari_reports_whole_raw_games_and_learns_from_clipped_lives():
    env, rng = jaxrl.make_env("atari:space_invaders"), np.random.default_rng(0)
    assert env.spec.observation_space == jaxrl.Box(0, 255, (4, 84, 84), np.uint8)
    with env.open(1) as games:
        episodes, rows = HostEpisodes(games, [0]), []
        while not episodes.ended[0]:
            before = episodes.obs
            step, figures = episodes.step(rng.integers(6, size=1, dtype=np.int32))
            np.testing.assert_array_equal(step.obs[:, :-1], before[:, 1:])
            rows.append((step.score[0], figures.reward[0], figures.terminated[0]))
        assert (episodes.obs != step.obs).any()
        assert not episodes.step(np.zeros(1, np.int32))[1].terminated[0]
    score, reward, terminated = np.array(rows).T
    assert score.max() >= 5
    np.testing.assert_array_equal(reward, score > 0)
    assert (terminated.sum(), figures.total_reward[0]) == (3, score.sum())


def test_scaled_atari_frames_are_the_bytes_over_255_in_final_observations_and_videos_too():
    def play(**settings):
        env = jaxrl.make_env("atari:pong", frame_size=42, max_episode_steps=60, **settings)
        with env.open(1) as games:
            episodes = HostEpisodes(games, [0])
            seen = [episodes.obs]
            while not episodes.ended[0]:
                seen.append(episodes.step(np.zeros(1, np.int32))[0].obs)
            return env.spec.observation_space, np.array([*seen, episodes.obs]), games.render()

    _, frames, picture = play()
    space, scaled, scaled_picture = play(scale_obs=True)
    assert space == jaxrl.Box(0, 1, (4, 42, 42), np.float32)
    np.testing.assert_array_equal(scaled, frames / np.float32(255), strict=True)
    np.testing.assert_array_equal(scaled_picture, picture, strict=True)


@pytest.mark.slow
def test_atari_trains_is_cut_at_its_limit_and_is_filmed():
    agent = small("dqn", cnn=["4/8/8"], cnn_features=8, replay_size=64, batch_size=4)
    run = train(agent, "atari:pong", steps=80, num_envs=2, **{"env.max_episode_steps": 120})
    assert 0 < np.nanmax(run.metrics["episode_length"]) <= 30
    assert run.metrics["replay_kept"][0, -1] == 1
    assert run.render().content.startswith(b"GIF")


def test_a_bare_name_is_gymnasiums_and_takes_its_arguments():
    env = jaxrl.make_env("Hopper-v5", exclude_current_positions_from_observation=False)
    assert (env.spec.observation_space.shape, env.spec.max_episode_steps) == ((12,), 1000)


@pytest.mark.parametrize(
    ("env_id", "module", "extra"),
    [
        ("atari:pong", "ale_py", "atari"),
        ("gymnax:CartPole-v1", "gymnax", "gymnax"),
        ("jumanji:Snake-v1", "jumanji", "jumanji"),
        ("craftax:Craftax-Symbolic-v1", "craftax.craftax_env", "craftax"),
        ("playground:CartpoleBalance", "mujoco_playground", "playground"),
        ("gym:Ant-v5", "gymnasium.envs.mujoco.ant_v5", "gym"),
    ],
)
def test_a_missing_family_names_its_extra(env_id, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(jaxrl.InputError, match=rf"pip install '\.\[{extra}\]'"):
        jaxrl.make_env(env_id)


@pytest.mark.parametrize(
    ("env_id", "settings", "message"),
    [
        ("atari:Pong", {}, "did you mean atari:pong"),
        ("atari:pong", {"stack_frames": 2}, "did you mean stacked_frames"),
        ("gymnax:Breakout", {}, "did you mean gymnax:Breakout-MinAtar"),
        ("jumanji:Snake", {}, "did you mean jumanji:Snake-v1"),
        ("jumanji:Snake-v1", {"time_limit": 0}, "time_limit"),
        ("craftax:Craftax-Symbolic", {}, "did you mean craftax:Craftax-Symbolic-v1"),
        ("playground:CartpoleBalance", {"ctrl_dt": "fast"}, "must be a finite number"),
        ("gim:Hopper-v5", {}, "did you mean gym:"),
        ("Hoper-v5", {}, "did you mean Hopper-v5"),
        ("gym:Hopper-v5", {"helthy_reward": 1}, "helthy_reward"),
        ("gym:Pendulum-v1", {"gg": 1}, "did you mean g"),
        ("gym:no_such_module:Thing-v0", {}, "cannot import no_such_module"),
        ("gym:Pendulum-v1", {"workers": -1}, "workers must be 0 or more"),
    ],
)
def test_bad_input(env_id, settings, message):
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.make_env(env_id, **settings)


def test_warp_needs_the_version_that_mjx_pins(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "1.0.0")
    with pytest.raises(jaxrl.InputError, match=r"in place of 1\.0\.0, needs the extra warp"):
        jaxrl.make_env("playground:CartpoleBalance", impl="warp")
