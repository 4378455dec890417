import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.agents.parts.critics import categorical_loss, categorical_target

ATOMS = jnp.linspace(-2, 2, 5)


def logits(*by_critic):
    """Of one row."""
    return jnp.log(jnp.array(by_critic) + 1e-30)[:, None]


def test_each_row_takes_the_whole_distribution_with_the_least_mean_through_the_backup():
    low, high = [0.5, 0, 0, 0.5, 0], [0, 0, 1, 0, 0]
    outputs = jnp.concatenate([logits(low, high), logits(high, low)], axis=1)
    target = categorical_target(outputs, ATOMS, lambda value: value + jnp.array([0, 1]))
    np.testing.assert_allclose(target, [low, [0, 0.5, 0, 0, 0.5]], atol=1e-6)


def test_the_critics_mean_is_their_mixture():
    outputs = logits([0.5, 0, 0, 0.5, 0], [0, 0, 1, 0, 0])
    target = categorical_target(outputs, ATOMS, lambda value: value, "mean")
    np.testing.assert_allclose(target, [[0.25, 0, 0.5, 0.25, 0]], atol=1e-6)


def test_the_loss_sums_the_critics_cross_entropies():
    outputs, target = logits([0.2] * 5, [0.5, 0.5, 0, 0, 0]), jnp.array([[0.5, 0.5, 0, 0, 0]])
    loss, metrics = categorical_loss(outputs, target, ATOMS)
    assert loss.item() == pytest.approx(np.log(5) + np.log(2))
    np.testing.assert_allclose(metrics["td_error"], [[1.5], [0]], atol=1e-6)
