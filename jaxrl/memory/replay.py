"""The replay buffer: a ring of device arrays, sampled uniformly."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from jaxrl.core.counters import Lockstep
from jaxrl.core.errors import InputError
from jaxrl.core.multi_agent import CUT, STATUS
from jaxrl.core.types import Batch, Key, Metrics, PyTree, Transition
from jaxrl.core.values import POSITIVE, read_value
from jaxrl.memory.base import Memory
from jaxrl.memory.frames import NEXT_OBS, OBS, Frames, FramesState
from jaxrl.ops import replicas
from jaxrl.ops.trees import named_leaves, take, zero_unless

# A metric: the share of the stored transitions that still have their frames.
REPLAY_KEPT = "replay_kept"
_LEAST_KEPT = 2 / 3
# Indices into the storage: `[n_step, batch]` times, and `[1, batch]` environments.
Window = tuple[jax.Array, jax.Array]


class Cursor(struct.PyTreeNode, Lockstep):
    """The next row to write, and how many rows hold data."""

    head: jax.Array
    filled: jax.Array


class ReplayState(struct.PyTreeNode):
    """The arrays of a replay buffer. The optional ones are `None` unless they are in use.

    Attributes:
        storage: `[time, env]` transitions, each leaf in its own dtype.
        cursor: Where the ring stands.
        frames: The frames of stacked images, which `storage` then lacks.
        age: For HER: `[time, env]`, how many rows of its episode came before each.
        priorities: For prioritised replay: the sum tree.
    """

    storage: Transition
    cursor: Cursor
    frames: FramesState | None = None
    age: jax.Array | None = None
    priorities: PyTree = None


class Draw(NamedTuple):
    """The `[batch]` indices of sampled transitions, with their importance weights, if any."""

    time: jax.Array
    env: jax.Array
    weight: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class ReplayBuffer(Memory):
    """A uniform replay buffer with n-step returns, as pure functions over a separate state.

    It keeps the newest `capacity // num_envs` steps of every environment. Under `jit`, carry the
    state through a `scan` or donate it, or else every `add` copies the buffer. With several devices
    all sizes are totals, and each device samples its own environments' transitions.

    Attributes:
        capacity: Transitions kept, over all environments.
        batch_size: Transitions per sample.
        n_step: Rewards summed into each sampled transition, up to its episode's end.
    """

    takes_fused_keys = True

    capacity: int
    batch_size: int
    n_step: int = 1
    frames: Frames | None = dataclasses.field(default=None, kw_only=True, repr=False)
    multi_agent: bool = dataclasses.field(default=False, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        for name in ("capacity", "batch_size", "n_step"):
            object.__setattr__(self, name, read_value(name, getattr(self, name), int, POSITIVE))

    def init(self, example: Transition) -> ReplayState:
        """An empty buffer for transitions with the shapes and dtypes of `example`.

        Args:
            example: `[env, ...]` or `[time, env, ...]` transitions, or their `jax.eval_shape`.
        """
        example = jax.eval_shape(_with_time_axis, example)
        num_envs = example.valid.shape[1]
        length = self.capacity // (num_envs * replicas.count())
        if length == 0:
            raise InputError(f"capacity {self.capacity} is less than one step of every environment")
        storage = jax.tree.map(
            lambda leaf: jnp.zeros((length, *leaf.shape[1:]), leaf.dtype), self._in_rows(example)
        )
        cursor = Cursor(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))
        frames = self.frames.init(length, num_envs) if self.frames else None
        return ReplayState(storage, cursor, frames)

    def add(self, state: ReplayState, transitions: Transition) -> ReplayState:
        """Writes transitions over the oldest ones.

        Args:
            state: From `init` or `add`.
            transitions: One step of all environments, `[env, ...]`, or several in order of time,
                `[time, env, ...]`.
        """
        transitions = _with_time_axis(transitions)
        if self.multi_agent:
            # An n-step window that ran past one agent's truncation would find it gone.
            is_any_cut = (transitions.next_obs[STATUS] == CUT).any(axis=-1)
            transitions = transitions._replace(truncated=transitions.truncated | is_any_cut)
        new = self._in_rows(transitions)
        _check_fits(state.storage, new)
        length = len(state.storage.valid)
        count = len(new.valid)
        rows = (state.cursor.head + jnp.arange(count, dtype=jnp.int32)) % length

        # One write per leaf and iteration: with two, XLA copies the whole buffer.
        def write(stored: jax.Array, leaf: jax.Array) -> jax.Array:
            # A single row cannot wrap around, and a slice is a third of a scatter's kernels.
            if count == 1:
                row = leaf.astype(stored.dtype)
                return jax.lax.dynamic_update_slice_in_dim(stored, row, state.cursor.head, 0)
            return stored.at[rows].set(leaf, unique_indices=True, mode="promise_in_bounds")

        storage = jax.tree.map(write, state.storage, new)
        if self.frames and state.frames:
            state = state.replace(frames=self.frames.add(state.frames, transitions, rows))
        cursor = Cursor(
            head=(state.cursor.head + count) % length,
            filled=jnp.minimum(state.cursor.filled + count, length),
        )
        return state.replace(storage=storage, cursor=cursor)

    def sample(self, state: ReplayState, key: Key, gamma: ArrayLike) -> Batch:
        """Draws valid transitions with replacement. An empty buffer gives zeros.

        Returns:
            A `Batch` of `batch_size` rows. Its `reward` is the discounted sum of up to `n_step`
            rewards, and its `discount` is gamma to the power of their number, or 0 after a
            termination.
        """
        draw = self.draw(state, key)
        window = self.window(state, draw)
        storage = state.storage
        return self.gather(state, draw, storage.reward[window], storage.terminated[window], gamma)

    def size(self, state: ReplayState) -> jax.Array:
        """How many transitions it holds, invalid ones included."""
        return rows_held(state) * state.storage.valid.shape[1]

    def cut_episodes(self, state: ReplayState) -> ReplayState:
        """Truncates the newest rows, so that no window runs on from them."""
        storage = state.storage
        newest = state.cursor.head - 1
        is_open = storage.valid[newest] & ~storage.terminated[newest]
        truncated = storage.truncated.at[newest].set(storage.truncated[newest] | is_open)
        return state.replace(storage=storage._replace(truncated=truncated))

    def shortfall(self, state: ReplayState, wanted: int) -> ArrayLike:
        """The shortfall is negative for a full buffer, however many are `wanted`."""
        length, num_envs = state.storage.valid.shape
        num_envs *= replicas.count()
        held = state.cursor.filled.astype(jnp.float32) * num_envs
        return float(min(wanted, length * num_envs - 1)) - held

    def metrics(self, state: ReplayState) -> Metrics:
        if not self.frames:
            return {}
        return {REPLAY_KEPT: replicas.mean(rows_held(state) / state.cursor.filled)}

    def draw(self, state: ReplayState, key: Key) -> Draw:
        """The first half of `sample`: chooses the rows."""
        num_envs = state.storage.valid.shape[1]
        size = replicas.share("batch_size", self.batch_size)
        flat = jax.random.randint(key, (size,), 0, rows_held(state) * num_envs)
        if state.frames:
            oldest = state.cursor.head - rows_held(state)
            flat = (flat + oldest * num_envs) % state.storage.valid.size
        # An invalid row gives way to the first valid draw, which is uniform over the valid rows.
        valid = state.storage.valid[jnp.divmod(flat, num_envs)]
        return Draw(*jnp.divmod(jnp.where(valid, flat, flat[valid.argmax()]), num_envs))

    def window(self, state: ReplayState, draw: Draw) -> Window:
        """The indices of the `n_step` rows from each drawn one on."""
        offsets = jnp.arange(self.n_step, dtype=jnp.int32)[:, None]
        return (draw.time[None] + offsets) % len(state.storage.valid), draw.env[None]

    def gather(
        self,
        state: ReplayState,
        draw: Draw,
        rewards: jax.Array,
        terminated: jax.Array,
        gamma: ArrayLike,
    ) -> Batch:
        """The second half of `sample`, given the windows' `[n_step, batch]` rewards and flags."""
        storage = state.storage
        window = self.window(state, draw)
        last = self._last_offset(state, window, terminated)
        counts = jnp.arange(self.n_step, dtype=jnp.int32)[:, None] <= last[None]
        end = (draw.time + last) % len(storage.valid)
        powers = jnp.power(gamma, jnp.arange(self.n_step + 1, dtype=jnp.float32))

        def discounted_sum(values: jax.Array) -> jax.Array:
            return jax.vmap(jnp.multiply)(powers[:-1], zero_unless(counts, values)).sum(axis=0)

        batch = Batch(
            obs=_observations(state, self.frames, OBS, draw.time, draw.env),
            action=take(storage.action, (draw.time, draw.env)),
            reward=discounted_sum(rewards),
            discount=jnp.where((terminated & counts).any(axis=0), 0.0, powers[last + 1]),
            next_obs=_observations(state, self.frames, NEXT_OBS, end, draw.env),
        )
        return batch.with_signals(jax.tree.map(discounted_sum, take(storage.signals, window)))

    def _in_rows(self, transitions: Transition) -> Transition:
        if self.frames:
            obs, next_obs = map(self.frames.without_stacks, (transitions.obs, transitions.next_obs))
            transitions = transitions._replace(obs=obs, next_obs=next_obs)
        return transitions._replace(extras=(), running_return=None, success=None)

    def _last_offset(self, state: ReplayState, window: Window, terminated: jax.Array) -> jax.Array:
        """Cuts `[n_step, batch]` windows at an episode's end, an invalid row, or the newest row."""
        storage = state.storage
        time, env = window
        if self.n_step == 1:
            return jnp.zeros(time.shape[1], jnp.int32)
        following = (time + 1) % len(storage.valid)
        is_last = terminated | storage.terminated[window] | storage.truncated[window]
        is_last |= ~storage.valid[following, env] | (following == state.cursor.head)
        is_last |= jnp.arange(self.n_step, dtype=jnp.int32)[:, None] == self.n_step - 1
        return jnp.argmax(is_last, axis=0)


