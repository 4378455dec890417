import jax
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.core.counters import Counter
from tests.probes import KEY


@given(st.sampled_from([0, 2**24, 2**31 - 100, 2**32 - 1, 2**40]), st.integers(0, 2**32 - 1))
def test_counts_exactly_across_every_word_boundary(start, amount):
    assert int(Counter.at(start).add(amount)) == start + amount


def test_keys_do_not_repeat_after_the_low_word_wraps():
    first, later = (jax.random.bits(Counter.at(count).fold_into(KEY)) for count in (5, 2**32 + 5))
    assert first != later
