"""Add-ons that change the rewards, under `normalize_reward`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from tests.probes import KEY, UNIT

SPEC = jaxrl.EnvSpec(UNIT, UNIT)
BONUS = jnp.float32([0.001, 0.01, 0.1, 20])
ZEROS = jnp.zeros((4, 1, 1))
NEVER = jnp.zeros((4, 1), bool)


class Reports:
    """Reports the rewards that the agent would learn from."""

    def update(self, state, batch, key, *, step=None):
        return state, {"learned_from": self.prepare(state, batch).reward.ravel()}


class OnPolicy(Reports, jaxrl.PPO):
    pass


class OffPolicy(Reports, jaxrl.TD3):
    pass


class Bonus(jaxrl.AddOn):
    name = "bonus"

    def update(self, state, batch, key, *, step=None):
        batch = batch._replace(reward=batch.reward + BONUS.reshape(batch.reward.shape))
        return super().update(state, batch, key, step=step)


class Halved(jaxrl.AddOn):
    name = "halved"

    def update(self, state, batch, key, *, step=None):
        return super().update(state, batch._replace(reward=batch.reward / 2), key, step=step)


def rollout_of(reward):
    """Four episodes of one step."""
    reward = jnp.float32(reward)[:, None]
    return jaxrl.Transition(ZEROS, ZEROS, reward, ZEROS, ~NEVER, NEVER, ~NEVER, (), reward)


def update(agent, reward):
    """The metrics of an update on these rewards, whose statistics the agent has taken."""
    batch = rollout = rollout_of(reward)
    if isinstance(agent, jaxrl.OffPolicyAgent):
        batch = jaxrl.Batch(
            ZEROS[:, 0], ZEROS[:, 0], jnp.float32(reward), jnp.zeros(4), ZEROS[:, 0]
        )
    state = agent.observe(jaxrl.AgentState(SPEC, agent.init_normalizer(SPEC)), rollout)
    after, metrics = agent.update(state, batch, KEY)
    assert jax.tree.structure(after) == jax.tree.structure(state)
    return metrics


@pytest.mark.parametrize("kind", [OnPolicy, OffPolicy])
@pytest.mark.parametrize(
    ("reward", "scaled"),
    [
        ([0, 0, 0, 0], [0, 0, 0, 0]),
        ([0, 0.04, 0, 0.04], [0, 2, 0, 2]),
        ([0, 6, 0, 6], [0, 2, 0, 2]),
    ],
    ids=["none yet", "small", "large"],
)
def test_a_bonus_is_added_to_the_scaled_reward(kind, reward, scaled):
    metrics = update(Bonus.join(kind(normalize_reward=True)), reward)
    np.testing.assert_allclose(metrics["learned_from"], np.array(scaled) + BONUS, rtol=1e-4)


def test_a_factor_stays_a_factor_and_rewards_are_scaled_once():
    agent = Halved.join(Bonus.join(OffPolicy(normalize_reward=True)))
    metrics = update(agent, [0, 6, 0, 6])
    np.testing.assert_allclose(metrics["learned_from"], np.array([0, 1, 0, 1]) + BONUS, rtol=1e-6)


def test_a_bonus_from_elsewhere_is_not_blown_up_while_all_returns_are_0():
    agent = OnPolicy(normalize_reward=True)
    normalizer = agent.init_normalizer(SPEC).observe(rollout_of([0, 0, 0, 0]))
    np.testing.assert_array_equal(normalizer.normalize_reward(BONUS[:3]), BONUS[:3])
