"""PQN against numbers worked by hand."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.agents.parts.learner import radam
from jaxrl.ops.trees import named_leaves
from tests.agents.test_ppo import column
from tests.probes import KEY, UNIT, small

CHOICES = jaxrl.EnvSpec(UNIT, jaxrl.Discrete(2), 9)


class Lines(nn.Module):
    """Q(s, 0) = s + b and Q(s, 1) = -s + b, from b = 0."""

    @nn.compact
    def __call__(self, obs):
        x = obs["observation"] if isinstance(obs, dict) else obs
        return jnp.concatenate([x, -x], axis=1) + self.param("b", nn.initializers.zeros, (1, 2))


def five_steps():
    """Step 1 is cut by a time limit, step 3 terminates, and the rollout ends after step 4."""
    obs = column(1.0, -2.0, 3.0, 4.0, 5.0)
    return jaxrl.Transition(
        obs=obs[..., None],
        action=column(0, 0, 1, 0, 0),
        reward=column(1.0, 1.0, 1.0, 1.0, 1.0),
        next_obs=column(-2.0, 10.0, 4.0, 77.0, -6.0)[..., None],
        terminated=column(False, False, False, True, False),
        truncated=column(False, True, False, False, False),
        valid=column(True, True, True, True, True),
        extras={"value": jnp.abs(obs)},
    )


def by_hand(**settings):
    sizes = {"batch_size": 5, "epochs": 1, "learning_rate": 0.1, "max_grad_norm": None}
    return jaxrl.PQN(critic=Lines(), gamma=0.5, q_lambda=0.25, **sizes | settings)


def test_one_update_by_hand():
    agent = by_hand(optimizer=optax.sgd, epsilon_steps=10, epsilon_end=0)
    state = agent.init(KEY, CHOICES)
    cut, ended = 1 + 0.5 * 10, 1
    targets = [
        1 + 0.5 * (0.75 * 2 + 0.25 * cut),
        cut,
        1 + 0.5 * (0.75 * 4 + 0.25 * ended),
        ended,
        4,
    ]
    returns = jax.jit(agent.lambda_returns)(state, five_steps())
    np.testing.assert_allclose(returns[:, 0], targets)

    after, metrics = jax.jit(agent.update)(state, five_steps(), KEY)
    errors = np.array(targets) - [1, -2, -3, 4, 5]
    assert metrics["critic_loss"] == pytest.approx(np.mean(errors**2) / 2)
    steps = 0.1 / 5 * np.array([errors.sum() - errors[2], errors[2]])
    np.testing.assert_allclose(after.critic.params["b"][0], steps, rtol=1e-5)
    assert metrics["epsilon"] == 0.5


def test_an_invalid_step_neither_counts_nor_joins_episodes():
    agent = by_hand()
    rollout = five_steps()._replace(valid=column(True, False, False, False, False))
    _, metrics = jax.jit(agent.update)(agent.init(KEY, CHOICES), rollout, KEY)
    assert metrics["critic_loss"] == pytest.approx((1 + 0.5 * 2 - 1) ** 2 / 2)


def test_values_and_targets_are_of_the_allowed_actions():
    space = jaxrl.Dict({"observation": UNIT, "action_mask": jaxrl.MultiBinary(2)})
    agent = by_hand()
    state = agent.init(KEY, jaxrl.EnvSpec(space, jaxrl.Discrete(2), 9))
    obs = {"observation": jnp.full((1, 1), 4.0), "action_mask": jnp.int8([[0, 1]])}
    action, extras, _ = agent.act(state, obs, (), KEY)
    assert (action[0], extras["value"][0]) == (1, -4)
    flags = jnp.array([False]), jnp.array([False]), jnp.array([True])
    step = jaxrl.Transition(obs, action, jnp.zeros(1), obs, *flags, extras)
    rollout = jax.tree.map(lambda leaf: leaf[None], step)
    assert jax.jit(agent.lambda_returns)(state, rollout)[0, 0] == -2


def test_layer_norm_precedes_every_activation():
    spec = jaxrl.EnvSpec(jaxrl.Box(0, 1, (10, 10, 4)), jaxrl.Discrete(3))
    params = jax.eval_shape(lambda: small("pqn").init(KEY, spec)).critic.params
    widths = [x.shape for name, x in named_leaves(params).items() if name.endswith("scale")]
    assert widths == [(16,), (128,), (16,)]


def test_the_optimiser_takes_the_steps_of_optaxs_radam():
    gradients = jax.random.normal(KEY, (300, 2))

    def steps(optimizer):
        step = lambda state, gradient: optimizer.update(gradient, state)[::-1]  # noqa: E731
        return jax.lax.scan(step, optimizer.init(gradients[0]), gradients)[1]

    # In its first steps, optax's rectifier has lost digits to cancellation.
    np.testing.assert_allclose(steps(radam(0.1, 1e-8)), steps(optax.radam(0.1)), rtol=0.02)
