import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxrl import InputError, Transition
from jaxrl.memory.replay import ReplayBuffer
from jaxrl.ops.trees import take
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


add, sample = (
    jax.jit(method, static_argnums=0) for method in (ReplayBuffer.add, ReplayBuffer.sample)
)


def draw(capacity, additions, n_step=1):
    replay = ReplayBuffer(capacity, batch_size=2000, n_step=n_step)
    state = replay.init(additions[0])
    for transitions in additions:
        state = add(replay, state, transitions)
    return jax.device_get(sample(replay, state, KEY, 0.9))


@settings(max_examples=15)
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
    replay = ReplayBuffer(4, batch_size=8)
    rows = tagged([[1], [2], [3], [4]], np.array([[True], [False], [True], [True]]))
    state = replay.add(replay.init(rows), rows)
    rewards = jax.vmap(lambda key: replay.sample(state, key, 0.9).reward)(
        jax.random.split(KEY, 4000)
    )
    np.testing.assert_allclose([jnp.mean(rewards == i) for i in (1, 3, 4)], 1 / 3, atol=0.02)


def test_a_window_stops_at_a_truncation_and_still_bootstraps():
    never = np.zeros((4, 1), bool)
    rows = tagged([[1], [2], [3], [4]])._replace(
        reward=np.ones((4, 1), np.float32), terminated=never, truncated=np.arange(4)[:, None] == 1
    )
    batch = draw(4, [rows], n_step=3)
    first = np.argmax(batch.obs[:, 0] == 1)
    assert (batch.reward[first], batch.discount[first]) == pytest.approx((1.9, 0.81))
    assert batch.next_obs[first, 0] == 3


@settings(max_examples=30)
@given(st.integers(0, 2**31), st.sampled_from([2, 5, 12]), st.integers(1, 9))
def test_windows_cross_no_end_no_hole_and_not_the_write_head(seed, n_step, additions):
    ids = 1 + np.arange(additions * 6).reshape(-1, 2)
    terminated, truncated, hole = np.random.default_rng(seed).random((3, *ids.shape)) < 0.12
    hole[-1] = False
    rows = tagged(ids, ~hole)._replace(terminated=terminated, truncated=truncated)
    batch = draw(16, [take(rows, slice(t, t + 3)) for t in range(0, len(ids), 3)], n_step)
    for first, index in zip(*np.unique(batch.obs[:, 0], return_index=True), strict=True):
        time, env = divmod(int(first) - 1, 2)
        end = time
        while not (
            end - time + 1 == n_step
            or terminated[end, env]
            or truncated[end, env]
            or end + 1 == len(ids)
            or hole[end + 1, env]
        ):
            end += 1
        reward = sum(0.9**age * ids[time + age, env] for age in range(end - time + 1))
        discount = 0 if terminated[end, env] else 0.9 ** (end - time + 1)
        found = batch.reward[index], batch.discount[index], batch.next_obs[index, 0]
        assert found == pytest.approx((reward, discount, ids[end, env] + 1), rel=1e-5)


def test_single_steps_go_in_under_scan_and_vmap():
    buffer = ReplayBuffer(6, batch_size=200)

    def fill_and_sample(steps):
        def add(state, step):
            return buffer.add(state, step), None

        state, _ = jax.lax.scan(add, buffer.init(take(steps, 0)), steps)
        return buffer.size(state), buffer.sample(state, KEY, 0.9).reward

    by_seed = tagged(np.arange(20).reshape(2, 5, 2))
    sizes, rewards = jax.jit(jax.vmap(fill_and_sample))(by_seed)
    assert sizes.tolist() == [6, 6]
    assert [set(each.tolist()) for each in rewards] == [set(range(4, 10)), set(range(14, 20))]


@pytest.mark.parametrize(
    ("added", "message"),
    [
        (tagged(np.ones((5, 2), int)), "10 transitions arrive at once, but .* holds 8"),
        (tagged([[1]]), "a step's obs has the shape"),
        (tagged([[1, 2]])._replace(reward=np.ones((1, 2, 1))), "a step's reward has the shape"),
        (tagged([[1, 2]])._replace(reward=np.ones(2)), "reward has the shape"),
        (tagged([[1, 2]])._replace(valid=True), r"valid must be \[env\] or \[time, env\]"),
        ({"obs": 1}, "takes a jaxrl.Transition"),
    ],
)
def test_transitions_that_do_not_fit_are_refused(added, message):
    buffer = ReplayBuffer(8, 4)
    with pytest.raises(InputError, match=message):
        buffer.add(buffer.init(tagged([1, 2])), added)


def test_sizes_that_cannot_work_are_refused():
    with pytest.raises(InputError, match="batch_size"):
        ReplayBuffer(8, 0)
    with pytest.raises(InputError, match="capacity 1 is less than one step"):
        ReplayBuffer(1, 4).init(tagged([1, 2]))
