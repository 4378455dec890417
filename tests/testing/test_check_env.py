import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.envs.families import env_ids
from jaxrl.envs.tasks.points import PointReach
from jaxrl.testing import check_env
from tests.host_probes import Doors, vector
from tests.matrix.envs import Agreement, Slide
from tests.multi_probes import ParallelRelay, Relay
from tests.probes import Probe, counter


@pytest.mark.slow(in_ci="CartPole|UMaze|Tag|plant")
@pytest.mark.parametrize("env_id", [*env_ids(""), "plant:vanderpol"])
def test_the_built_ins_keep_the_contract(env_id):
    assert check_env(env_id) is None


@pytest.mark.parametrize(
    "env",
    [
        Relay(),
        ParallelRelay,
        "gymnax:CartPole-v1",
        "gym:tests.matrix.envs:Slide-v0",
        lambda: gymnasium.wrappers.TimeLimit(Doors(), 20),
        lambda: vector("NextStep", lambda: gymnasium.make("CartPole-v1", max_episode_steps=30)),
        jaxrl.make_env(Agreement, max_episode_steps=5),
    ],
)
def test_sound_environments_of_each_kind_pass(env):
    assert check_env(env) is None


def changed(kind, **methods):
    return type(kind.__name__, (kind,), methods)


def reach(**methods):
    """Its `step` goes by the sound rules, whatever the methods say."""
    return changed(PointReach, **{"step": staticmethod(PointReach().step)} | methods)()


def slide(**methods):
    return jaxrl.make_env(changed(Slide, **methods), max_episode_steps=10)


def narrow():
    env = counter()
    env.spec = jaxrl.EnvSpec(jaxrl.Box(0, 1, (1,)), env.spec.action_space, 10)
    return env


def silent_step(state, action, key, params):
    state, outcome = PointReach().step(state, action, key, params)
    return state, outcome._replace(info={})


def unseeded(self, seed=None, options=None):
    return Slide.reset(self, seed=int(np.random.default_rng().integers(2**31)))


def flat_reward(achieved, desired, info):
    return 0 * achieved[..., 0]


FAULTS = {
    "reset is not pure": lambda: Probe(lambda time: np.random.default_rng().random(), jnp.add),
    "step is not pure": lambda: Probe(float_of, lambda *_: np.random.default_rng().random()),
    "a scalar as reward": lambda: Probe(float_of, lambda time, action: action),
    "infinity or NaN, as an observation": lambda: Probe(lambda time: 1 / (time - 5.0), pay),
    r"has \[2.0\], outside its Box": narrow,
    "terminate at their time limit of 3": lambda: counter(ends_on=3, limit=3),
    "must give the reward of step": lambda: reach(compute_reward=lambda *_: 1.0),
    "ends an episode that step does not": lambda: reach(compute_terminated=lambda *_: True),
    "must report is_success": lambda: reach(step=staticmethod(silent_step)),
    "set_goal must observe": lambda: reach(
        set_goal=lambda self, state, goal, params: self.reset(jax.random.key(1), params)
    ),
    "render must return": lambda: reach(render=lambda *_: np.zeros((4, 4, 3))),
    "same seed and actions": lambda: slide(reset=unseeded),
    "infinity or NaN as reward": lambda: slide(compute_reward=lambda *_: np.nan),
    "is no higher at the goal": lambda: slide(compute_reward=staticmethod(flat_reward)),
}


def float_of(time):
    return 1.0 * time


def pay(time, action):
    return 1.0


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(fault):
    with pytest.raises(AssertionError, match=fault):
        check_env(FAULTS[fault]())
