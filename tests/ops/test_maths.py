import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl.core.counters import Counter
from jaxrl.ops.schedules import decay_factor, linear_decay
from jaxrl.ops.statistics import RunningMoments, masked_mean, standardize


def test_schedules():
    progress = jnp.array([0, 0.25, 1, 3])
    np.testing.assert_allclose(decay_factor("linear", progress), [1, 0.75, 0, 0])
    np.testing.assert_allclose(decay_factor("cosine", progress), [1, 0.853553, 0, 0], atol=1e-6)
    np.testing.assert_allclose(linear_decay(jnp.array([0, 1e4, 1e6]), 5e-5, 0.1), [1, 0.5, 0.1])


def test_means_leave_out_holes_even_when_they_hold_nan():
    values, valid = jnp.array([1, jnp.nan, 3]), jnp.array([True, False, True])
    assert masked_mean(values, valid) == 2
    assert masked_mean(values, jnp.zeros(3, bool)) == 0
    np.testing.assert_allclose(standardize(values, valid)[::2], [-1, 1], rtol=1e-6)


@pytest.mark.parametrize("value", [0.0, 7.0, 0.1, 1234.567])
def test_equal_values_standardize_to_zero(value):
    np.testing.assert_allclose(standardize(jnp.full(7, value), jnp.ones(7, bool)), 0, atol=1e-6)


@settings(max_examples=20)
@given(st.integers(0, 2**31), st.integers(1, 6), st.sampled_from([0, 1000]))
def test_running_moments_equal_those_of_all_valid_rows(seed, batches, offset):
    random = np.random.default_rng(seed)
    values = (offset + random.normal(size=(batches, 5, 2))).astype(np.float32)
    valid = random.random((batches, 5)) < 0.6
    valid[-1, 0] = True
    moments = RunningMoments.create((2,))
    for rows, mask in zip(values, valid, strict=True):
        moments = moments.update(jnp.where(mask[:, None], rows, jnp.nan), jnp.asarray(mask))
    np.testing.assert_allclose(moments.mean, values[valid].mean(0), rtol=1e-6, atol=1e-5)
    np.testing.assert_allclose(moments.variance, values[valid].var(0), atol=1e-3)


def test_the_count_of_running_moments_passes_float32_precision():
    moments = RunningMoments.create(()).replace(count=Counter.at(2**24))
    assert int(moments.update(jnp.ones(1), jnp.ones(1, bool)).count) == 2**24 + 1
