"""Relabels a replay buffer's samples with achieved goals (Andrychowicz et al. 2017)."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl._platform.keys import key_for
from jaxrl.core.goals import RelabelRequest, RelabelResult
from jaxrl.core.types import ACHIEVED_GOAL, DESIRED_GOAL, Batch, Key, Metrics, PyTree, Transition
from jaxrl.memory.base import Memory
from jaxrl.memory.replay import Draw, ReplayBuffer, ReplayState
from jaxrl.ops.trees import select, take


class Proposal(NamedTuple):
    """Drawn transitions, and the `[batch]` goals that they are to be learned for."""

    draw: Draw
    goal: jax.Array
    is_relabelled: jax.Array


@dataclasses.dataclass(frozen=True)
class Hindsight(Memory):
    """Samples in three stages: `propose` goals, `request` their rewards, and build the `batch`.

    An invalid transition ends an episode. One that is still under way counts as far as it has come.

    Attributes:
        buffer: Stores the transitions, and draws them.
        relabel: Maps an `[n_step, batch]` request and `[batch]` parameters to their result.
        strategy: "future", "final" or "episode".
        ratio: Relabelled rows for each row that keeps its goal.
        longest_episode: The time limit, which shortens the search for an episode's end.
        env_params: The `[env]` parameters of a pure-JAX environment.
    """

    takes_fused_keys = True

    buffer: ReplayBuffer
    relabel: Callable[[RelabelRequest, PyTree], RelabelResult]
    strategy: str = "future"
    ratio: ArrayLike = 8.0
    longest_episode: int | None = None
    env_params: PyTree = None

    def init(self, example: Transition) -> ReplayState:
        state = self.buffer.init(example)
        return state.replace(age=jnp.zeros(state.storage.valid.shape, jnp.int32))

    def add(self, state: ReplayState, transitions: Transition) -> ReplayState:
        assert state.age is not None
        length = len(state.age)
        count = len(transitions.valid)
        head = state.cursor.head
        last_age = state.age[head - 1]
        after = self.buffer.add(state, transitions)
        # From the new storage: reading the old one as well would make XLA copy it.
        rows = (head + jnp.arange(-1, count, dtype=jnp.int32)) % length
        valid = after.storage.valid[rows]
        ended = after.storage.terminated[rows] | after.storage.truncated[rows]
        is_first = ~valid[1:] | ~valid[:-1] | ended[:-1]
        times = jnp.arange(count, dtype=jnp.int32)[:, None]
        began = jax.lax.cummax(jnp.where(is_first, times, -1 - last_age[None]), axis=0)
        age = state.age.at[rows[1:]].set(
            jnp.minimum(times - began, length), unique_indices=True, mode="promise_in_bounds"
        )
        return after.replace(age=age)

    def sample(self, state: ReplayState, key: Key, gamma: ArrayLike) -> Batch:
        proposal = self.propose(state, key)
        params = take(self.env_params, proposal.draw.env)
        return self.batch(
            state, proposal, self.relabel(self.request(state, proposal), params), gamma
        )

    def write_back(self, state: ReplayState, batch: Batch, td_error: jax.Array) -> PyTree:
        return self.buffer.write_back(state, batch, td_error)

    def cut_episodes(self, state: ReplayState) -> ReplayState:
        return self.buffer.cut_episodes(state)

    def shortfall(self, state: ReplayState, wanted: int) -> ArrayLike:
        return self.buffer.shortfall(state, wanted)

    def metrics(self, state: ReplayState) -> Metrics:
        return self.buffer.metrics(state)

    def with_env_params(self, params: PyTree) -> Self:
        return dataclasses.replace(self, env_params=params)

    def propose(self, state: ReplayState, key: Key) -> Proposal:
        """Draws transitions, and new goals for some of them."""
        assert state.age is not None
        draw_key, goal_key, choice_key = jax.random.split(key, 3)
        draw = self.buffer.draw(state, key_for(self.buffer, draw_key))
        time, env, _ = draw
        length = len(state.age)
        newer = (state.cursor.head - 1 - time) % length
        offset = ahead = self._rows_ahead(state.age, time, env, newer)
        if self.strategy != "final":
            older = jnp.minimum(state.age[time, env], state.cursor.filled - 1 - newer)
            first = -older if self.strategy == "episode" else 0
            offset = jax.random.randint(goal_key, time.shape, first, ahead + 1)
        original = state.storage.obs[DESIRED_GOAL][time, env]
        achieved = state.storage.next_obs[ACHIEVED_GOAL][(time + offset) % length, env]
        is_relabelled = jax.random.uniform(choice_key, time.shape) < 1 - 1 / jnp.add(self.ratio, 1)
        goal = select(is_relabelled, achieved.astype(original.dtype), original)
        return Proposal(draw, goal, is_relabelled)

    def request(self, state: ReplayState, proposal: Proposal) -> RelabelRequest:
        """The `[n_step, batch]` steps whose rewards and terminations depend on the new goals."""
        storage = state.storage
        window = self.buffer.window(state, proposal.draw)
        original = storage.next_obs[DESIRED_GOAL][window]
        return RelabelRequest(
            achieved=storage.next_obs[ACHIEVED_GOAL][window],
            desired=jnp.broadcast_to(proposal.goal, original.shape),
            original=original,
            terminated=storage.terminated[window],
            is_needed=proposal.is_relabelled[None] & storage.valid[window],
        )

    def batch(
        self, state: ReplayState, proposal: Proposal, result: RelabelResult, gamma: ArrayLike
    ) -> Batch:
        """Rows that keep their goals keep their stored rewards too."""
        storage = state.storage
        draw, goal, is_relabelled = proposal
        window = self.buffer.window(state, draw)
        rewards = jnp.where(is_relabelled[None], result.reward, storage.reward[window])
        terminated = jnp.where(is_relabelled[None], result.terminated, storage.terminated[window])
        batch = self.buffer.gather(state, draw, rewards, terminated, gamma)
        # The environment may have moved the goal on since.
        next_goal = select(is_relabelled, goal, batch.next_obs[DESIRED_GOAL])
        return batch._replace(
            obs=batch.obs | {DESIRED_GOAL: goal},
            next_obs=batch.next_obs | {DESIRED_GOAL: next_goal},
        )

    def _rows_ahead(
        self, age: jax.Array, time: jax.Array, env: jax.Array, newer: jax.Array
    ) -> jax.Array:
        """How many of the `newer` rows are of each row's episode.

        The row k places on is, exactly if its age is k or more. So bisection finds the end, and
        no episode's end needs to be written back to its earlier rows.
        """
        length = len(age)
        bits = (min(self.longest_episode or length, length) - 1).bit_length()

        def refine(done: jax.Array, found: jax.Array) -> jax.Array:
            tried = found + (1 << (bits - 1 - done))
            holds = (tried <= newer) & (age[(time + tried) % length, env] >= tried)
            return jnp.where(holds, tried, found)

        found: jax.Array = jax.lax.fori_loop(0, bits, refine, jnp.zeros_like(time))
        return found
