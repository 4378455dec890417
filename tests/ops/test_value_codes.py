import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.ops.value_codes import Atoms, Scalar

ATOMS = Atoms(5, -2.0, 2.0)


def logits(*by_critic):
    """Of one row."""
    return jnp.log(jnp.array(by_critic) + 1e-30)[:, None]


def test_a_scalar_target_backs_up_each_rows_least_value():
    outputs = jnp.array([[[1.0], [5.0]], [[2.0], [3.0]]])
    assert Scalar().target(outputs, lambda value: 10 + value).tolist() == [11, 13]


@pytest.mark.parametrize(
    ("reward", "discount", "expected"),
    [
        (0.0, 1.0, [0.5, 0, 0, 0.25, 0.25]),
        # The atoms -2, 1 and 2 move to -0.75, 0.75 and 1.25.
        (0.25, 0.5, [0, 0.375, 0.1875, 0.375, 0.0625]),
        (1.0, 0.0, [0, 0, 0, 1, 0]),
        (1.0, 1.0, [0, 0.5, 0, 0, 0.5]),
        (-9.0, 1.0, [1, 0, 0, 0, 0]),
    ],
)
def test_mass_goes_to_the_neighbouring_atoms_and_stays_in_range(reward, discount, expected):
    target = ATOMS.target(logits([0.5, 0, 0, 0.25, 0.25]), lambda x: reward + discount * x)
    np.testing.assert_allclose(target, [expected], atol=1e-6)


def test_each_row_takes_the_whole_distribution_with_the_least_mean():
    low, high = [0.5, 0, 0, 0.5, 0], [0, 0, 1, 0, 0]
    outputs = jnp.concatenate([logits(low, high), logits(high, low)], axis=1)
    np.testing.assert_allclose(ATOMS.values(outputs), [[-0.5, 0], [0, -0.5]], atol=1e-6)
    np.testing.assert_allclose(ATOMS.target(outputs, lambda x: x), [low, low], atol=1e-6)
    assert not jax.grad(lambda x: ATOMS.target(x, lambda x: x)[0, 0])(outputs).any()


def test_the_loss_sums_the_critics_cross_entropies():
    outputs, target = logits([0.2] * 5, [0.5, 0.5, 0, 0, 0]), jnp.array([[0.5, 0.5, 0, 0, 0]])
    assert ATOMS.loss(outputs, target) == pytest.approx(np.log(5) + np.log(2))
