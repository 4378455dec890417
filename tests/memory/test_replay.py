import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxrl import Transition
from jaxrl.memory.replay import Replay
from tests.probes import KEY


def tagged(ids, valid=True):
    """`[time, env]` transitions in which every field can be told from the id."""
    ids = np.asarray(ids)
    return Transition(
        obs=np.stack([ids, ids], -1).astype(np.uint8),
        action=(ids[..., None] + 0.25).astype(np.float32),
        reward=ids.astype(np.float32),
        next_obs=np.stack([ids + 1, ids + 1], -1).astype(np.uint8),
        terminated=ids % 3 == 0,
        truncated=ids % 2 == 0,
        valid=np.broadcast_to(valid, ids.shape),
    )


def draw(capacity, additions):
    replay = Replay(capacity, batch_size=2000)
    state = replay.init(additions[0])
    add = jax.jit(replay.add)
    for transitions in additions:
        state = add(state, transitions)
    return jax.device_get(jax.jit(replay.sample)(state, KEY, 0.9))


@settings(max_examples=25)
@given(st.integers(12, 30), st.integers(1, 3), st.integers(1, 4), st.integers(1, 12))
@example(capacity=10, num_envs=3, steps=1, additions=4)
@example(capacity=10, num_envs=1, steps=3, additions=4)
def test_samples_are_whole_rows_and_cover_exactly_the_newest_that_fit(
    capacity, num_envs, steps, additions
):
    ids = 1 + np.arange(additions * steps * num_envs).reshape(additions, steps, num_envs)
    batch = draw(capacity, [tagged(block) for block in ids])
    assert set(batch.reward) == set(ids.ravel()[-(capacity // num_envs * num_envs) :])
    expected = tagged(batch.reward.astype(int))
    for field in ("obs", "action", "next_obs"):
        np.testing.assert_array_equal(getattr(batch, field), getattr(expected, field), strict=True)
    np.testing.assert_allclose(batch.discount, np.where(expected.terminated, 0, 0.9))


@settings(max_examples=20)
@given(st.lists(st.booleans(), min_size=8, max_size=8).filter(any))
def test_holes_are_never_sampled(valid):
    ids, valid = 1 + np.arange(8).reshape(4, 2), np.reshape(valid, (4, 2))
    assert set(draw(8, [tagged(ids, valid)]).reward) == set(ids[valid])


def test_sampling_stays_uniform_around_holes():
    replay = Replay(4, batch_size=8)
    rows = tagged([[1], [2], [3], [4]], np.array([[True], [False], [True], [True]]))
    state = replay.add(replay.init(rows), rows)
    rewards = jax.vmap(lambda key: replay.sample(state, key, 0.9).reward)(
        jax.random.split(KEY, 4000)
    )
    np.testing.assert_allclose([jnp.mean(rewards == i) for i in (1, 3, 4)], 1 / 3, atol=0.02)
