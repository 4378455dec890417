"""Prioritised replay against a dict of priorities."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl import PrioritizedReplayBuffer, ReplayBuffer
from jaxrl.memory.prioritized import SumTree
from jaxrl.memory.replay import contents
from jaxrl.ops.trees import take
from tests.memory.test_frames import ENVS, FRAMES, ROWS, history
from tests.memory.test_replay import tagged
from tests.probes import KEY

ALPHA, BETA, DRAWS = 0.7, 0.5, 40_000
add, sample, write_back = (
    jax.jit(getattr(PrioritizedReplayBuffer, name), static_argnums=0)
    for name in ("add", "sample", "write_back")
)


def ids_of(batch):
    return (np.asarray(batch.action)[:, 0] - 0.25).astype(int)


@settings(max_examples=30)
@given(
    st.integers(0, 2**31),
    # Length, environments and steps at a time, for trees of two to four levels.
    st.sampled_from([(5, 3, 2), (37, 2, 5), (260, 1, 70)]),
    st.sampled_from([1, 3]),
    st.integers(1, 12),
)
def test_rows_are_drawn_at_the_frequencies_of_their_priorities(seed, sizes, n_step, additions):
    """Through wraps, invalid rows and errors that are written back between additions."""
    (length, num_envs, at_a_time), random = sizes, np.random.default_rng(seed)
    few, many = (
        PrioritizedReplayBuffer(length * num_envs, size, n_step, ALPHA, BETA) for size in (8, DRAWS)
    )
    ids = np.arange(additions * at_a_time * num_envs).reshape(additions, at_a_time, num_envs)
    valid = random.random(ids.shape) > 0.15
    valid[:, -1, 0] = True
    errors = random.normal(size=(additions, ids.size)) * 10 ** random.uniform(-1, 1)

    state, priorities, largest = few.init(tagged(ids[0])), {}, 1.0
    for turn, key in enumerate(jax.random.split(jax.random.key(seed), additions)):
        state = add(few, state, tagged(ids[turn], valid[turn]))
        priorities |= dict.fromkeys(ids[turn][valid[turn]].tolist(), largest)
        batch = sample(few, state, key, 0.9)
        state = write_back(few, state, batch, jnp.float32(errors[turn, ids_of(batch)]))
        for row in ids_of(batch):
            priorities[row] = (abs(errors[turn, row]) + 1e-6) ** ALPHA
            largest = max(largest, priorities[row])

    held = [row for row in priorities if row >= ids.size - length * num_envs]
    expected = np.array([priorities[row] for row in held])
    batch = sample(many, state, KEY, 0.9)
    drawn = ids_of(batch)
    counts = np.bincount(drawn, minlength=ids.size)
    assert counts[held].sum() == DRAWS
    binomial = scipy.stats.binom(DRAWS, expected / expected.sum())
    assert np.minimum(binomial.cdf(counts[held]), binomial.sf(counts[held] - 1)).min() > 1e-7

    weights = np.array([priorities[row] for row in drawn]) ** -BETA
    np.testing.assert_allclose(batch.weight, weights / weights.max(), rtol=1e-4)

    # A row's n-step return is the one that the uniform buffer gives it.
    uniform = jax.jit(ReplayBuffer(length * num_envs, DRAWS, n_step).sample)(state, KEY, 0.9)
    for field in ("reward", "discount"):
        by_id = np.zeros(ids.size)
        by_id[ids_of(uniform)] = getattr(uniform, field)
        np.testing.assert_allclose(getattr(batch, field), by_id[drawn], rtol=1e-6)


def test_a_million_rows_lose_no_precision_and_a_row_without_priority_is_never_drawn():
    rows = jnp.array([0, 524_287, 999_998, 999_999])

    @jax.jit
    def draw():
        tree = SumTree.create(10**6, 1).set(rows, 0 * rows, jnp.array([1e9, 1e9, 1e9, 1e9]))
        return tree.set(rows, 0 * rows, jnp.array([1e-6, 0, 1e-6, 2e-6])).draw(KEY, DRAWS)[0]

    found, counts = np.unique(draw(), return_counts=True)
    assert found.tolist() == [0, 999_998, 999_999]
    np.testing.assert_allclose(counts / DRAWS, [0.25, 0.25, 0.5], atol=0.01)


def test_the_errors_of_twin_critics_are_averaged_nan_does_no_harm_and_another_shape_is_refused():
    buffer = PrioritizedReplayBuffer(1, 2, alpha=1.0)
    state = buffer.add(buffer.init(tagged([1])), tagged([1]))
    batch = buffer.sample(state, KEY, 0.9)
    after = buffer.write_back(state, batch, jnp.array([[2.0, 2.0], [-4.0, -4.0]]))
    assert after.priorities.levels[-1].item() == pytest.approx(3)
    after = buffer.write_back(state, batch, jnp.full(2, jnp.nan))
    assert np.isfinite(buffer.sample(buffer.add(after, tagged([2])), KEY, 0.9).weight).all()
    with pytest.raises(ValueError, match=r"td_error must be \[2\]"):
        buffer.write_back(state, batch, jnp.ones((2, 1)))


def test_rows_that_have_lost_their_frames_are_never_learned_from_and_lose_their_priority():
    transitions = history(0, ROWS, "repeat", 0.9)
    transitions = transitions._replace(
        reward=np.float32(np.arange(ROWS * ENVS).reshape(ROWS, ENVS))
    )
    buffer = PrioritizedReplayBuffer(ROWS * ENVS, 2000, frames=FRAMES)
    state = buffer.init(transitions)
    for time in range(ROWS):
        state = add(buffer, state, take(transitions, time))
    held = contents(state, FRAMES)
    whole = set(held.reward[held.valid].tolist())
    assert 0 < len(whole) < ROWS * ENVS
    batch = sample(buffer, state, KEY, 0.9)
    assert set(batch.reward.tolist()) == whole
    assert (batch.weight == 0).any()
    state = write_back(buffer, state, batch, jnp.ones(2000))
    assert (sample(buffer, state, KEY, 0.9).weight == 1).all()
