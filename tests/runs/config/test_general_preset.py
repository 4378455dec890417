"""The general presets: who gets one, and the rules that fit it to a task and to given sizes."""

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrl
from benchmarks.scores.untuned import mean_return
from benchmarks.small_tasks import Stage
from jaxrl.runs.config.general_preset import suite_action_repeat
from jaxrl.runs.config.presets import all_presets
from jaxrl.runs.config.stored import encode_config
from jaxrl.runs.train import configure
from jaxrl.training.loop import Loop
from tests.probes import UNIT, Probe, counter

ALGORITHMS = ["ppo", "sac", "td3", "ddpg"]
GENERAL = {name: all_presets()[name]["general"] for name in ALGORITHMS}


def task(observed=1, actions=UNIT, dt=None, limit=1000):
    env = counter(actions=actions)
    env.spec, env.dt = jaxrl.EnvSpec(jaxrl.Box(-1, 1, (observed,)), actions, limit), dt
    return env


def fitted(algorithm, env=None, **given):
    return encode_config(configure(algorithm, env or task(), None, given)[0])


def picked(config, names):
    return [config[name] for name in names.split()]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("env", [task(), "plant:cartpole", "py:benchmarks.small_tasks:Stage"])
def test_a_compiled_environment_gets_it_and_no_action_repeat(algorithm, env):
    config = fitted(algorithm, env)
    assert picked(config, "steps hidden") == picked(GENERAL[algorithm], "steps hidden")
    assert "env.action_repeat" not in config
    assert picked(fitted(algorithm, env, preset=False), "steps num_envs") == [100_000, 1]


@pytest.mark.parametrize("env", ["gym:Acrobot-v1", lambda: gymnasium.make("Acrobot-v1")])
def test_a_python_environment_gets_it_only_by_name(env):
    assert fitted("ppo", env)["num_envs"] == 1
    config = fitted("ppo", env, preset="general")
    assert picked(config, "num_envs short_episodes head") == [256, None, None]


@pytest.mark.parametrize("name", ["brax:*", "playground:*", "gymnax:*", "brax:walker2d"])
def test_a_task_without_a_preset_of_its_own_lends_the_general_one(name):
    assert fitted("sac", preset=name) == fitted("sac")


@pytest.mark.parametrize("name", ["brax:walker3d", "brax:ant,quick", "atari:*", "general,gpu"])
def test_an_unknown_preset_is_refused(name):
    with pytest.raises(jaxrl.InputError, match="sac preset"):
        fitted("sac", preset=name)


def test_an_accelerator_gets_larger_sizes(monkeypatch):
    asked = fitted("sac", preset="brax:ant,accelerator")
    names = "num_envs batch_size steps updates_per_step eval_batch"
    assert picked(asked, names) == [1024, 2048, 28_000_000, 3, 11]
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert fitted("sac") == asked
    assert picked(fitted("ppo"), "num_envs update_every batch_size") == [2048, 32, 4096]


def test_short_steps_keep_the_horizons_in_seconds():
    names = "gamma n_step noise_steps short_episodes"
    assert picked(fitted("sac", task(dt=0.05)), names) == [0.99, 3, 16, 200]
    assert picked(fitted("sac", task(dt=0.008)), names) == [0.99749, 12, 64, 800]
    assert picked(fitted("sac", task(dt=0.008), **{"env.action_repeat": 2}), "n_step") == [6]


def test_entropy_and_noise_go_by_the_actions_and_the_budget_by_the_observations():
    wide = task(observed=512, actions=jaxrl.Box(-1, 1, (5,)))
    names = "final_target_entropy steps replay_size"
    assert picked(fitted("sac", wide), names) == [-5, 3_500_000, 256_000]
    assert fitted("ppo", wide)["initial_log_std"] == 0.1


@pytest.mark.parametrize(
    ("env_id", "dt", "limit", "repeat"),
    [
        ("playground:FishSwim", 0.04, 1000, 2),
        ("playground:FishSwim", 0.04, 5, 1),
        ("brax:hopper", 0.008, 1000, 4),
        ("brax:ant", 0.05, 1000, 1),
        ("playground:Go1JoystickFlatTerrain", 0.002, 1000, 1),
    ],
)
def test_only_the_ids_of_a_suite_get_an_action_repeat(env_id, dt, limit, repeat):
    assert suite_action_repeat(env_id, task(dt=dt, limit=limit)) == repeat


