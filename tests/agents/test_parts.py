"""The parts that agents are made of, alone, and the methods that subclasses override."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.agents.registry import ALGORITHMS
from tests.probes import KEY, actions_for, counter, flat, gather, small


def test_the_optimizer_clips_then_decays_then_steps():
    optimizer = jaxrl.Optimizer(0.1, optax.sgd, max_grad_norm=1.0, weight_decay=0.5)
    learner = optimizer.init(jnp.array([2.0, 4.0]))

    def loss(params):
        return params @ jnp.array([3.0, 4.0]), {"factor": 2.0}

    learner, _ = optimizer.minimize(loss, learner, rate_factor=lambda metrics: metrics["factor"])
    np.testing.assert_allclose(learner.params, [2 - 0.2 * (0.6 + 1), 4 - 0.2 * (0.8 + 2)], 1e-6)


def test_critics_differ_and_a_distribution_gives_its_mean():
    class Critic(nn.Module):
        @nn.compact
        def __call__(self, obs, action):
            return nn.Dense(2)(obs + action)

    critics, x = jaxrl.Critics(Critic(), atoms=jnp.array([0.0, 10.0])), jnp.ones((4, 1))
    params = critics.init(jax.random.split(KEY, 3), x, x)
    logits = critics.outputs(params, x, x)
    assert logits.shape == (3, 4, 2)
    assert len(set(logits[:, 0, 0].tolist())) == 3
    expected = 10 * jax.nn.sigmoid(logits[..., 1] - logits[..., 0])
    np.testing.assert_allclose(critics.values(params, x, x), expected, 1e-5)


@pytest.mark.parametrize("length", [1, 3])
def test_each_epoch_has_every_row_once_and_keeps_sequences_together(length):
    indices = jaxrl.Minibatches(6, epochs=2, sequence_length=length).indices(KEY, 6, 4)
    first, second = np.reshape(indices, (2, 24))
    assert sorted(first) == sorted(second) == list(range(24))
    assert first.tolist() != second.tolist()
    assert (np.diff(np.reshape(indices, (8, length, -1)), axis=1) == 4).all()


@pytest.mark.parametrize("algorithm", ["ddpg", "td3", "sac", "flashsac", "dqn"])
def test_the_critic_learns_from_an_overridden_target(algorithm):
    class Unknown(ALGORITHMS[algorithm]):
        def td_target(self, state, batch, key):
            return jnp.nan * super().td_target(state, batch, key)

    agent = Unknown(**small(algorithm).as_dict())
    spec = counter(actions=actions_for(algorithm)).spec
    obs, action = jnp.ones((4, 1)), jnp.zeros((4, *spec.action_shape), spec.action_space.dtype)
    batch = jaxrl.Batch(obs, action, jnp.ones(4), jnp.ones(4), obs)
    _, metrics = jax.jit(lambda: agent.update(agent.init(KEY, spec), batch, KEY))()
    assert np.isnan(metrics["critic_loss"])


def test_an_overridden_optimizer_and_architecture_take_effect():
    class FrozenActor(jaxrl.DDPG):
        def make_optimizer(self, step, *, is_critic=False):
            optimizer = super().make_optimizer(step, is_critic=is_critic)
            return optimizer if is_critic else dataclasses.replace(optimizer, learning_rate=0.0)

        def make_architecture(self, *, is_critic=False):
            return dataclasses.replace(super().make_architecture(is_critic=is_critic), hidden=(5,))

    agent, x = FrozenActor(), jnp.ones((4, 1))
    before = agent.init(KEY, counter().spec)
    after, _ = jax.jit(agent.update)(before, jaxrl.Batch(x, x, x[:, 0], x[:, 0], x), KEY)
    assert flat(before.actor.params).size == 16
    np.testing.assert_array_equal(flat(after.actor.params), flat(before.actor.params))
    assert (flat(after.critic.params) != flat(before.critic.params)).any()


@pytest.mark.parametrize("recurrent", [None, "gru"])
def test_ppo_gives_the_distribution_that_it_acted_from(recurrent):
    agent, env = small("ppo", recurrent=recurrent), counter()
    state = agent.init(KEY, env.spec)
    _, played, _ = gather(agent, env, num_envs=4, steps=2, state=state)
    last = jax.tree.map(lambda leaf: leaf[-1], played)
    policy = agent.distribution(state, last.obs, last.extras.get("carry"))
    sample = last.extras["sample"]
    np.testing.assert_allclose(policy.log_prob(sample), last.extras["log_prob"], 1e-6)
    np.testing.assert_array_equal(policy.to_action(sample), last.action)


def test_overridden_atoms_hold_for_the_target_too():
    class Wide(jaxrl.TD3):
        def make_critics(self, spec):
            return dataclasses.replace(super().make_critics(spec), atoms=jnp.array([0.0, 100.0]))

    agent, x = Wide(hidden=(4,), critic_atoms=2, value_min=0, value_max=1), jnp.ones((1, 1))
    batch = jaxrl.Batch(x, x, jnp.array([25.0]), jnp.zeros(1), x)
    target = jax.jit(lambda: agent.td_target(agent.init(KEY, counter().spec), batch, KEY))()
    np.testing.assert_allclose(target, [[0.75, 0.25]], 1e-5)
