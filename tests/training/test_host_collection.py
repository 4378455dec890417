"""A host environment against its compiled twin."""

import contextlib

import chex
import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.training.host.trainer import HostTrainer
from jaxrl.training.loop import Loop
from jaxrl.training.trainer import Trainer
from tests.probes import placed, small
from tests.training.test_compiled import ROWS, as_users_compile, buffer_sized_work

OBS, ACTIONS = gymnasium.spaces.Box(-np.inf, np.inf, (2,)), gymnasium.spaces.Box(-2, 4, (1,))
LIMIT = 7


def move(obs, action):
    obs = obs * 0.9 + action * np.array([0.5, -0.2], np.float32)
    return obs, obs[0] - obs[1], obs[0] > 2


class Compiled(jaxrl.Environment):
    spec = jaxrl.EnvSpec(OBS, ACTIONS, LIMIT)

    def reset(self, key, params):
        return jnp.zeros(2), jnp.zeros(2)

    def step(self, obs, action, key, params):
        obs, reward, ends = move(obs, action)
        return obs, jaxrl.TimeStep(obs, reward, ends, info={"x": obs[0]})


class OnHost(gymnasium.Env):
    observation_space, action_space = OBS, ACTIONS

    def reset(self, seed=None, options=None):
        self.obs = np.zeros(2, np.float32)
        return self.obs, {}

    def step(self, action):
        self.obs, reward, ends = move(self.obs, action)
        return self.obs, reward, ends, False, {"x": self.obs[0]}


def host_trainer(agent, seeds=2):
    loop = Loop(agent, jaxrl.make_env(OnHost, max_episode_steps=LIMIT), 3)
    return HostTrainer(*placed(agent, loop, seeds), 2, evaluates_early=False)


def run(trainer, chunks):
    trainer.compile(with_init=True, meanwhile=lambda: None)
    with contextlib.ExitStack() as stack:
        states, sums = trainer.open(trainer.init(), 0, stack), trainer.empty_sums
        for iterations in chunks:
            states, report = trainer.run_chunk(states, sums, iterations, contextlib.nullcontext)
            sums = report.sums
    return states.memory, states.agent, report.metrics, trainer.evaluate(states.agent)


@pytest.mark.slow(in_ci="ppo")
@pytest.mark.parametrize(
    ("algorithm", "settings", "chunks"),
    [("td3", {"noise": "ou", "update_every": 2, "n_step": 2}, (3, 0, 17)), ("ppo", {}, (1, 2))],
)
def test_transitions_learning_and_logs_are_those_of_the_compiled_twin(algorithm, settings, chunks):
    agent = small(algorithm, normalize_obs=True, normalize_reward=True, **settings)
    twin = Trainer(*placed(agent, Loop(agent, Compiled(), 3), 2), 2)
    found, expected = run(host_trainer(agent), chunks), run(twin, [sum(chunks)])
    chex.assert_trees_all_close(found, expected, rtol=1e-3, atol=1e-4)
    rows = getattr(found[0], "storage", found[0])
    assert rows.terminated.any()
    assert (rows.truncated & ~rows.terminated).any()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.usefixtures("full_compiler")
def test_a_step_sends_only_what_is_new_and_the_replay_stays_in_place():
    traced = host_trainer(small("td3", replay_size=3 * ROWS), 1).traced
    for name in ("learn", "enter", "leave"):
        assert buffer_sized_work(as_users_compile(traced[name])) == []
    *_, obs, is_fresh = traced["act"].in_avals[0]
    assert (obs.shape, is_fresh.shape) == ((3, 2), (3,))
    assert traced["act"].out_info[1].shape == (3, 1)
