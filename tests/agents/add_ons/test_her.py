"""The agent's side of HER, against numbers worked by hand."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.envs.tasks.goal_task import goal_observations
from tests.probes import KEY, UNIT, flat, small

SPEC = jaxrl.EnvSpec(goal_observations(UNIT, UNIT), UNIT, 10)


def seen(observation, achieved, desired):
    parts = np.broadcast_arrays(*(np.float32(x) for x in (observation, achieved, desired)))
    names = "observation", "achieved_goal", "desired_goal"
    return {name: part[..., None] for name, part in zip(names, parts, strict=True)}


def batch_of(rewards):
    obs, ones = seen(np.zeros(len(rewards)), 0, 0), jnp.ones(len(rewards))
    return jaxrl.Batch(obs, ones[:, None], jnp.array(rewards, jnp.float32), 0.9 * ones, obs)


class Constant(nn.Module):
    start: float

    @nn.compact
    def __call__(self, obs, action=None):
        return self.param("c", lambda _: jnp.float32(self.start)) + 0 * obs["observation"]


def constant(agent_class, q_value, **settings):
    parts = {"actor": Constant(0.5), "critic": Constant(q_value), "optimizer": optax.sgd}
    agent = jaxrl.with_her(agent_class(**parts, learning_rate=1, gamma=0.9), **settings)
    return agent, agent.init(KEY, SPEC)


@pytest.mark.parametrize(
    ("q_value", "rewards", "clips", "targets"),
    [
        (5, [-1, 0], True, [0, 0]),
        (-20, [-1, 0], True, [-10, -10]),
        (-5, [-1, 0], True, [-5.5, -4.5]),
        (-5, [1, 0], True, [0, 0]),
        (20, [1, 0], True, [10, 10]),
        (5, [-1, 0], False, [3.5, 4.5]),
    ],
)
def test_targets_are_clipped_to_the_returns_that_the_rewards_allow(
    q_value, rewards, clips, targets
):
    agent, state = constant(jaxrl.DDPG, q_value, her_clip_target=clips)
    _, metrics = agent.update(state, batch_of(rewards), KEY)
    assert metrics["critic_loss"] == pytest.approx(np.mean((np.array(targets) - q_value) ** 2))


@pytest.mark.parametrize(("given", "weight"), [(None, 0.1), (1, 1), (0, 0)])
def test_the_penalty_pulls_actions_towards_zero(given, weight):
    agent, state = constant(jaxrl.DDPG, 0, action_penalty=given)
    state, _ = agent.update(state, batch_of([0]), KEY)
    slope = 2 * np.tanh(0.5) * (1 - np.tanh(0.5) ** 2)
    assert flat(state.actor.params) == pytest.approx(0.5 - weight * slope)


@pytest.mark.parametrize(("agent_class", "moves"), [(jaxrl.DDPG, [3, 6]), (jaxrl.TD3, [6])])
def test_targets_move_once_per_target_delay(agent_class, moves):
    agent, state = constant(agent_class, -5, target_delay=3, tau=0.5, learning_rate=0.1)
    update, targets = jax.jit(agent.update), [flat(state.critic_target)[0]]
    for _ in range(7):
        state, _ = update(state, batch_of([-1]), KEY)
        targets.append(flat(state.critic_target)[0])
    assert (1 + np.flatnonzero(np.diff(targets))).tolist() == moves


def test_a_share_of_actions_is_uniform():
    agent, state = constant(jaxrl.DDPG, 0, random_actions=0.3, noise_scale=0)
    actions = np.asarray(agent.act(state, seen(np.zeros(4000), 0, 0), (), KEY)[0])
    others = actions[np.abs(actions - np.tanh(0.5)) > 1e-6]
    assert len(others) / 4000 == pytest.approx(0.3, abs=0.03)
    assert (others.mean(), others.std()) == pytest.approx((0, 3**-0.5), abs=0.05)


def test_goals_have_statistics_of_their_own_that_include_the_achieved_ones():
    """The one desired goal is 3; the observation never changes."""
    agent, yes = jaxrl.with_her(small("td3")), np.ones((2, 1), bool)
    obs = seen(100, [[-1], [-1]], 3)
    steps = jaxrl.Transition(obs, obs["observation"], 0.0 * yes, obs, ~yes, ~yes, yes)
    state = agent.observe(agent.init(KEY, SPEC), steps)
    found = state.see(seen([100.001, 101], [-1, 2], [-1, 2]))
    np.testing.assert_allclose(found["observation"][:, 0], [0.1, 5], atol=1e-3)
    for name in ("achieved_goal", "desired_goal"):
        np.testing.assert_allclose(found[name][:, 0], [-1, 0.5], atol=1e-4)