def test_a_suites_action_repeat_is_stored_and_gives_way_to_the_users():
    def repeat_and_limit(**given):
        config, env = configure("td3", "brax:hopper", None, {"env.kernel": False} | given)
        return config.env_settings.get("action_repeat"), env.spec.max_episode_steps

    assert repeat_and_limit() == (4, 250)
    assert repeat_and_limit(**{"env.action_repeat": 1}) == (1, 1000)


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        ({"steps": 1_750_000}, [1_750_000, 64, 3, 32_000]),
        ({"steps": 2000}, [2000, 4, 3, 500]),
        ({"num_envs": 8}, [438_000, 8, 1, 16_009]),
        ({"num_envs": 1024}, [7_000_000, 1024, 24, 64_000]),
        ({"replay_size": 256}, [7_000_000, 8, 1, 64_000]),
    ],
)
def test_the_other_sizes_follow_the_given_ones(given, sizes):
    assert picked(fitted("sac", **given), "steps num_envs updates_per_step warmup_steps") == sizes


SIZES = st.sampled_from([1, 2, 3, 7, 8, 20, 64, 100, 128, 1000, 2048])


@settings(max_examples=150)
@given(
    st.sampled_from(["ppo", "td3"]),
    st.fixed_dictionaries(
        {},
        optional=dict.fromkeys(["num_envs", "update_every", "batch_size"], SIZES)
        | {"steps": st.integers(1, 10**9), "devices": st.just(2)},
    ),
    st.booleans(),
)
def test_sizes_that_work_without_a_preset_work_with_it_and_win(algorithm, given, is_recurrent):
    def config_of_loop(**more):
        cell = {"recurrent": "gru"} if is_recurrent and algorithm == "ppo" else {}
        config, env = configure(algorithm, task(), None, given | cell | more)
        Loop(config.agent, env, config.run.num_envs)
        return encode_config(config)

    try:
        config_of_loop(preset=False)
    except jaxrl.InputError:
        return
    config = config_of_loop()
    assert config | given == config


@pytest.mark.parametrize(
    ("algorithm", "given", "left_out"),
    [
        ("td3", {"noise": "ou"}, {"noise_steps": None, "noise_scale": None}),
        ("td3", {"noise_scale": 0.01}, {"min_noise_scale": None}),
        ("sac", {"target_entropy": -3}, {"final_target_entropy": None}),
        ("sac", {"critic_atoms": 5, "value_min": 0, "value_max": 9}, {"normalize_reward": False}),
        ("ppo", {"hidden": [8]}, {"critic_hidden": None}),
        ("ppo", {"head": "gaussian"}, {"initial_log_std": 0, "entropy_coef": 0}),
        ("td3", {"critic": nn.Dense(1)}, {"num_critics": 2}),
        ("ppo", {"head": "tanh_gaussian"}, {"initial_log_std": 0.5}),
        ("sac+icm", {}, {"n_step": 1}),
    ],
)
def test_what_would_contradict_the_user_is_left_out(algorithm, given, left_out):
    config = fitted(algorithm, **given)
    assert config | left_out == config


def test_a_goal_task_keeps_its_episodes_and_under_hindsight_its_rewards():
    config = fitted("td3+her", "PointReach-v0")
    assert picked(config, "short_episodes normalize_reward n_step") == [None, False, 3]


class Teacher(jaxrl.TD3):
    def choose_episodes(self, state, key, count, last):
        return jaxrl.EpisodeChoice()


def test_a_curriculum_is_shown_no_short_episodes():
    config = fitted(f"py:{__name__}:Teacher")
    assert picked(config, "short_episodes n_step") == [None, 3]


@pytest.mark.parametrize("scale", [1e-7, 1e-3, 1e6])
def test_observations_and_rewards_look_alike_in_any_units(scale):
    def normalized(scale):
        env = Probe(lambda time: 0.0, lambda time, action: 0.0)
        agent = configure("sac", env, None, {})[0].agent
        values = scale * jnp.arange(5.0)[None]
        flags = jnp.zeros((1, 5), bool)
        obs = values[..., None]
        rows = jaxrl.Transition(obs, obs, values, obs, flags, flags, ~flags, running_return=values)
        rows = agent.init_normalizer(env.spec).observe(rows).normalize(rows)
        return rows.obs[0, :, 0], rows.reward[0]

    expected = np.array([np.arange(-2, 3), np.arange(5)]) / 2**0.5
    np.testing.assert_allclose(normalized(scale), expected, atol=1e-5)


@pytest.mark.slow(in_ci="ppo|sac")
@pytest.mark.usefixtures("full_compiler")
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_short_run_learns_a_task_in_odd_units(algorithm):
    env, steps = Stage(), 400_000 if algorithm == "ppo" else 16_000
    policy = jaxrl.train(algorithm, env, steps=steps, eval_every=0, progress=False).policy()
    written = mean_return(env, lambda obs, _: env.control(obs))
    assert mean_return(env, lambda obs, _: policy(obs)) > 0.8 * written
