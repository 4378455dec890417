"""PPO under a mirror, and what is refused as one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.cli.main import main
from tests.export.policies import run_model
from tests.probes import KEY, Probe, fit, small
from tests.runs.tools import train

SIGNS = np.float32([1, -1, -1])
OBS = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)


def pendulum(obs, action):
    return obs * SIGNS, -action


class Lopsided(Probe):
    """Its statistics and its pay are far from symmetric."""

    def __init__(self, actions):
        super().__init__(None, None, limit=8)
        self.spec = jaxrl.EnvSpec(jaxrl.Box(-np.inf, np.inf, (3,)), actions, 8)

    def reset(self, key, params):
        return (), jnp.array([1, -2, 3]) + jnp.array([1, 2, 3]) * jax.random.normal(key, (3,))

    def step(self, state, action, key, params):
        return (), jaxrl.TimeStep(self.reset(key, params)[1], jnp.ravel(action)[0])


def swapped(obs):
    return np.float32([1, 1, -1]) * np.array(obs)[..., [1, 0, 2]]


@pytest.mark.slow(in_ci="beta|choices|lstm")
@pytest.mark.parametrize(
    "settings",
    [{}, {"head": "beta"}, {"head": "tanh_gaussian", "recurrent": "lstm"}, {"choices": True}],
    ids=["gaussian", "beta", "lstm", "choices"],
)
def test_the_trained_policy_and_critic_are_exactly_symmetric(settings):
    settings = dict(settings)
    if settings.pop("choices", False):
        actions, turned = jaxrl.Discrete(3), lambda action: 2 - action
    else:
        actions, turned = jaxrl.Box(-1, 1, (3,)), swapped
    env = jaxrl.make_env(Lopsided(actions), mirror=lambda obs, x: (swapped(obs), turned(x)))
    agent = small("ppo", learning_rate=0.01, **settings)
    state = fit(agent, env, steps=256, num_envs=2)[0].agent

    @jax.jit
    def play(obs):
        carry = agent.init_carry(len(obs), env.spec)
        _, _, carry = agent.act(state, 2 * obs, carry, KEY, explore=False)
        action, *_ = agent.act(state, obs, carry, KEY, explore=False)
        return action, agent.values(state, obs, carry), agent.distribution(state, obs).entropy()

    (action, value, entropy), images = play(OBS), play(swapped(OBS))
    assert min(np.ptp(action), np.ptp(value)) > 0.01
    for image, expected in zip(images, (turned(action), value, entropy), strict=True):
        np.testing.assert_allclose(image, expected, atol=1e-6)


@pytest.mark.slow
def test_a_stored_run_and_its_export_stay_symmetric(tmp_path):
    settings = {"env.mirror": f"py:{__name__}:pendulum", "env.history": 2}
    train(small("ppo", learning_rate=0.01), out=tmp_path / "run", steps=128, **settings)
    policy = jaxrl.load(tmp_path / "run").policy()
    assert main(["export", str(tmp_path / "run")]) == 0
    obs = OBS.reshape(4, 6)
    action = policy(obs)
    assert np.ptp(action) > 0.01
    image = run_model(tmp_path / "run/policy.onnx", obs * np.tile(SIGNS, 2), "action")
    np.testing.assert_allclose(image, -action, atol=1e-6)


@pytest.mark.parametrize(
    ("mirror", "message"),
    [
        (lambda obs, x: (jnp.roll(obs, 1), x), "its own inverse.*element 0 of the observation"),
        (lambda obs, x: (obs[np.array([1, 0, 2])] * SIGNS, x), "its own inverse"),
        (lambda obs, x: (obs, x / 2), "only reorder the elements of the action"),
        (lambda obs, x: (abs(obs), x), "only reorder the elements of the observation"),
        (lambda obs, x: (obs[::-1], x), "takes the observation out of its Box"),
        (lambda obs, x: (obs[:2], x), r"as \(2,\), not \(3,\)"),
        (lambda obs, x: obs, "must return the images of both"),
        ("left", "true, false, a function or py:module:function"),
    ],
)
def test_what_is_no_mirror_is_refused(mirror, message):
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.make_env("Pendulum-v1", mirror=mirror)


def test_a_task_without_a_known_mirror_asks_for_one():
    with pytest.raises(jaxrl.InputError, match=r"mirror=true is for CartPole.*give a function"):
        jaxrl.make_env("MountainCarContinuous-v0", mirror=True)


@pytest.mark.parametrize("task", ["CartPole-v1", "Pendulum-v1"])
def test_check_env_passes_a_true_mirror(task):
    assert jaxrl.testing.check_env(jaxrl.make_env(task, mirror=True)) is None


@pytest.mark.parametrize(
    ("task", "mirror"),
    [
        ("Pendulum-v1", lambda obs, action: (obs * SIGNS, action)),
        ("Pendulum-v1", lambda obs, action: (-obs, -action)),
        ("CartPole-v1", lambda obs, action: (obs.at[1:].multiply(-1), 1 - action)),
        ("gym:CartPole-v1", lambda obs, action: (-obs, action)),
    ],
)
def test_check_env_finds_a_mirror_that_step_does_not_follow(task, mirror):
    with pytest.raises(AssertionError, match="the mirror is no symmetry of step"):
        jaxrl.testing.check_env(jaxrl.make_env(task, mirror=mirror))
