"""Uniform replay in a ring of device arrays."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from jaxrl.core.counters import Lockstep
from jaxrl.core.types import Batch, Key, PyTree, Transition
from jaxrl.memory.frames import NEXT_OBS, OBS, Frames, FramesState
from jaxrl.ops import replicas
from jaxrl.ops.trees import take, zero_unless

# Indices into the storage: `[n_step, batch]` times, and `[1, batch]` environments.
Window = tuple[jax.Array, jax.Array]


class Cursor(struct.PyTreeNode, Lockstep):
    """The next row to write, and how many rows hold data."""

    head: jax.Array
    filled: jax.Array


class ReplayState(struct.PyTreeNode):
    """`[time, env]` storage, each leaf in its own dtype. Stacks of images may lie in `frames`."""

    storage: Transition
    cursor: Cursor
    frames: FramesState | None = struct.field(default=None, kw_only=True)


@dataclasses.dataclass(frozen=True)
class Replay:
    """Keeps the newest `capacity // num_envs` steps of every environment.

    All sizes are totals. A replica keeps its own environments' steps, and samples from those.
    """

    capacity: int
    batch_size: int
    n_step: int = 1
    frames: Frames | None = dataclasses.field(default=None, kw_only=True)

    def init(self, example: Transition) -> ReplayState:
        """Allocates storage for transitions with the shapes and dtypes of `example`."""
        num_envs = example.valid.shape[1]
        length = self.capacity // (num_envs * replicas.count())
        storage = jax.tree.map(
            lambda leaf: jnp.zeros((length, *leaf.shape[1:]), leaf.dtype), self._in_rows(example)
        )
        cursor = Cursor(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))
        frames = self.frames.init(length, num_envs) if self.frames else None
        return ReplayState(storage, cursor, frames=frames)

    def add(self, state: ReplayState, transitions: Transition) -> ReplayState:
        """Writes `[time, env]` transitions over the oldest ones."""
        length, count = len(state.storage.valid), len(transitions.valid)
        rows = (state.cursor.head + jnp.arange(count, dtype=jnp.int32)) % length
        # One write per leaf and iteration: with two, XLA copies the whole buffer.
        storage = jax.tree.map(
            lambda old, new: old.at[rows].set(new, unique_indices=True, mode="promise_in_bounds"),
            state.storage,
            self._in_rows(transitions),
        )
        if self.frames and state.frames:
            state = state.replace(frames=self.frames.add(state.frames, transitions, rows))
        cursor = Cursor(
            head=(state.cursor.head + count) % length,
            filled=jnp.minimum(state.cursor.filled + count, length),
        )
        return state.replace(storage=storage, cursor=cursor)

    def cut_episodes(self, state: ReplayState) -> ReplayState:
        """Truncates the newest rows, so that no window runs on from them."""
        storage, newest = state.storage, state.cursor.head - 1
        is_open = storage.valid[newest] & ~storage.terminated[newest]
        truncated = storage.truncated.at[newest].set(storage.truncated[newest] | is_open)
        return state.replace(storage=storage._replace(truncated=truncated))

    def shortfall(self, state: ReplayState, wanted: int) -> ArrayLike:
        """How many transitions it lacks to hold `wanted`, or else all but one of its capacity."""
        length, num_envs = len(state.storage.valid), state.storage.valid.shape[1] * replicas.count()
        held = state.cursor.filled.astype(jnp.float32) * num_envs
        return float(min(wanted, length * num_envs - 1)) - held

    def sample(self, state: ReplayState, key: Key, gamma: ArrayLike) -> Batch:
        """Draws valid transitions uniformly, with replacement, and folds `n_step` rewards."""
        window = self._draw_window(state, key)
        rewards, terminated = state.storage.reward[window], state.storage.terminated[window]
        return self._fold(state, window, rewards, terminated, gamma)

    def _in_rows(self, transitions: Transition) -> Transition:
        if self.frames:
            obs, next_obs = map(self.frames.without_stacks, (transitions.obs, transitions.next_obs))
            transitions = transitions._replace(obs=obs, next_obs=next_obs)
        return transitions._replace(extras=(), running_return=None, success=None)

    def _draw_window(self, state: ReplayState, key: Key) -> Window:
        time, env = self._draw_indices(state, key)
        offsets = jnp.arange(self.n_step, dtype=jnp.int32)[:, None]
        return (time[None] + offsets) % len(state.storage.valid), env[None]

    def _fold(
        self,
        state: ReplayState,
        window: Window,
        rewards: jax.Array,
        terminated: jax.Array,
        gamma: ArrayLike,
    ) -> Batch:
        """Makes one row of each window, given its `[n_step, batch]` rewards and terminations."""
        storage, time, env = state.storage, window[0][0], window[1][0]
        last = self._last_offset(state, window, terminated)
        counts = jnp.arange(self.n_step, dtype=jnp.int32)[:, None] <= last[None]
        end = (time + last) % len(storage.valid), env
        powers = jnp.power(gamma, jnp.arange(self.n_step + 1, dtype=jnp.float32))
        return Batch(
            obs=_observations(state, self.frames, OBS, time, env),
            action=take(storage.action, (time, env)),
            reward=jax.vmap(jnp.multiply)(powers[:-1], zero_unless(counts, rewards)).sum(axis=0),
            discount=jnp.where((terminated & counts).any(axis=0), 0.0, powers[last + 1]),
            next_obs=_observations(state, self.frames, NEXT_OBS, *end),
        )

    def _last_offset(self, state: ReplayState, window: Window, terminated: jax.Array) -> jax.Array:
        """Cuts `[n_step, batch]` windows at an episode's end, a hole, or the newest row."""
        storage, (time, env) = state.storage, window
        if self.n_step == 1:
            return jnp.zeros(time.shape[1], jnp.int32)
        following = (time + 1) % len(storage.valid)
        is_last = terminated | storage.terminated[window] | storage.truncated[window]
        is_last |= ~storage.valid[following, env] | (following == state.cursor.head)
        return is_last.at[-1].set(True).argmax(axis=0)

    def _draw_indices(self, state: ReplayState, key: Key) -> tuple[jax.Array, jax.Array]:
        num_envs, rows = state.storage.valid.shape[1], replicas.share("batch_size", self.batch_size)
        flat = jax.random.randint(key, (rows,), 0, rows_held(state) * num_envs)
        if state.frames:
            oldest = state.cursor.head - rows_held(state)
            flat = (flat + oldest * num_envs) % state.storage.valid.size
        # A hole gives way to the first valid draw, which is itself uniform over the valid rows.
        valid = state.storage.valid[jnp.divmod(flat, num_envs)]
        return jnp.divmod(jnp.where(valid, flat, flat[valid.argmax()]), num_envs)


def rows_held(state: ReplayState) -> jax.Array:
    """How many of the newest steps of every environment can be sampled."""
    return state.frames.whole_rows.min() if state.frames else state.cursor.filled


def contents(state: ReplayState, frames: Frames | None = None) -> Transition:
    """The `[time, env]` transitions held, oldest first. Not for use under `jit`."""
    head, num_envs = int(state.cursor.head), state.storage.valid.shape[1]
    index = np.arange(head - int(rows_held(state)), head)[:, None], np.arange(num_envs)[None]
    held: Transition = take(state.storage._replace(obs=None, next_obs=None), index)
    obs, next_obs = (_observations(state, frames, which, *index) for which in (OBS, NEXT_OBS))
    return held._replace(obs=obs, next_obs=next_obs)


def _observations(state: ReplayState, frames: Frames | None, which: int, *index: Any) -> PyTree:
    rest = take((state.storage.obs, state.storage.next_obs)[which], index)
    return frames.restored(state.frames, rest, which, *index) if frames and state.frames else rest
