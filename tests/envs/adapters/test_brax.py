import base64
import json
import re
import shutil
import subprocess
import sys
import zlib

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.envs.adapters import brax as brax_family
from jaxrl.envs.adapters.brax_family import backend_of
from jaxrl.runs.config.file import read_config_file
from jaxrl.runs.config.resolve import resolve
from jaxrl.training.loop import Loop
from tests.probes import KEY, gather, small
from tests.runs.store import STORED
from tests.runs.tools import assert_same_run, resume, train

pytestmark = pytest.mark.slow
BACKENDS = ["generalized", "spring", "positional", "mjx"]
# Every environment and every back end once; benchmarks/checks/brax_matrix.py runs all pairs.
COVER = [
    (name, "generalized" if name == "swimmer" else BACKENDS[index % 4])
    for index, name in enumerate(brax_family.names())
]


def test_an_id_has_one_backend_however_it_is_built():
    task = "brax:inverted_pendulum"
    built = [
        jaxrl.make_env(task),
        resolve("ppo", task, {})[1],
        resolve("ppo", task, {"preset": False})[1],
        resolve(small("ppo"), task, {})[1],
        jaxrl.make_env("brax:goal_reacher"),
    ]
    assert {backend_of(env) for env in built} == {"spring"}


def test_a_run_that_stored_no_backend_repeats_on_generalized(tmp_path):
    stored = STORED / "0a4e118" / "ppo-brax"
    assert read_config_file(stored)["env.backend"] == "generalized"
    # The same text, as a user's own file, names only the ID.
    assert "env.backend" not in read_config_file(shutil.copy(stored / "config.json", tmp_path))


@pytest.mark.slow(in_ci="^(hopper|swimmer)-")
@pytest.mark.parametrize(("name", "backend"), COVER)
def test_every_environment_fits_the_loop(name, backend):
    agent, env = small("ppo"), jaxrl.make_env(f"brax:{name}", backend=backend)
    rollout = jax.eval_shape(Loop(agent, env, 2).init, agent, KEY).memory
    assert rollout.next_obs.shape == (16, 2, *env.spec.observation_space.shape)
    assert rollout.action.shape == (16, 2, env.brax_env.action_size)


@pytest.mark.slow(in_ci="spring")
@pytest.mark.parametrize("backend", BACKENDS)
def test_final_observations_are_true_and_starts_are_fresh(backend):
    env = jaxrl.make_env("brax:inverted_pendulum", backend=backend)
    _, rows, _ = jax.device_get(gather(small("ppo"), env, num_envs=4, steps=300))
    angle = np.abs(rows.next_obs[..., 1])
    np.testing.assert_array_equal(rows.terminated, angle > 0.2)
    starts = rows.obs[1:][rows.terminated[:-1]]
    assert len(np.unique(starts, axis=0)) == len(starts) > 20
    assert np.abs(starts[:, 1]).max() < 0.02
    going_on = ~rows.terminated[:-1]
    np.testing.assert_array_equal(rows.obs[1:][going_on], rows.next_obs[:-1][going_on])


@pytest.mark.exhaustive
def test_an_episodes_own_metrics_start_afresh():
    env = jaxrl.make_env("brax:reacher", backend="spring", max_episode_steps=3)
    state, rows, _ = gather(small("ppo"), env, num_envs=2, steps=3)
    assert rows.truncated[-1].all()
    assert not rows.terminated.any()
    assert (rows.reward < 0).all()
    assert not state.episodes.state.metrics["reward_dist"].any()


@pytest.mark.slow(in_ci="cuda")
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_run_on_brax_lowers_for_accelerators(platform):
    env = jaxrl.make_env("brax:inverted_pendulum", backend="spring")
    train = jax.jit(jax.vmap(jaxrl.make_train(small("td3"), env, steps=64, num_envs=2)))
    text = train.trace(jax.random.split(KEY)).lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.while" in text
    assert "callback" not in text


@pytest.mark.exhaustive
def test_a_brax_run_resumes_exactly_logs_its_metrics_and_shows_in_the_viewer(tmp_path):
    settings = {"env.backend": "spring", "env.max_episode_steps": 10, "log_every": 32}
    settings |= {"eval_every": 32}
    whole = train(small("ppo"), "brax:reacher", steps=64, out=tmp_path / "whole", **settings)
    train(small("ppo"), "brax:reacher", steps=32, out=tmp_path / "cut", **settings)
    assert_same_run(resume(tmp_path / "cut", steps=64).path, whole.path)
    rewards = whole.metrics["info/reward_dist"] + whole.metrics["info/reward_ctrl"]
    np.testing.assert_allclose(10 * rewards, whole.metrics["episode_return"], rtol=0.25)

    whole.render(tmp_path / "episode.html")
    packed = re.search('var system = "(.*)"', (tmp_path / "episode.html").read_text())[1]
    assert len(json.loads(zlib.decompress(base64.b64decode(packed)))["states"]["x"]) == 11


@pytest.mark.filterwarnings("ignore:Brax System")
def test_an_unwrapped_brax_object_is_taken_and_a_wrapped_one_refused():
    import brax.envs

    assert jaxrl.make_env(brax.envs.get_environment("fast")).spec.observation_space.shape == (2,)
    with pytest.raises(jaxrl.InputError, match="get_environment"):
        jaxrl.make_env(brax.envs.create("fast"))


@pytest.mark.parametrize(
    ("env_id", "settings", "message"),
    [
        ("brax:hoper", {}, "did you mean brax:hopper"),
        ("brax:hopper", {"backend": "sprung"}, "did you mean spring"),
        ("brax:hopper", {"helthy_reward": 1}, "did you mean healthy_reward"),
        ("brax:hopper", {"healthy_reward": "much"}, "must be a finite number"),
        ("brax:swimmer", {"backend": "spring"}, "Unsupported backend"),
    ],
)
def test_bad_input(env_id, settings, message):
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.make_env(env_id, **settings)


def test_building_prints_nothing_and_mujoco_leaves_no_log_file(tmp_path):
    code = (
        "import logging, jaxrl; jaxrl.make_env('brax:reacher', backend='spring'); import mujoco;"
        "logging.disable(); model = mujoco.MjModel.from_xml_string('<mujoco><worldbody><body>"
        '<joint/><geom size="1"/></body></worldbody></mujoco>\'); data = mujoco.MjData(model);'
        "data.qpos[:] = float('nan'); mujoco.mj_step(model, data)"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert not list(tmp_path.iterdir())
