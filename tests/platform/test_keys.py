import jax
import numpy as np
import pytest

import jaxrl
from jaxrl._platform.keys import fused, shuffled_indices, standard
from tests.probes import KEY, counter, fit, small


def draws(key):
    key = jax.random.fold_in(jax.random.split(key, (2, 3))[1, 2], 2**32 - 7)
    bits = [
        jax.random.bits(key, shape, dtype) for shape, dtype in [((5, 3), "uint32"), ((), "uint8")]
    ]
    return [*bits, jax.random.randint(key, (4,), 0, 1000), jax.random.key_data(key)]


def test_fused_keys_give_jaxs_own_bits():
    keys = jax.random.split(KEY, 8)
    found = jax.jit(jax.vmap(lambda key: draws(fused(key))))(keys)
    np.testing.assert_equal(jax.device_get(found), jax.device_get(jax.vmap(draws)(keys)))


def test_fused_keys_need_no_loop():
    assert "while" not in jax.jit(lambda key: draws(fused(key))).lower(KEY).as_text()


@pytest.mark.parametrize("key", [KEY, jax.random.PRNGKey(3), jax.random.key(3, impl="rbg")])
def test_any_kind_of_key_comes_back_as_it_was(key):
    assert jax.random.bits(standard(fused(key))) == jax.random.bits(key)


def test_environments_get_standard_keys():
    env = counter()
    env.step = lambda time, action, key, params: (
        time,
        jaxrl.TimeStep(action, jax.random.poisson(key, 3.0), True),
    )
    _, metrics = fit(small("ppo"), env, steps=2048, num_envs=128)
    assert metrics["episode_return"][-1] == pytest.approx(3, abs=0.2)


@pytest.mark.parametrize("size", [1, 2, 100, 2**16, 2**16 + 1])
def test_shuffled_indices_are_a_permutation(size):
    np.testing.assert_array_equal(np.sort(shuffled_indices(KEY, size)), np.arange(size))


def test_all_orders_are_equally_likely():
    orders = jax.vmap(lambda key: shuffled_indices(key, 3))(jax.random.split(KEY, 12_000))
    _, counts = np.unique(orders, axis=0, return_counts=True)
    np.testing.assert_allclose(counts, [2000] * 6, rtol=0.07)


def test_fused_keys_draw_without_jit():
    with jax.disable_jit():
        assert jax.random.bits(fused(KEY)) == jax.random.bits(KEY)
