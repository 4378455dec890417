"""What a goal curriculum keeps: a round's goals with their outcomes, and an archive."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from jaxrl.agents.parts.learner import Learner
from jaxrl.core.counters import Lockstep
from jaxrl.core.spaces import Box
from jaxrl.core.types import ACHIEVED_GOAL, DESIRED_GOAL, Key, Transition
from jaxrl.ops import replicas
from jaxrl.ops.trees import select


class Archive(struct.PyTreeNode):
    """A ring of `[row, size]` goals that lie apart, and how many have ever entered it."""

    goals: jax.Array
    count: jax.Array

    def has_near(self, goal: jax.Array, spacing: ArrayLike) -> jax.Array:
        """Whether the archive holds a goal within `spacing` of this one."""
        is_near = jnp.linalg.norm(self.goals - goal[None], axis=1) <= spacing
        return jnp.any(is_near & (jnp.arange(len(self.goals)) < self.count))

    def extended(self, goals: jax.Array, is_wanted: jax.Array, spacing: ArrayLike) -> Self:
        """Adds, in turn, each wanted goal that is farther than `spacing` from all that it holds."""

        def add(archive: Self, row: tuple[jax.Array, jax.Array]) -> tuple[Self, None]:
            (goal, wanted), places = row, jnp.arange(len(self.goals))
            enters = wanted & ~archive.has_near(goal, spacing)
            is_its_place = enters & (places == archive.count % len(places))
            goals = select(is_its_place, goal[None], archive.goals)
            return archive.replace(goals=goals, count=archive.count + enters), None

        return jax.lax.scan(add, self, (goals, is_wanted))[0]

    def draw(self, key: Key, otherwise: jax.Array) -> jax.Array:
        """Draws as many goals as `otherwise` has. An empty archive gives `otherwise`.

        Half come from the newest quarter, which lies nearest to the frontier.
        """
        held = jnp.minimum(self.count, len(self.goals))
        ages = jax.random.uniform(key, (len(otherwise),), jnp.float32) ** 2 * held
        rows = (self.count - 1 - ages.astype(jnp.int32)) % len(self.goals)
        return jnp.where(held > 0, self.goals[rows], otherwise)


class Round(struct.PyTreeNode, Lockstep):
    """How many rounds have ended, and the steps that this one has had."""

    number: jax.Array
    steps: jax.Array


class Curriculum(struct.PyTreeNode):
    """The round's `[goal, size]` goals with their `tries` and `successes`, and what makes them."""

    generator: Learner
    discriminator: Learner
    archive: Archive
    goals: jax.Array
    tries: jax.Array
    successes: jax.Array
    # The last round's share of good goals.
    good_share: jax.Array
    round: Round
    key_data: jax.Array


def bounds(space: Box) -> tuple[jax.Array, jax.Array]:
    """The space's, as `[1, size]` rows."""
    low, high = (jnp.asarray(x, jnp.float32).reshape(1, -1) for x in (space.low, space.high))
    return low, high


def to_unit(space: Box, goals: jax.Array) -> jax.Array:
    """Maps `[goal, size]` goals to [-1, 1]."""
    low, high = bounds(space)
    return 2 * (goals - low) / jnp.where(high > low, high - low, 1) - 1


def with_visited_goals(
    curriculum: Curriculum, space: Box, transitions: Transition, key: Key, share: jax.Array
) -> Curriculum:
    """Keeps the goals a uniform sample of the round's steps, of which these are a `share`."""
    by_replica = replicas.stacked((transitions.next_obs[ACHIEVED_GOAL], transitions.valid))
    visited, valid = (jax.lax.collapse(x.swapaxes(0, 1), 0, 3) for x in by_replica)
    row_key, chance_key = jax.random.split(key)
    rows = jax.random.randint(row_key, curriculum.tries.shape, 0, len(valid))
    is_taken = valid[rows] & (jax.random.uniform(chance_key, rows.shape) < share)
    goals = jnp.clip(visited[rows].reshape(curriculum.goals.shape), *bounds(space))
    return curriculum.replace(goals=select(is_taken, goals, curriculum.goals))


def with_outcomes(curriculum: Curriculum, goals: jax.Array, rows: Transition) -> Curriculum:
    """By value, so that episodes from an earlier round count for nothing, and twins share."""
    desired = rows.obs[DESIRED_GOAL].reshape(len(rows.valid), -1)
    is_for = (goals.reshape(len(goals), 1, -1) == desired[None]).all(axis=2)
    tried = is_for & (rows.terminated | rows.truncated)[None]
    succeeded = tried & jnp.asarray(rows.success, bool)[None]
    counts = tried.sum(axis=1, dtype=jnp.int32), succeeded.sum(axis=1, dtype=jnp.int32)
    tries, successes = replicas.total(counts)
    return curriculum.replace(
        tries=curriculum.tries + tries, successes=curriculum.successes + successes
    )
