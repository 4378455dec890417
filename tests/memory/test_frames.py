"""A replay of frames against one that keeps whole stacks."""

import gymnasium
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrl
from jaxrl.memory.frames import Frames
from jaxrl.memory.hindsight import Hindsight
from jaxrl.memory.replay import ReplayBuffer, contents, rows_held
from jaxrl.ops.trees import take
from jaxrl.training.loop import Loop
from tests.probes import KEY, UNIT, Flicker, small

ROWS, ENVS, STACK = 32, 2, 3
SPACE = jaxrl.Dict(
    {
        "eyes": jaxrl.Box(0, 255, (STACK * 2, 8, 8), np.uint8),
        "map": jaxrl.Box(0, 255, (STACK, 5, 5, 3), np.uint8),
        "photo": jaxrl.Box(0, 255, (6, 6, 3), np.uint8),
        "id": UNIT,
    }
)
FRAMES = Frames(SPACE, STACK)
add, sample = (
    jax.jit(method, static_argnums=0) for method in (ReplayBuffer.add, ReplayBuffer.sample)
)


def history(seed, steps, padding, ending):
    """`[time, env]` transitions, in which the reward and the `id` number the step."""
    rng = np.random.default_rng(seed)
    pixels = rng.integers(256, size=(4000, 128), dtype=np.uint8)
    pixels[0], fresh = 0, iter(range(1, 4000))

    def first():
        frame = next(fresh)
        pads = {"repeat": frame, "zeros": 0}
        return [pads.get(padding, next(fresh)) for _ in range(STACK - 1)] + [frame]

    def seen(stack, number):
        return {
            "eyes": pixels[stack].reshape(-1, 8, 8),
            "map": pixels[stack, :75].reshape(-1, 5, 5, 3),
            "photo": pixels[stack[-1], :108].reshape(6, 6, 3),
            "id": np.float32([number]),
        }

    rows, stacks = [], [first() for _ in range(ENVS)]
    for number in range(steps * ENVS):
        stack = stacks[number % ENVS]
        moved = first() if padding == "no stack" else [*stack[1:], next(fresh)]
        terminated, truncated, loses_life, is_hole = rng.random(4) < ending / 4
        row = jaxrl.Transition(
            *(seen(stack, number), np.float32([0]), np.float32(number), seen(moved, number)),
            *(terminated | loses_life, truncated, np.True_),
        )
        rows.append(jax.tree.map(np.zeros_like, row) if is_hole else row)
        stacks[number % ENVS] = first() if terminated | truncated | is_hole else moved
    return jax.tree.map(lambda *x: np.reshape(x, (steps, ENVS, *x[0].shape)), *rows)


def filled(replay, transitions, at_once, state=None):
    state = state or replay.init(transitions)
    for start in range(0, len(transitions.valid), at_once):
        state = add(replay, state, take(transitions, slice(start, start + at_once)))
    return jax.device_get(state)


@settings(max_examples=40)
@given(
    st.integers(0, 999),
    st.integers(1, 4),
    st.sampled_from([1, ROWS]),
    st.sampled_from(["repeat", "zeros", "noise", "no stack"]),
    st.sampled_from([0.0, 0.1, 1.5]),
)
def test_stacks_come_back_exactly_across_ends_holes_and_the_wrap(
    seed, laps, at_once, padding, ending
):
    steps = laps * ROWS - (seed % ROWS if at_once == 1 else 0)
    transitions = history(seed, steps, padding, ending)
    replay = ReplayBuffer(ROWS * ENVS, 1000, n_step=3, frames=FRAMES)
    state = filled(replay, transitions, at_once)
    held = int(rows_held(state))
    assert min(steps, ROWS // (2 * STACK)) <= held <= min(steps, ROWS)
    if ending == 0 and padding != "no stack":
        assert held == min(steps, ROWS)
    newest = take(transitions, slice(-held, None))
    jax.tree.map(np.testing.assert_array_equal, contents(state, FRAMES), newest)
    if not newest.valid.any():
        return

    batch = jax.device_get(sample(replay, state, KEY, 0.9))
    assert set(batch.obs["id"][:, 0]) == set(newest.reward[newest.valid])
    for drawn, stored in (batch.obs, transitions.obs), (batch.next_obs, transitions.next_obs):
        index = np.divmod(drawn["id"][:, 0].astype(int), ENVS)
        jax.tree.map(np.testing.assert_array_equal, drawn, take(stored, index))


def test_frame_numbers_start_again_before_they_overflow():
    transitions, replay = (
        history(0, ROWS, "zeros", 0.0),
        ReplayBuffer(ROWS * ENVS, 1000, 3, frames=FRAMES),
    )
    state = replay.init(transitions)
    late = state.replace(frames=state.frames.replace(count=state.frames.count + 2**30 - 45))
    state = filled(replay, transitions, 1, late)
    assert state.frames.count.max() < ROWS
    jax.tree.map(np.testing.assert_array_equal, contents(state, FRAMES), transitions)


def test_hindsight_keeps_frames_too():
    transitions = history(0, 4, "repeat", 0.0)
    replay = Hindsight(ReplayBuffer(ROWS * ENVS, 8, frames=FRAMES), relabel=None)
    state = jax.jit(replay.add)(replay.init(transitions), transitions)
    assert state.storage.obs["eyes"] is None
    assert state.age[:4, 0].tolist() == [0, 1, 2, 3]
    jax.tree.map(np.testing.assert_array_equal, contents(state, FRAMES), transitions)


@pytest.mark.parametrize(
    ("algorithm", "env_id", "settings", "frame_bytes", "bound"),
    [
        ("dqn", "atari:pong", {}, 84 * 84, 1.07),
        ("td3", "Driving-v0", {"resolution": "full"}, 3 * 72 * 128 + 80 * 80, 1.07),
        ("td3", "Driving-v0", {}, 3 * 9 * 18 + 20 * 20, 1.2),
    ],
)
def test_the_whole_replay_takes_little_more_than_a_frame_per_step(
    algorithm, env_id, settings, frame_bytes, bound
):
    agent = small(algorithm, replay_size=100_000, cnn=())
    loop = Loop(agent, jaxrl.make_env(env_id, **settings), 8)
    leaves = jax.tree.leaves(jax.eval_shape(loop.init, agent, KEY).memory)
    # Episodes of 500 steps have 501 frames; the usual, shorter ones have more per step.
    assert sum(x.size * x.dtype.itemsize for x in leaves) <= bound * 100_200 * frame_bytes


class Screen(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (8, 8, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros((8, 8, 3), np.uint8), {}


def test_the_stack_is_the_environments_unless_it_is_set():
    def stack(env, setting=None, **settings):
        agent = small("dqn", stacked_frames=setting)
        frames = agent.make_memory(jaxrl.make_env(env, **settings)).frames
        return frames and frames.stack

    stacked = gymnasium.wrappers.FrameStackObservation(Screen(), 5)
    assert [stack(Flicker()), stack(stacked), stack(Screen(), 1)] == [2, 5, 1]
    assert stack(Flicker(), 0) is stack(Screen()) is None
    assert stack(Flicker(), action_repeat=2) is stack(stacked, action_repeat=2) is None
    with pytest.raises(jaxrl.InputError, match="stacked_frames=4 needs a uint8 image"):
        stack(Screen(), 4)
