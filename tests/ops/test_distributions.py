import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxrl.networks.heads import BetaHead, TanhGaussianHead
from jaxrl.ops.distributions import Beta, Categorical, Gaussian, TanhGaussian
from tests.probes import KEY


def rows(*values, count=1):
    return jnp.tile(jnp.array(values, jnp.float32), (count, 1))


def test_categorical():
    policy = Categorical(jnp.log(rows(1, 3)))
    assert policy.log_prob(jnp.array([1]))[0] == pytest.approx(np.log(0.75))
    assert policy.entropy()[0] == pytest.approx(stats.entropy([0.25, 0.75]))
    assert policy.mode()[0] == 1


def test_gaussian_scores_the_raw_sample_and_sends_the_clipped_one():
    policy, reference = Gaussian(rows(0, 1), jnp.log(rows(1, 2))), stats.norm([0, 1], [1, 2])
    assert policy.log_prob(rows(0.5, 3))[0] == pytest.approx(reference.logpdf([0.5, 3]).sum())
    assert policy.entropy()[0] == pytest.approx(reference.entropy().sum())
    np.testing.assert_array_equal(policy.to_action(rows(0.5, 3)), [[0.5, 1]])


@pytest.mark.parametrize(("mean", "std"), [(0, 0.1), (0.5, 0.6), (-3, 1), (40, 1)])
def test_a_tanh_gaussians_entropy_is_that_of_its_actions(mean, std):
    policy, raw = TanhGaussian(rows(mean), jnp.log(rows(std))), stats.norm(mean, std)
    log_slope = raw.expect(lambda x: np.log(4) - 2 * np.logaddexp(x, -x))
    assert policy.entropy()[0] == pytest.approx(raw.entropy() + log_slope, abs=0.01)
    assert policy.to_action(rows(0.5))[0, 0] == pytest.approx(np.tanh(0.5))


def test_the_tanh_gaussian_head_starts_at_the_initial_deviation():
    policy = TanhGaussianHead(4, np.log(0.5))({}, rows(1, 2, 0, -100), None)
    np.testing.assert_array_equal(policy.mean, [[1, 2]])
    np.testing.assert_allclose(np.exp(policy.log_std), [[0.501, 0.001]], rtol=1e-5)


def test_beta():
    policy, reference = Beta(rows(2, 5), rows(6, 1.5)), stats.beta([2, 5], [6, 1.5])
    expected = reference.logpdf([0.25, 0.9]).sum()
    assert policy.log_prob(rows(0.25, 0.9))[0] == pytest.approx(expected, rel=1e-5)
    assert policy.entropy()[0] == pytest.approx(reference.entropy().sum(), rel=1e-5)
    assert policy.to_action(policy.mode())[0, 0] == -0.5


def test_beta_head_adds_one_to_softplus():
    policy = BetaHead(2)({}, rows(0, -100), None)
    assert (policy.alpha[0, 0], policy.beta[0, 0]) == pytest.approx((1 + np.log(2), 1))


def test_a_beta_pressed_against_its_bound_scores_its_samples():
    policy = Beta(rows(1e9, count=100), rows(1, count=100))
    assert jnp.isfinite(policy.log_prob(policy.sample(KEY))).all()


@pytest.mark.parametrize(
    "policy",
    [
        Categorical(rows(0, 1, 2, count=20_000)),
        Gaussian(rows(0, 1, count=20_000), rows(-1, 0.5, count=20_000)),
        Beta(rows(2, 5, count=20_000), rows(6, 1.5, count=20_000)),
    ],
    ids=["categorical", "gaussian", "beta"],
)
def test_samples_follow_the_density(policy):
    surprise = -policy.log_prob(policy.sample(KEY)).mean()
    assert surprise == pytest.approx(policy.entropy()[0].item(), abs=0.03)
