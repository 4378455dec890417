import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from tests.probes import KEY, UNIT, counter, fit, small

SPEC = jaxrl.EnvSpec(UNIT, jaxrl.Discrete(3))
MASKED = jaxrl.EnvSpec({"x": UNIT, "action_mask": jaxrl.MultiBinary(3)}, jaxrl.Discrete(3))


class Table(nn.Module):
    """Q values that ignore the observation."""

    @nn.compact
    def __call__(self, obs):
        values = self.param("values", lambda key: jnp.array([1.0, 3.0, 2.0]))
        return jnp.tile(values, (len(jax.tree.leaves(obs)[0]), 1))


def observe(spec, rows, mask=(1, 1, 1)):
    obs = jnp.zeros((rows, 1))
    return obs if spec is SPEC else {"x": obs, "action_mask": jnp.array([mask] * rows)}


@pytest.mark.parametrize(("loss", "expected"), [("mse", [0.25, 9]), ("huber", [0.125, 2.5])])
def test_losses_by_hand(loss, expected):
    agent = jaxrl.DQN(critic=Table(), loss=loss)
    state, obs = agent.init(KEY, SPEC), observe(SPEC, 2)
    batch = jaxrl.Batch(obs, jnp.array([0, 1]), jnp.zeros(2), jnp.zeros(2), obs)
    found, _ = agent.critic_loss(state.critic.params, state, batch, jnp.array([1.5, 0.0]))
    assert found.tolist() == expected


@pytest.mark.parametrize(
    ("double", "spec", "next_value"), [(True, SPEC, 20), (False, SPEC, 30), (True, MASKED, 10)]
)
def test_the_target_by_hand(double, spec, next_value):
    agent = jaxrl.DQN(critic=Table(), double=double, optimizer=optax.sgd, learning_rate=0.5)
    state = agent.init(KEY, spec).replace(critic_target={"values": jnp.array([30.0, 20.0, 10.0])})
    obs, next_obs = observe(spec, 1), observe(spec, 1, mask=(1, 0, 1))
    batch = jaxrl.Batch(obs, jnp.array([2]), jnp.ones(1), jnp.full(1, 0.5), next_obs)
    after, _ = agent.update(state, batch, KEY)
    # One such step of SGD on the squared error lands on the target.
    assert after.critic.params["values"].tolist() == [1, 3, 1 + next_value / 2]
    assert after.critic_target["values"].tolist() == [30, 20, 10]


def test_the_network_learns_as_a_critic():
    settings = {"critic_learning_rate": 0.5, "max_grad_norm": 4, "critic_max_grad_norm": 1}
    agent, obs = jaxrl.DQN(critic=Table(), optimizer=optax.sgd, **settings), observe(SPEC, 1)
    batch = jaxrl.Batch(obs, jnp.array([2]), jnp.full(1, 10.0), jnp.zeros(1), obs)
    after, _ = agent.update(agent.init(KEY, SPEC), batch, KEY)
    assert after.critic.params["values"].tolist() == [1, 3, 2 + 0.5 * 1]


def test_epsilon_schedules():
    np.testing.assert_allclose(jaxrl.DQN().epsilon(np.array([0, 3000])), [1, 0.01 + 0.99 / np.e])
    linear = jaxrl.DQN(epsilon_decay="linear", epsilon_steps=100, epsilon_end=0.2)
    np.testing.assert_allclose(linear.epsilon(np.array([50, 100, 2**31 - 1])), [0.6, 0.2, 0.2])


@pytest.mark.parametrize(
    ("settings", "mask", "weights"),
    [
        ({}, (1, 1, 1), [0.1, 0.8, 0.1]),
        ({}, (1, 0, 1), [0.15, 0, 0.85]),
        ({"exploration": "boltzmann", "temperature": 2}, (1, 1, 0), [1, np.e, 0]),
    ],
)
def test_exploration_has_its_frequencies_among_the_allowed_actions(settings, mask, weights):
    agent = jaxrl.DQN(critic=Table(), epsilon_end=0.3, **settings)
    actions, *_ = agent.act(
        agent.init(KEY, MASKED), observe(MASKED, 20_000, mask), (), KEY, step=1e9
    )
    found = np.bincount(actions, minlength=3) / len(actions)
    np.testing.assert_allclose(found, weights / np.sum(weights), rtol=0.06)


@pytest.mark.parametrize("num_envs", [1, 8])
def test_the_target_moves_by_steps_however_they_fall(num_envs):
    class Frozen(Table):
        @nn.compact
        def __call__(self, obs):
            return jnp.zeros((len(obs), 3)) * self.param("one", nn.initializers.ones, ())

    class FromZero(jaxrl.DQN):
        def init(self, key, spec):
            return super().init(key, spec).replace(critic_target={"one": jnp.zeros(())})

    agent = FromZero(critic=Frozen(), target_every=501, update_every=10, tau=0.1, batch_size=2)
    state, _ = fit(agent, counter(actions=jaxrl.Discrete(3)), 10_000, num_envs)
    assert 1 - state.agent.critic_target["one"] == pytest.approx(0.9**19, rel=1e-4)


def test_what_it_cannot_take_is_named():
    with pytest.raises(jaxrl.InputError, match=r"DQN takes at most 4,096 .*\(13\).*; use ppo"):
        small("dqn").init(KEY, jaxrl.EnvSpec(UNIT, jaxrl.MultiBinary(13)))
    with pytest.raises(jaxrl.InputError, match="DQN has no actor"):
        jaxrl.DQN(actor=Table())
