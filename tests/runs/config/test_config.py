import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl
from jaxrl.envs.adapters.gym import is_registered
from jaxrl.envs.families import env_ids
from jaxrl.envs.registry import env_settings
from jaxrl.runs.config.presets import all_presets, chosen_preset, preset
from jaxrl.runs.config.resolve import resolve
from jaxrl.runs.config.stored import decode_config, decode_spec, encode_config, encode_spec
from jaxrl.training.loop import Loop
from tests.probes import SINGLE, task_for

PRESETS = all_presets()
OF_KIND = {"legged": "playground:Go1Getup", "arms": "playground:PandaPickCube"}


@pytest.mark.parametrize(
    ("algorithm", "env_id"),
    [(name, env) for name, tasks in PRESETS.items() for env in tasks if "general" not in env],
)
def test_every_preset_makes_a_loop(algorithm, env_id, monkeypatch):
    key = env_id
    env_id = OF_KIND.get(key.partition(",")[0], key.partition(",")[0])
    if key.endswith(",accelerator"):
        assert preset(algorithm, env_id) != PRESETS[algorithm][key]
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    # The task lends its name only; a real one would take seconds to build.
    settings = PRESETS[algorithm][key]
    if key.endswith(",quick"):
        assert chosen_preset(key, algorithm, None, {}) == settings != preset(algorithm, env_id)
    else:
        assert preset(algorithm, env_id.replace("*", "any"), settings) == settings
    prefix, _, name = env_id.rpartition(":")
    assert name == "*" or env_id in env_ids(prefix) or (prefix == "gym" and is_registered(name))
    own = {name: value for name, value in settings.items() if not name.startswith("env.")}
    assert own == settings or set(settings) - set(own) <= {f"env.{x}" for x in env_settings(env_id)}
    task = task_for(algorithm) if algorithm in ("i3q", "maddpg", "mappo") else "PointReach-v0"
    if "stacked_frames" in own:
        task, own = env_id, settings
    config, env = resolve(algorithm, task, own | {"preset": False})
    assert Loop(config.agent, env, config.run.num_envs).warmup_steps < config.run.steps
    stored = encode_config(config)
    assert stored | own == stored


def test_a_family_may_have_its_own_general_preset():
    of_family = PRESETS["sac"]["mjx:*,general"]
    for choice, env_id in (True, "mjx:Ant-v5"), ("general", "mjx:Ant-v5"), ("mjx:*", None):
        assert chosen_preset(choice, "sac", env_id, {}).settings == of_family
    assert chosen_preset(True, "sac", "brax:ant", {}).settings != of_family
    agent = resolve("sac", "mjx:Hopper-v5", {})[0].agent
    assert (agent.n_step, agent.final_target_entropy, agent.short_episodes) == (2, -3, None)


def test_a_preset_inherits_from_its_own_algorithm_another_and_shared_parts():
    ddpg = PRESETS["ddpg"]["general"]
    assert (ddpg["n_step"], ddpg["noise_scale"], ddpg["short_episodes"]) == (4, 0.6, 200)
    assert ddpg.keys() == PRESETS["td3"]["general"].keys()
    assert "shared" not in PRESETS


def test_settings_beat_the_preset_which_beats_the_defaults():
    config, _ = resolve("td3", "Pendulum-v1", {"gamma": "0.5", "steps": "5k"})
    assert (config.agent.gamma, config.agent.schedule_steps) == (0.5, 5000)
    assert (
        config.agent.hidden == tuple(preset("td3", "Pendulum-v1")["hidden"]) != jaxrl.TD3().hidden
    )
    assert config.agent.target_noise_clip == jaxrl.TD3().target_noise_clip


def test_gymnasiums_tasks_find_their_presets_by_any_name():
    assert preset("ppo", "Hopper-v5") == PRESETS["ppo"]["gym:Hopper-v5"]
    assert preset("dqn", "gym:CartPole-v1") == PRESETS["dqn"]["CartPole-v1"]


def test_a_preset_is_lent_by_name_without_its_environments_settings():
    config, _ = resolve("ppo", "Pendulum-v1", {"preset": "brax:pusher"})
    assert (config.run.steps, config.env_settings) == (PRESETS["ppo"]["brax:pusher"]["steps"], {})
    config, _ = resolve("td3", "Driving-v0", {"preset": "Driving-v0,env.resolution=full"})
    assert (config.agent.cnn_features, config.env_settings) == (0, {"resolution": "full"})
    with pytest.raises(jaxrl.InputError, match="did you mean Driving-v0"):
        resolve("td3", "Pendulum-v1", {"preset": "Driving"})
    with pytest.raises(jaxrl.InputError, match="for an agent object"):
        resolve(jaxrl.TD3(), "Pendulum-v1", {"preset": "Driving-v0"})


def test_an_agent_object_gets_no_preset():
    config, _ = resolve(jaxrl.TD3(), "Pendulum-v1", {})
    assert config.agent == jaxrl.TD3(schedule_steps=config.run.steps)


@given(
    st.sampled_from(SINGLE),
    st.fixed_dictionaries(
        {},
        optional={
            "gamma": st.floats(0, 1),
            "hidden": st.lists(st.integers(1, 512), max_size=3),
            "critic_learning_rate": st.none() | st.floats(1e-9, 1),
            "normalize_obs": st.booleans(),
            "learning_rate_decay": st.sampled_from([None, "linear", "cosine"]),
            "steps": st.integers(1, 2**40),
            "env.gravity": st.floats(0, 20),
        },
    ),
)
def test_a_config_is_the_same_from_text_and_after_storage(algorithm, settings):
    config, env = resolve(algorithm, "Pendulum-v1", settings)
    as_text = {name: str(value) for name, value in settings.items()}
    typed, typed_env = resolve(algorithm, "Pendulum-v1", as_text)
    assert (typed.agent, typed.run, typed_env.params) == (config.agent, config.run, env.params)
    assert decode_config(json.loads(json.dumps(encode_config(config))), None) == config


@pytest.mark.parametrize(
    "spec",
    [
        jaxrl.make_env("CartPole-v1").spec,
        jaxrl.EnvSpec(jaxrl.Box(0, 255, (4, 4, 3), np.uint8), jaxrl.Box([0.1, -3], [0.7, 0]), 5),
        jaxrl.EnvSpec(jaxrl.Box(-np.inf, np.inf, ()), jaxrl.Discrete(3), 5),
        jaxrl.EnvSpec(
            {"a": (jaxrl.Discrete(2, start=-1), jaxrl.MultiBinary((2, 2)))},
            jaxrl.MultiDiscrete([2, 3], start=[1, 0]),
        ),
    ],
)
def test_a_spec_survives_strict_json(spec):
    assert decode_spec(json.loads(json.dumps(encode_spec(spec), allow_nan=False))) == spec


@pytest.mark.parametrize(
    ("given", "keeps"),
    [
        ({}, True),
        ({"actor": "own"}, False),
        ({"head": None}, False),
        ({"actor": "own", "head": "tanh_gaussian"}, True),
    ],
)
def test_a_presets_head_and_its_entropy_bonus_give_way_to_the_users(given, keeps):
    found = chosen_preset("playground:CheetahRun,quick", "ppo", None, given)
    assert ("head" in found, "entropy_coef" in found, found["clip_range"]) == (keeps, keeps, 0.3)