def rows_held(state: ReplayState) -> jax.Array:
    """How many of the newest steps of every environment can be sampled."""
    return state.frames.whole_rows.min() if state.frames else state.cursor.filled


def warn_if_frames_overflow(metrics: Mapping[str, Any]) -> bool:
    """Returns whether it has warned. The run goes on rightly, but with a far smaller buffer."""
    if not np.any(metrics.get(REPLAY_KEPT, 1.0) < _LEAST_KEPT):
        return False
    warnings.warn(
        f"the replay buffer keeps only {np.nanmin(metrics[REPLAY_KEPT]):.0%} of its transitions: "
        "the images do not move on by one frame a step, or episodes are very short; start the run "
        "with stacked_frames=0",
        stacklevel=2,
    )
    return True


def contents(state: ReplayState, frames: Frames | None = None) -> Transition:
    """The `[time, env]` transitions held, oldest first. Not for use under `jit`."""
    head = int(state.cursor.head)
    num_envs = state.storage.valid.shape[1]
    index = np.arange(head - int(rows_held(state)), head)[:, None], np.arange(num_envs)[None]
    held: Transition = take(state.storage._replace(obs=None, next_obs=None), index)
    obs, next_obs = (_observations(state, frames, which, *index) for which in (OBS, NEXT_OBS))
    return held._replace(obs=obs, next_obs=next_obs)


