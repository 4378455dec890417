"""Whole runs on images and vectors together."""

import io

import jax
import numpy as np
import pytest
from PIL import Image

import jaxrl
from jaxrl.runs.config.resolve import resolve
from jaxrl.training.loop import Loop
from tests.docs.pages import run_python
from tests.probes import KEY, Flicker, is_finite, small
from tests.runs.tools import (
    StopHereError,
    assert_same_run,
    resume,
    saved_arrays,
    stop_at,
    train,
)

pytestmark = pytest.mark.slow


@pytest.mark.exhaustive
def test_the_full_size_network_takes_training_steps():
    settings = {"env.resolution": "full", "batch_size": 2, "warmup_steps": 2, "replay_size": 8}
    config, env = resolve("td3", "Driving-v0", settings)
    agent, loop = config.agent, Loop(config.agent, env, 1)
    shapes = jax.eval_shape(loop.init, agent, KEY).agent
    kernels = [x.shape for x in jax.tree.leaves(shapes.critic.params[0]) if x.ndim > 1]
    features = 2 * 9 * 128 + 3 * 3 * 32 + 7 + 5
    assert kernels == [
        *[(features + 2, 256), (258, 256), (258, 1)],
        *[(5, 5, 12, 32), (5, 5, 32, 32), (5, 5, 32, 64), (3, 3, 64, 64), (3, 3, 64, 128)],
        *[(4, 4, 4, 8), (4, 4, 8, 16), (3, 3, 16, 16), (3, 3, 16, 32)],
    ]

    before = jax.jit(loop.init)(agent, KEY)
    after, metrics = jax.jit(loop.chunk)(agent, before, 5)
    assert metrics["updates"] == 3
    assert is_finite(after.agent)
    learned = ((x.agent.actor.params, x.agent.critic.params) for x in (before, after))
    assert not any(jax.tree.leaves(jax.tree.map(np.array_equal, *learned)))


def test_a_seed_repeats_bit_for_bit_and_its_frames_are_resumed_exported_and_drawn(tmp_path):
    agent = small("td3", cnn="depth:2/9/9,map:", cnn_features=0, replay_size=200, n_step=2)
    settings = {"steps": 320, "num_envs": 2, "log_every": 80, "env.max_episode_steps": 25}
    run = train(agent, "Driving-v0", out=tmp_path / "whole", **settings)
    with pytest.raises(StopHereError):
        train(agent, "Driving-v0", out=tmp_path / "cut", callback=stop_at(160), **settings)
    resume(tmp_path / "cut")
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    assert {"success_rate", "final_info/collision", "final_info/stall"} <= run.metrics.keys()
    assert saved_arrays(run.path)["state.memory.frames.ring.depth"].dtype == np.uint8

    assert run.save_replay(tmp_path / "replay.npz") == 200
    rows = dict(np.load(tmp_path / "replay.npz"))
    goes_on = ~(rows["terminated"] | rows["truncated"])[:-1]
    for name in ("depth", "map"):
        obs, next_obs = rows[f"obs.{name}"], rows[f"next_obs.{name}"]
        np.testing.assert_array_equal(obs[:, 1:], next_obs[:, :-1])
        np.testing.assert_array_equal(obs[1:][goes_on], next_obs[:-1][goes_on])
        assert (obs != next_obs).any()

    film = Image.open(io.BytesIO(run.render().content))
    assert (film.size, film.n_frames > 1) == ((1010, 400), True)


@pytest.mark.exhaustive
def test_images_that_are_no_stacks_get_a_warning_on_several_devices_too():
    agent = small("dqn", stacked_frames=2, cnn=(), replay_size=128)
    with pytest.warns(UserWarning, match="keeps only .* stacked_frames=0") as caught:
        run = train(agent, Flicker(), steps=256, num_envs=2, devices=2, **{"env.action_repeat": 2})
    assert len(caught) == 1
    # The ring has 72 frames for 64 rows, which bring two each, and three at a start.
    assert run.metrics["replay_kept"][0, -1] == pytest.approx(72 / 2.1 / 64, abs=0.04)


def test_the_preset_trains_on_the_manuals_gymnasium_twin():
    run = run_python("docs/driving.md")["run"]
    state = run.policy().state
    assert state.spec.observation_space == jaxrl.make_env("Driving-v0").spec.observation_space
    assert run.agent.cnn == resolve("td3", "Driving-v0", {})[0].agent.cnn
    assert (np.sum(run.metrics["updates"]), run.metrics["replay_kept"][0, -1]) == (30, 1)
    assert is_finite(state)
