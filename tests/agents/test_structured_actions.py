"""Agents, runs and exports with Dict and Tuple actions, and with joint masks."""

import math
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl
from benchmarks.gearbox import Gearbox
from benchmarks.scores.mixed_actions import controller_return, mean_return, through_onnx
from jaxrl import Box, Discrete, EnvSpec, InputError, MultiBinary, MultiDiscrete
from jaxrl.agents.parts.q_network import allowed_outputs
from jaxrl.export import write_controller
from jaxrl.networks.heads import GaussianHead, HybridHead, MultiCategoricalHead
from jaxrl.runs.storage.replay_file import read_replay_file, write_replay_file
from jaxrl.testing import check_agent, check_env
from tests.export.policies import draw_observations, random_policy, run_model
from tests.probes import KEY, UNIT, Probe, counter, fit, gather, small
from tests.runs.tools import StopHereError, assert_same_run, resume, stop_at, train

MIXED = {"gear": Discrete(3, start=1), "pedals": (Box(0, 4, ()), Box(-2, 0, (2,)))}
CHOICES = {"a": Discrete(3, start=1), "b": (Discrete(2),)}
BOXES = {"a": Box(0, 4, ()), "b": (Box(-2, 0, (1,)),)}


def bandit(actions, reward=lambda action: 0.0):
    return Probe(lambda time: 0.0, lambda time, action: reward(action), 1, actions=actions)


