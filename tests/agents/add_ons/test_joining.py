import dataclasses
import pickle

import jax
import pytest

import jaxrl
from jaxrl.agents.registry import algorithm_name, make_agent
from jaxrl.runs.config.presets import all_presets, chosen_preset, preset
from jaxrl.runs.config.settings import split_settings
from jaxrl.runs.train import configure


def test_the_agent_keeps_its_class_its_settings_and_its_own_defaults():
    agent = jaxrl.with_her(jaxrl.DDPG(gamma=0.5), her_ratio=2, tau=0.1)
    assert isinstance(agent, jaxrl.DDPG)
    assert (agent.gamma, agent.her_ratio, agent.tau, agent.normalize_obs) == (0.5, 2, 0.1, True)
    assert {x.name: x.default for x in dataclasses.fields(agent)}["hidden"] == (100, 100)


def test_the_order_of_joining_does_not_matter():
    first = jaxrl.with_her(jaxrl.with_icm(jaxrl.TD3()))
    second = make_agent("TD3 + her+icm")
    assert first == second
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert algorithm_name(first) == "td3+her+icm"


def test_a_joined_agent_is_pickled_and_passes_through_jit():
    agent = jaxrl.with_goals(jaxrl.with_icm(jaxrl.PPO(), icm_scale=0.25), [[1, 2], [3, 4]])
    assert pickle.loads(pickle.dumps(agent)) == agent
    assert jax.jit(lambda agent: agent.icm_scale * len(agent.goals))(agent) == 0.5


def test_a_users_own_class_takes_add_ons():
    class Mine(jaxrl.TD3):
        tau: float = 0.25

    agent = jaxrl.with_her(Mine())
    assert (algorithm_name(agent), agent.tau) == ("Mine+her", 0.25)


def test_the_nearest_preset_applies():
    presets = all_presets()
    assert preset("td3+per", "Pendulum-v1") == presets["td3"]["Pendulum-v1"]
    assert preset("ddpg+her+icm", "PointReach-v0") == presets["ddpg+her"]["PointReach-v0"]
    assert preset("ddpg+her", None) == presets["ddpg+her"]["*"]
    assert preset("ddpg", None) == {}


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "message"),
    [
        ("ddpg+her", "Pendulum-v1", {}, r"\+her needs .* no achieved_goal and no desired_goal"),
        ("td3+her", "gym:Pendulum-v1", {}, r"\+her needs .* no achieved_goal"),
        ("td3+goalgan", "Pendulum-v1", {}, r"\+GoalGAN needs .* no achieved_goal"),
        ("dqn+goalgan", "BitFlip-v0", {}, "needs a bounded Box of floats"),
        ("ppo+her", "PointReach-v0", {}, "PPO has none"),
        ("td3+hr", "PointReach-v0", {}, "did you mean her"),
        ("td3+her+her", "PointReach-v0", {}, r"has \+her already"),
        ("td3+goals+goalgan", "PointReach-v0", {}, "chooses goals already"),
        ("td3", "PointReach-v0", {"her_ratio": 4}, r"her_ratio.*\+her"),
        ("td3+her", "PointReach-v0", {"her_strategy": "futur"}, "her_strategy"),
        ("td3+her", "PointReach-v0", {"normalize_reward": True}, "cannot take normalize_reward"),
        ("td3+her", "PointReach-v0", {"env.action_repeat": 2}, "cannot take action_repeat"),
        ("td3+icm", "Pendulum-v1", {"n_step": 3}, "needs n_step=1"),
        ("td3+goals", "PointReach-v0", {"goals": [[0, 2]]}, r"goal \[0.0, 2.0\] is outside"),
        ("td3+goals", "PointReach-v0", {"goals": [[0, 0, 0]]}, "rows of 2 finite numbers"),
        ("td3+goalgan", "PointReach-v0", {"goal_min_success": 0.8}, "must be below"),
    ],
)
def test_what_makes_no_sense_is_refused_by_name(algorithm, env, settings, message, tmp_path):
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.train(algorithm, env, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_every_preset_is_valid():
    for algorithm in (name for name in all_presets() if "+" in name):
        for env_id in all_presets()[algorithm]:
            task = "PointReach-v0" if "*" in env_id else env_id
            config, _ = configure(algorithm, task, None, {"preset": env_id})
            assert algorithm_name(config.agent) == algorithm


@pytest.mark.parametrize("add_on", ["per", "her", "icm", "goals", "goalgan"])
def test_an_add_on_takes_every_preset_that_it_falls_back_on(add_on):
    for base in ("ddpg", "td3", "sac", "flashsac", "dqn"):
        algorithm = f"{base}+{add_on}"
        for task in all_presets()[base]:
            found = chosen_preset(task, algorithm, None, {})
            for_agent, _, _ = split_settings(found.settings if task.endswith("general") else found)
            assert algorithm_name(make_agent(algorithm).replace(**for_agent)) == algorithm
