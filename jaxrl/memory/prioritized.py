"""Prioritised experience replay (Schaul et al. 2016, arXiv:1511.05952), on a sum tree."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from jaxrl.core.errors import InputError
from jaxrl.core.types import Key, PyTree, Transition, with_signals
from jaxrl.memory.replay import Draw, ReplayBuffer, ReplayState, rows_held
from jaxrl.ops import replicas
from jaxrl.ops.trees import take

# Keeps a transition without error from never being drawn again.
_EPSILON = 1e-6
# Each level of the tree costs a few kernels, so it is wide and shallow.
_FANOUT = 16


class SumTree(struct.PyTreeNode):
    """A tree for each environment, so that several devices can divide them.

    Attributes:
        levels: `[node, env]` arrays, from the priorities up to the `[1, env]` totals. A node is the
            sum of `_FANOUT` nodes of the level below.
        largest: `[1, env]`, the largest priority that has been written back.
    """

    levels: tuple[jax.Array, ...]
    largest: jax.Array

    @classmethod
    def create(cls, length: int, num_envs: int) -> "SumTree":
        """A tree with all priorities 0."""
        sizes = []
        while length > 1:
            length = -(-length // _FANOUT)
            sizes.append(length * _FANOUT)
        levels = tuple(jnp.zeros((size, num_envs), jnp.float32) for size in (*sizes, 1))
        return cls(levels, jnp.zeros((1, num_envs), jnp.float32))

    def set(self, time: jax.Array, env: jax.Array, priority: jax.Array) -> "SumTree":
        """Writes `[n]` priorities. Their ancestors are summed afresh, so no rounding builds up."""
        levels = [self.levels[0].at[time, env].set(priority, mode="promise_in_bounds")]
        node = time
        for level in self.levels[1:]:
            node = node // _FANOUT
            below = levels[-1]
            # Near the root, it is cheaper to sum a whole level than to gather from it.
            if below.size <= 4 * _FANOUT * len(node):
                totals = below.reshape(-1, _FANOUT, below.shape[1]).sum(axis=1)
                levels.append(level.at[: len(totals)].set(totals))
            else:
                totals = _children(below, node, env).sum(axis=1)
                levels.append(level.at[node, env].set(totals, mode="promise_in_bounds"))
        return self.replace(levels=tuple(levels))

    def draw(self, key: Key, size: int) -> tuple[jax.Array, jax.Array]:
        """The `[size]` times and environments of rows drawn in proportion to their priorities."""
        *below, totals = self.levels
        # A number for each level, since one float32 is too coarse for a million rows.
        uniforms = jax.random.uniform(key, (len(self.levels), size), jnp.float32)
        ends = jnp.cumsum(totals[0])
        env = jnp.searchsorted(ends, (1 - uniforms[-1]) * ends[-1]).astype(jnp.int32)
        node = jnp.zeros(size, jnp.int32)
        is_before = np.triu(np.ones((_FANOUT, _FANOUT), np.float32), 1)
        for level, uniform in zip(reversed(below), uniforms, strict=False):
            children = _children(level, node, env)
            starts = jnp.matmul(children, is_before, precision="highest")
            point = uniform * children.sum(axis=1)
            # However the sums round, this never picks a child without priority.
            is_reached = (starts <= point[:, None]) & (children > 0)
            child = jnp.where(is_reached, np.arange(_FANOUT, dtype=np.int32)[None], 0).max(axis=1)
            node = node * _FANOUT + child
        return node, env


def _children(level: jax.Array, node: jax.Array, env: jax.Array) -> jax.Array:
    """`[n, _FANOUT]`: the entries of `level` below `[n]` nodes of the level above it."""
    by_parent = level.reshape(-1, _FANOUT, level.shape[1])
    return by_parent.at[node, :, env].get(mode="promise_in_bounds")


class PrioritizedBatch(NamedTuple):
    """A `Batch` with `[batch]` importance weights, and the indices that `write_back` needs."""

    obs: PyTree
    action: PyTree
    reward: jax.Array
    discount: jax.Array
    next_obs: PyTree
    weight: jax.Array
    indices: tuple[jax.Array, jax.Array]

    @property
    def signals(self) -> Mapping[str, jax.Array]:
        return {}

    def with_signals(self, signals: Mapping[str, jax.Array]) -> "PrioritizedBatch":
        return with_signals(self, signals)


@dataclasses.dataclass(frozen=True)
class PrioritizedReplayBuffer(ReplayBuffer):
    """Draws transition i with probability p_i proportional to (|TD error| + 1e-6) ** alpha.

    New transitions get the largest priority so far, which starts at 1. Its batches also have a
    `weight`: (N * p_i) ** -beta, over the largest in the batch. Sampling and `write_back` take time
    in proportion to the logarithm of the capacity.

    Attributes:
        alpha: The exponent of the priorities; 0 is uniform. It may be traced.
        beta: The exponent of the importance weights; 1 removes the bias. It may be traced.
    """

    takes_fused_keys = True

    alpha: ArrayLike = 0.6
    beta: ArrayLike = 0.4

    def init(self, example: Transition) -> ReplayState:
        state = super().init(example)
        return state.replace(priorities=SumTree.create(*state.storage.valid.shape))

    def add(self, state: ReplayState, transitions: Transition) -> ReplayState:
        length, num_envs = state.storage.valid.shape
        valid = jnp.asarray(transitions.valid, bool).ravel()
        offset, env = jnp.divmod(jnp.arange(len(valid), dtype=jnp.int32), num_envs)
        time = (state.cursor.head + offset) % length
        state = super().add(state, transitions)
        priority = jnp.where(valid, jnp.maximum(state.priorities.largest[0, env], 1), 0)
        return state.replace(priorities=state.priorities.set(time, env, priority))

    def write_back(self, state: ReplayState, batch: Any, td_error: jax.Array) -> ReplayState:
        """Sets a sampled batch's priorities from its `[batch]` or `[critic, batch]` TD errors."""
        time, env = batch.indices
        if td_error.shape[-1:] != time.shape:
            raise InputError(
                f"td_error must be [{len(time)}] or [..., {len(time)}], not {td_error.shape}"
            )
        error = jnp.abs(td_error).reshape(-1, len(time)).mean(axis=0, dtype=jnp.float32)
        # One NaN would spread to the largest priority, and so to all later transitions.
        error = jnp.where(jnp.isfinite(error), error, 1)
        # Using the weights also orders this write after their read, or XLA would copy the tree.
        is_kept = (batch.weight > 0) & _is_usable(state, time, env)
        priority = jax.lax.stop_gradient(jnp.where(is_kept, (error + _EPSILON) ** self.alpha, 0))
        tree = state.priorities.set(time, env, priority)
        largest = jnp.maximum(tree.largest, replicas.maximum(priority.max()))
        return state.replace(priorities=tree.replace(largest=largest))

    def draw(self, state: ReplayState, key: Key) -> Draw:
        tree = state.priorities
        time, env = tree.draw(key, replicas.share("batch_size", self.batch_size))
        priority = tree.levels[0][time, env]
        is_usable = _is_usable(state, time, env)
        probability = jnp.where(is_usable, priority / tree.levels[-1].sum(), 1)
        weight = (replicas.minimum(probability.min()) / probability) ** self.beta
        return Draw(time, env, jnp.where(is_usable, weight, 0))

    def gather(
        self,
        state: ReplayState,
        draw: Draw,
        rewards: jax.Array,
        terminated: jax.Array,
        gamma: ArrayLike,
    ) -> Any:
        assert draw.weight is not None
        batch = super().gather(state, draw, rewards, terminated, gamma)
        if state.frames:
            # An actor's loss has no weights, and must not see a row with other rows' frames.
            rows = jnp.where(draw.weight > 0, jnp.arange(len(draw.time)), draw.weight.argmax())
            batch = take(batch, rows)
        weighted = PrioritizedBatch(*batch, draw.weight, (draw.time, draw.env))
        return weighted.with_signals(batch.signals)


def _is_usable(state: ReplayState, time: jax.Array, env: jax.Array) -> jax.Array:
    """False in an empty buffer, and for old rows that have lost their frames."""
    age = (state.cursor.head - 1 - time) % len(state.storage.valid)
    return state.storage.valid[time, env] & (age < rows_held(state))
