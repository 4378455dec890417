import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

import jaxrl
from jaxrl.envs.host.episodes import HostEpisodes
from jaxrl.envs.traits import traits
from tests.probes import KEY, UNIT, counter, gather, small

SEEN = [[0, 0, 0], [0, 0, 1], [0, 1, 2]]
NEXT = [[0, 0, 1], [0, 1, 2], [1, 2, 3]]


class Counter(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 9, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), 1.0, self.time == 3, False, {}


def test_a_stack_has_the_oldest_first_and_nothing_of_the_last_episode():
    _, played, _ = gather(small("ppo"), jaxrl.make_env(counter(), history=3), 2, 6)
    assert played.obs[:, 1].tolist() == 2 * SEEN
    assert played.next_obs[:, 1].tolist() == 2 * NEXT


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep", "Disabled"])
def test_so_it_is_where_python_steps(mode):
    make = (
        Counter if mode is None else gymnasium.vector.SyncVectorEnv([Counter], autoreset_mode=mode)
    )
    with jaxrl.make_env(make, history=3).open(1) as vector:
        episodes, pairs = HostEpisodes(vector, [0]), []
        while len(pairs) < 6:
            obs = episodes.obs
            step, _ = episodes.step(np.zeros((1, 1), np.float32))
            if step.is_step[0]:
                pairs.append((obs[0].tolist(), step.obs[0].tolist()))
    assert pairs == 2 * list(zip(SEEN, NEXT, strict=True))


def test_each_kind_of_space_has_its_layout():
    env = counter()
    parts = {
        "joints": jaxrl.Box([0, 1], [2, 3]),
        "eye": jaxrl.Box(0, 255, (8, 8), np.uint8),
        "gear": jaxrl.Discrete(3, start=1),
        "keys": (jaxrl.MultiBinary(2),),
    }
    kept = {"privileged_state": UNIT, "action_mask": jaxrl.MultiBinary(2), "desired_goal": UNIT}
    env.spec = jaxrl.EnvSpec(parts | kept, jaxrl.Discrete(2), 9)
    stacked = jaxrl.make_env(env, history=2)
    wanted = {
        "joints": jaxrl.Box([0, 1, 0, 1], [2, 3, 2, 3]),
        "eye": jaxrl.Box(0, 255, (2, 8, 8), np.uint8),
        "gear": jaxrl.MultiDiscrete([3, 3], start=1),
        "keys": (jaxrl.MultiBinary(4),),
    }
    assert stacked.spec.observation_space == jaxrl.Dict(wanted | kept)
    assert traits(stacked).stacked_frames == 2


@pytest.mark.parametrize("env_id", ["Spread-v0", "pettingzoo:mpe2.simple_spread_v4"])
def test_each_of_several_agents_has_its_own_stack(env_id):
    env = jaxrl.make_env(env_id, history=2)
    actions = np.ones((1, 3), np.int32)
    if ":" in env_id:
        with env.open(1) as vector:
            before = vector.reset([0])
            after = vector.step(env.spec.unstack({"agent": actions}), None).obs
    else:
        envs = jaxrl.VectorEnv(env, 1)
        episodes = jax.jit(envs.reset)(KEY)
        before, after = episodes.obs, jax.jit(envs.step)(episodes, {"agent": actions}, KEY)[0].obs
    first, same = np.split(before["groups"]["agent"], 2, axis=-1)
    older, newer = np.split(after["groups"]["agent"], 2, axis=-1)
    np.testing.assert_array_equal([same, older], [first, first])
    assert (newer != first).any(axis=-1).all()


@pytest.mark.slow
def test_goals_and_videos_pass_through_it_and_through_randomisation():
    env = jaxrl.make_env("PointReach-v0", history=2, randomize={"tolerance": (0.05, 0.1)})
    jaxrl.testing.check_env(env)


def test_an_environments_own_argument_of_that_name_stays_its_own(monkeypatch):
    def make(history=1):
        env = Counter()
        env.history = history
        return env

    monkeypatch.setitem(gymnasium.registry, "Own-v0", EnvSpec("Own-v0", make))
    env = jaxrl.make_env("gym:Own-v0", history=3)
    assert (env.arguments, env.spec.observation_space.shape) == ({"history": 3}, (1,))
