"""Step t of environment e takes the achieved goal from 2 (100 e + t) to one more than that."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl import ReplayBuffer, Transition
from jaxrl.core.goals import RelabelResult
from jaxrl.memory.hindsight import Hindsight
from jaxrl.ops.trees import take
from tests.probes import KEY

OWN_GOAL, OWN_REWARD, ALWAYS = -7.0, -5.0, 1e9


def steps(terminated, truncated=False, hole=False):
    terminated = np.array(terminated, bool)
    time, env = np.indices(terminated.shape, np.float32)
    start = 2 * (100 * env + time)[..., None]
    desired = np.full_like(start, OWN_GOAL)
    return Transition(
        obs={"achieved_goal": start, "desired_goal": desired},
        action=start,
        reward=np.full_like(time, OWN_REWARD),
        next_obs={"achieved_goal": start + 1, "desired_goal": desired},
        terminated=terminated,
        truncated=np.broadcast_to(truncated, time.shape),
        valid=~np.broadcast_to(hole, time.shape),
    )


def relabel(request, params):
    """Reaching the goal pays 0 and terminates; any other step pays -1."""
    is_reached = (request.achieved == request.desired)[..., 0]
    return RelabelResult(is_reached - 1.0, is_reached)


def hindsight(capacity, batch_size, n_step=1, strategy="future", ratio=ALWAYS, **options):
    buffer = ReplayBuffer(capacity, batch_size, n_step)
    return Hindsight(buffer, relabel, strategy, ratio, **options)


add = jax.jit(Hindsight.add, static_argnums=0)


@functools.partial(jax.jit, static_argnums=0)
def sample(memory, state):
    return memory.sample(state, KEY, 0.9)


def filled(memory, rows, at_a_time=1, cuts=()):
    state = memory.init(rows)
    for time in range(0, len(rows.valid), at_a_time):
        state = memory.cut_episodes(state) if time in cuts else state
        state = add(memory, state, take(rows, slice(time, time + at_a_time)))
    return state


def pairs(batch):
    """Which step was given the goal that which step has achieved."""
    goals = np.asarray(batch.obs["desired_goal"])[:, 0]
    assert (goals % 2 == 1).all()
    np.testing.assert_array_equal(batch.next_obs["desired_goal"][:, 0], goals)
    return set(zip(np.asarray(batch.action)[:, 0] // 2, goals // 2, strict=True))


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("final", {(0, 2), (1, 2), (2, 2)}),
        ("future", {(0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 2)}),
        ("episode", {(step, goal) for step in range(3) for goal in range(3)}),
    ],
)
def test_the_last_goal_is_reached_and_an_episode_of_one_step_works(strategy, expected):
    memory = hindsight(8, 1000, 1, strategy)
    assert pairs(sample(memory, filled(memory, steps([[0], [0], [1], [1]])))) == expected | {(3, 3)}


@settings(max_examples=45)
@given(
    st.integers(0, 2**31),
    st.sampled_from(["future", "final", "episode"]),
    st.sampled_from([(7, 1), (16, 3), (3, 3)]),
    st.integers(1, 14),
    st.sampled_from([0.0, 0.04, 0.2]),
)
def test_goals_are_exactly_those_of_the_same_episode_that_are_still_held(
    seed, strategy, sizes, additions, chance
):
    """Whatever the lengths, the wraps, the holes, and the cuts that a resume makes."""
    (length, at_a_time), random = sizes, np.random.default_rng(seed)
    count = additions * at_a_time
    terminated, truncated, hole = random.random((3, count, 2)) < chance
    hole[-1, 0] = False
    cuts = [time for time in range(at_a_time, count, at_a_time) if random.random() < chance]
    memory = hindsight(2 * length, 12_000, 1, strategy)
    found = pairs(
        sample(memory, filled(memory, steps(terminated, truncated, hole), at_a_time, cuts))
    )

    ends = terminated | truncated | hole
    ends[[time - 1 for time in cuts]] = True
    episode, expected = np.cumsum(ends, axis=0) - ends, set()
    for env in range(2):
        held = [time for time in range(max(count - length, 0), count) if not hole[time, env]]
        for time in held:
            same = [other for other in held if episode[other, env] == episode[time, env]]
            goals = {"final": same[-1:], "future": same[same.index(time) :], "episode": same}
            expected |= {(100 * env + time, 100 * env + goal) for goal in goals[strategy]}
    assert found == expected


@pytest.mark.parametrize("limit", [1, 4, 5])
def test_the_search_reaches_the_end_of_the_longest_episode(limit):
    memory = hindsight(12, 500, 1, "final", longest_episode=limit)
    rows = steps(np.arange(2 * limit)[:, None] % limit == limit - 1)
    expected = {(time, time // limit * limit + limit - 1) for time in range(2 * limit)}
    assert pairs(sample(memory, filled(memory, rows, 2 * limit))) == expected


@pytest.mark.parametrize(("ratio", "share"), [(0.0, 0), (1.0, 0.5), (8.0, 8 / 9)])
def test_the_other_rows_keep_their_goals_rewards_and_flags(ratio, share):
    memory = hindsight(4, 4000, ratio=ratio)
    batch = jax.device_get(sample(memory, filled(memory, steps([[0], [0], [1]]))))
    is_kept = batch.obs["desired_goal"][:, 0] == OWN_GOAL
    assert 1 - is_kept.mean() == pytest.approx(share, abs=0.02)
    assert set(batch.reward[is_kept]) == {OWN_REWARD}
    assert ((batch.discount == 0) == (batch.action[:, 0] == 4))[is_kept].all()
    assert ((batch.discount == 0) == (batch.reward == 0))[~is_kept].all()


def test_a_window_of_several_steps_ends_where_the_new_goal_is_reached():
    memory = hindsight(8, 2000, n_step=3)
    batch = jax.device_get(sample(memory, filled(memory, steps([[0]] * 5))))
    is_first = batch.action[:, 0] == 0
    columns = batch.obs["desired_goal"][:, 0], batch.reward, batch.discount
    found = np.stack([*columns, batch.next_obs["achieved_goal"][:, 0]], axis=1)
    expected = [[1, 0, 0, 1], [3, -1, 0, 3], [5, -1.9, 0, 5], [7, -2.71, 0.729, 5]]
    np.testing.assert_allclose(np.unique(found[is_first], axis=0)[:4], expected, rtol=1e-5)