class Gears(gymnasium.Env):
    """Pays the gear, and fails on an action outside its space or its mask."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Dict(
        gear=spaces.Discrete(3, start=1),
        pedals=spaces.Tuple([spaces.Box(0, 0.1, (), np.float64), spaces.MultiBinary(1)]),
    )

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), self.info()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert action["gear"] == 2
        self.time += 1
        return np.zeros(1, np.float32), float(action["gear"]), self.time == 3, False, self.info()

    def info(self):
        return {"action_mask": {"pedals": (None, np.ones(2)), "gear": np.array([0, 1, 0])}}

    def render(self):
        return np.full((16, 16, 3), 50 * self.time, np.uint8)


def test_the_hybrid_head_adds_up_its_parts():
    head = HybridHead(MultiCategoricalHead((3,)), GaussianHead(1, 0.0))
    outputs = jnp.array([[9.0, 0.0, math.log(3), 1.5]])
    policy = head(head.init(), outputs, jnp.array([[False, True, True]]))
    normal = 0.5 * math.log(2 * math.pi)
    choice_entropy = -0.25 * math.log(0.25) - 0.75 * math.log(0.75)
    assert policy.mode().tolist() == [[2, 1.5]]
    assert policy.to_action(policy.mode()).tolist() == [[2, 1]]
    assert policy.log_prob(jnp.array([[1, 3.5]]))[0] == pytest.approx(math.log(0.25) - 2 - normal)
    assert policy.entropy()[0] == pytest.approx(choice_entropy + 0.5 + normal)


def test_q_values_are_allowed_where_all_their_choices_are():
    spec = EnvSpec({"x": UNIT, "action_mask": MultiBinary(5)}, CHOICES)
    masks = np.array([[1, 0, 1, 0, 1], [0, 1, 0, 0, 0]])
    allowed = allowed_outputs(spec, {"action_mask": masks})
    assert allowed.astype(int).tolist() == [[0, 1, 0, 0, 0, 1], [0, 0, 1, 1, 0, 0]]


@pytest.mark.parametrize(
    ("algorithm", "actions", "message"),
    [
        ("sac", MIXED, r"SAC takes no mix .* Dict\({'gear'.*; use ppo"),
        ("dqn", MIXED, "DQN takes no mix"),
        ("ppo+icm", MIXED, r"\+icm takes no mix"),
        ("td3", CHOICES, r"TD3 needs continuous actions, .* Dict\({'a'"),
        ("pqn", BOXES, r"PQN needs Discrete actions, .* Dict\({'a'"),
    ],
)
def test_an_agent_refuses_parts_of_another_kind(algorithm, actions, message):
    with pytest.raises(InputError, match=message):
        train(algorithm, bandit(actions))


def test_maddpg_refuses_a_mix():
    spec = jaxrl.MultiAgentSpec({"car": UNIT}, {"car": MIXED})
    with pytest.raises(InputError, match="MADDPG takes no mix"):
        jaxrl.MADDPG().init(KEY, spec)


@pytest.mark.slow(in_ci="dqn")
@pytest.mark.parametrize("algorithm", ["dqn", "pqn"])
def test_q_learners_value_each_combination(algorithm):
    env = bandit(CHOICES, lambda action: action["a"] - 0.5 * action["b"][0])
    agent = small(algorithm, learning_rate=1e-2)
    state = fit(agent, env, 4096, 4)[0].agent
    obs = np.zeros((1, 1), np.float32)
    np.testing.assert_allclose(agent.q_values(state, obs)[0], [1, 0.5, 2, 1.5, 3, 2.5], atol=0.1)
    assert agent.act(state, obs, (), KEY, explore=False)[0].tolist() == [[2, 0]]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("algorithm", "settings", "actions"),
    [
        *[(name, {}, BOXES) for name in ("ddpg", "td3", "sac", "flashsac")],
        ("ppo", {}, CHOICES),
        ("ppo", {"head": "beta"}, MIXED),
        ("ppo", {"head": "tanh_gaussian", "recurrent": "gru"}, MIXED),
    ],
)
def test_agents_keep_their_contract(algorithm, settings, actions):
    check_agent(small(algorithm, **settings), counter(actions=actions))


def test_a_replay_file_names_the_parts_of_an_action():
    env = bandit(BOXES)
    held = jax.device_get(gather(small("td3"), env, 1, 4)[1])
    write_replay_file(Path("replay.npz"), held, env.spec)
    np.testing.assert_allclose(np.load("replay.npz")["action.b.0"], held.action[:, 0, 1:] - 1, 1e-6)
    read = read_replay_file(Path("replay.npz"), env.spec, 4, 1)
    np.testing.assert_allclose(read.action, held.action, atol=1e-6)


def test_a_joint_mask_holds_in_the_policy_and_in_its_onnx_file():
    observations = {"x": UNIT, "action_mask": MultiBinary((2, 3, 4))}
    actions = (MultiDiscrete([2, 3]), {"depth": Discrete(4, start=1), "force": Box(0, 4, (2,))})
    policy = random_policy(jaxrl.PPO(hidden=(8,)), observations, actions)
    obs = draw_observations(policy, 24)
    obs["action_mask"] = np.eye(24, dtype=np.int8).reshape(24, 2, 3, 4)
    only_allowed = np.argwhere(np.ones((2, 3, 4)))

    write_controller(policy, "policy.onnx")
    names = "action.0", "action.1.depth", "action.1.force"
    exported = [run_model("policy.onnx", obs, name) for name in names]
    for cell, depth, _ in exported, jax.tree.leaves(policy(obs, KEY)):
        np.testing.assert_array_equal(np.column_stack([cell, depth - 1]), only_allowed)
    np.testing.assert_allclose(exported[2], policy(obs)[1]["force"], atol=1e-5)


@pytest.mark.slow(in_ci="single")
@pytest.mark.parametrize("form", ["single", "vector"])
def test_gymnasium_gets_actions_in_its_own_space(form):
    env = Gears if form == "single" else gymnasium.vector.SyncVectorEnv([Gears] * 2)
    check_env(env)
    run = train(small("ppo"), env, steps=64, num_envs=2, eval_episodes=2)
    assert run.summary["eval_return"] == [6]
    obs, info = Gears().reset()
    action = run.policy()(obs, action_mask=info["action_mask"])
    assert action["gear"] == 2
    assert [part.shape for part in action["pedals"]] == [(), (1,)]
    if form == "single":
        assert run.rollout().action["gear"].tolist() == [2, 2, 2]
        run.render("gears.gif", env=Gears("rgb_array"))
        assert Path("gears.gif").read_bytes().startswith(b"GIF")


@pytest.mark.exhaustive
def test_a_run_with_mixed_actions_resumes_exactly():
    check_env(Gearbox())
    settings = {"steps": 256, "num_envs": 2, "log_every": 64, "eval_episodes": 2}
    env = "py:benchmarks.gearbox:Gearbox"
    train(small("ppo"), env, out="whole", **settings)
    with pytest.raises(StopHereError):
        train(small("ppo"), env, out="cut", callback=stop_at(128), **settings)
    run = resume("cut")
    assert_same_run(Path("cut"), Path("whole"))
    assert run.rollout().action["throttle"].shape == (50,)


@pytest.mark.slow
@pytest.mark.usefixtures("full_compiler")
def test_ppo_learns_a_gear_and_a_throttle_and_onnx_plays_them():
    run = train("ppo", Gearbox(), steps=250_000, seed=100, eval_every=0)
    assert mean_return(through_onnx(run.policy())) > 0.9 * controller_return()