def _with_time_axis(transitions: Transition) -> Transition:
    if not isinstance(transitions, Transition):
        raise InputError(
            f"a replay buffer takes a jaxrl.Transition, not {type(transitions).__name__}"
        )
    axes = jnp.ndim(transitions.valid)
    if axes not in (1, 2):
        raise InputError(f"valid must be [env] or [time, env], not {jnp.shape(transitions.valid)}")
    flags: dict[str, Any] = {
        name: jnp.asarray(getattr(transitions, name), bool)
        for name in ("terminated", "truncated", "valid")
    }
    arrays: Transition = jax.tree.map(jnp.asarray, transitions._replace(**flags))
    for name, leaf in named_leaves(arrays._replace(extras=())).items():
        if leaf.shape[:axes] != arrays.valid.shape:
            raise InputError(
                f"{name} has the shape {leaf.shape}, but must start with valid's, "
                f"{arrays.valid.shape}"
            )
    with_time: Transition = arrays if axes == 2 else take(arrays._replace(extras=()), None)
    return with_time


def _check_fits(storage: Transition, new: Transition) -> None:
    """An array of another shape could be broadcast into the buffer silently."""
    if new.signals.keys() != storage.signals.keys():
        raise InputError(
            f"the replay buffer stores the signals {list(storage.signals)}, but these transitions "
            f"have {list(new.signals)}"
        )
    stored = {name: leaf.shape[1:] for name, leaf in named_leaves(storage).items()}
    for name, leaf in named_leaves(new).items():
        if leaf.shape[1:] != stored.get(name):
            raise InputError(
                f"a step's {name} has the shape {leaf.shape[1:]}, but the example's had "
                f"{stored.get(name)}"
            )
    if len(new.valid) > len(storage.valid):
        raise InputError(
            f"{new.valid.size:,} transitions arrive at once, but the replay buffer holds "
            f"{storage.valid.size:,}; raise its capacity"
        )


def _observations(state: ReplayState, frames: Frames | None, which: int, *index: Any) -> PyTree:
    rest = take((state.storage.obs, state.storage.next_obs)[which], index)
    return frames.restored(state.frames, rest, which, *index) if frames and state.frames else rest
