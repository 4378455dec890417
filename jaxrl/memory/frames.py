"""Keeps each frame of stacked images once, and rebuilds the stacks.

Frames are numbered as they enter an environment's ring, and each row of the replay buffer notes
which are its own. What two stacks share is found by comparing them. So they come back
exactly, however an environment pads them after a reset, and also where a lost life ends an
episode but no stack.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.core.spaces import ArraySpace, Space, array_spaces, map_space
from jaxrl.core.types import PyTree, Transition
from jaxrl.networks.inputs import is_image, is_planes_first
from jaxrl.ops.trees import take

# An episode has a frame more than it has steps. The ring has room for one in so many steps.
STEPS_PER_SPARE_FRAME = 16
OBS, NEXT_OBS = 0, 1


class FramesState(struct.PyTreeNode):
    """The first three start with the axes `[time, env]`, and the others with `[1, env]`.

    Attributes:
        ring: Laid out as an observation, with a flat frame for each stack, and else `None`.
        newest: Per row of the buffer, the number of its newest frame.
        ages: Per row, `[2, stack]`: by how much the frames of `obs` and `next_obs` are older.
        last: The newest `next_obs`. Reading it from the ring would make XLA copy the ring.
        last_ages: The ages of `last`'s frames, kept apart from `ages` for the same reason.
        count: The number of the newest frame.
        whole_rows: How many of the newest rows still have all their frames.
    """

    ring: PyTree
    newest: jax.Array
    ages: jax.Array
    last: PyTree
    last_ages: jax.Array
    count: jax.Array
    whole_rows: jax.Array


@dataclasses.dataclass(frozen=True)
class Frames:
    """For observations whose images of bytes have `stack` frames on their first axis, oldest first.

    Where more frames arrive than the ring has room for, the oldest rows are lost early.
    """

    space: Space
    stack: int

    @property
    def finds_stacks(self) -> bool:
        """Whether any part of the space can be such a stack."""
        return any(map(self._is_stack, array_spaces(self.space).values()))

    def init(self, length: int, num_envs: int) -> FramesState:
        """Allocates what goes with a replay buffer of `length` rows."""

        def frames(*leading: int) -> PyTree:
            return self._on_stacks(
                lambda part: jnp.zeros((*leading, part.size // self.stack), part.dtype)
            )

        return FramesState(
            ring=frames(length + length // STEPS_PER_SPARE_FRAME + 2 * self.stack, num_envs),
            newest=jnp.zeros((length, num_envs), jnp.int32),
            ages=jnp.zeros((length, num_envs, 2, self.stack), jnp.uint8),
            last=frames(1, num_envs, self.stack),
            last_ages=jnp.zeros((1, num_envs, self.stack), jnp.int32),
            count=jnp.zeros((1, num_envs), jnp.int32),
            whole_rows=jnp.zeros((1, num_envs), jnp.int32),
        )

    def without_stacks(self, obs: PyTree) -> PyTree:
        """What is left for the buffer's own rows."""
        return map_space(lambda part, x: None if self._is_stack(part) else x, self.space, obs)

    def add(self, state: FramesState, transitions: Transition, rows: jax.Array) -> FramesState:
        """Takes the frames of `[time, env]` transitions that go into the buffer's `rows`."""
        obs, next_obs = (
            self._on_stacks(lambda _, x: x.reshape(*x.shape[:2], self.stack, -1), each)
            for each in (transitions.obs, transitions.next_obs)
        )
        before = jax.tree.map(lambda *x: jnp.concatenate(x)[:-1], state.last, next_obs)
        earlier, later = np.s_[:, :, :-1], np.s_[:, :, 1:]
        likeness = (
            _are_equal(before, obs).all(axis=2),
            _are_equal(take(obs, earlier), take(obs, later)),
            _are_equal(take(next_obs, earlier), take(obs, later)).all(axis=2),
        )
        start = state.count[0], state.count[0, :, None] - state.last_ages[0]
        (count, last), (numbers, is_new) = jax.lax.scan(jax.vmap(_number), start, likeness)

        size, period = _size(state), _period(state)
        # What this very call would write over is left out, as is what the ring has already.
        is_kept = is_new & (count[None, :, None, None] - numbers < size)
        places = (
            jnp.where(is_kept, numbers % size, size),
            np.arange(len(count))[None, :, None, None],
        )
        ring = jax.tree.map(
            lambda old, *new: old.at[places].set(jnp.stack(new, axis=2), mode="drop"),
            *(state.ring, obs, next_obs),
        )
        newest = numbers[:, :, NEXT_OBS, -1]
        state = state.replace(
            ring=ring,
            newest=state.newest.at[rows].set(newest % period),
            ages=state.ages.at[rows].set((newest[..., None, None] - numbers).astype(jnp.uint8)),
            last=take(next_obs, np.s_[-1:]),
            last_ages=(count[:, None] - last)[None],
            count=count[None] % period,
        )
        return state.replace(whole_rows=_whole_rows(state, rows)[None])

    def restored(self, state: FramesState, rest: PyTree, which: int, time: Any, env: Any) -> PyTree:
        """Puts the stacks back into the `rest` of the `OBS` or `NEXT_OBS` of some rows."""
        numbers = state.newest[time, env][..., None] - state.ages[time, env, which].astype("int32")
        places = numbers % _size(state), env[..., None]

        def restore(part: ArraySpace, ring: Any, kept: Any) -> Any:
            return kept if ring is None else ring[places].reshape(*numbers.shape[:-1], *part.shape)

        return map_space(restore, self.space, state.ring, rest)

    def _on_stacks(self, function: Any, *obs: PyTree) -> PyTree:
        return map_space(
            lambda part, *x: function(part, *x) if self._is_stack(part) else None, self.space, *obs
        )

    def _is_stack(self, part: ArraySpace) -> bool:
        if not (is_image(part) and part.dtype == np.uint8):
            return False
        return self.stack == 1 or (is_planes_first(part) and part.shape[0] % self.stack == 0)


def _are_equal(first: PyTree, second: PyTree) -> jax.Array:
    """Frame by frame, over all stacks of an observation."""
    flags = jax.tree.map(lambda left, right: (left == right).all(axis=-1), first, second)
    return jnp.stack(jax.tree.leaves(flags)).all(axis=0)


def _number(so_far: Any, likeness: Any) -> tuple[Any, Any]:
    """Numbers the `[2, stack]` frames of one environment's row, and says which are new."""
    (count, last), (goes_on, repeats, has_shifted) = so_far, likeness
    new_in_obs = ~goes_on & jnp.append(True, ~repeats)
    new_in_next = jnp.append(jnp.full(len(repeats), ~has_shifted), True)
    is_new = jnp.stack([new_in_obs, new_in_next])
    fresh = count + is_new.cumsum(dtype=jnp.int32).reshape(is_new.shape)
    obs = jnp.where(goes_on, last, fresh[OBS])
    next_obs = jnp.where(new_in_next, fresh[NEXT_OBS], jnp.roll(obs, -1))
    return (next_obs[-1], next_obs), (jnp.stack([obs, next_obs]), is_new)


def _whole_rows(state: FramesState, written: jax.Array) -> jax.Array:
    """By environment. Rows lose their frames in the order in which they came."""
    length, envs = len(state.newest), np.arange(state.count.shape[1])

    def is_oldest_broken(rows: jax.Array) -> jax.Array:
        oldest = (written[-1] + 1 - rows) % length, envs
        since = (state.count[0] - state.newest[oldest]) % _period(state)
        return since + state.ages[oldest][:, OBS, 0].astype(jnp.int32) >= _size(state)

    rows: jax.Array = jax.lax.while_loop(
        lambda rows: is_oldest_broken(rows).any(),
        lambda rows: rows - is_oldest_broken(rows).astype(jnp.int32),
        jnp.minimum(state.whole_rows[0] + len(written), length),
    )
    return rows


def _size(state: FramesState) -> int:
    return len(jax.tree.leaves(state.ring)[0])


def _period(state: FramesState) -> int:
    """Numbers start again after a whole number of rings, so that they fit into 32 bits."""
    return _size(state) * max(2**30 // _size(state), 1)
