"""A replay that gives steps goals which their episodes achieved (Andrychowicz et al. 2017)."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl.core.goals import Question, Verdict
from jaxrl.core.types import ACHIEVED_GOAL, DESIRED_GOAL, Batch, Key, Transition
from jaxrl.memory.replay import Replay, ReplayState, Window
from jaxrl.ops.trees import select


class HindsightState(ReplayState):
    """`age` is `[time, env]`: how many rows of its episode came before each, up to the length."""

    age: jax.Array


class Proposal(NamedTuple):
    """Drawn windows, and the `[batch]` goals that they are to be learned for."""

    window: Window
    goal: jax.Array
    is_relabelled: jax.Array


@dataclasses.dataclass(frozen=True)
class Hindsight(Replay):
    """Relabels in stages, between which the environment judges: `propose`, `question`, `batch`.

    A hole ends an episode. One that is still under way counts as far as it has come.
    """

    strategy: str = "future"
    longest_episode: int | None = None

    def init(self, example: Transition) -> HindsightState:
        plain = super().init(example)
        age = jnp.zeros(plain.storage.valid.shape, jnp.int32)
        return HindsightState(**vars(plain), age=age)

    def add(self, state: Any, transitions: Transition) -> HindsightState:
        length, count, head = len(state.age), len(transitions.valid), state.cursor.head
        last_age = state.age[head - 1]
        after: Any = super().add(state, transitions)
        # From the new storage: reading the old one as well would make XLA copy it.
        rows, held = (head + jnp.arange(-1, count, dtype=jnp.int32)) % length, after.storage
        valid, ended = held.valid[rows], held.terminated[rows] | held.truncated[rows]
        is_first = ~valid[1:] | ~valid[:-1] | ended[:-1]
        times = jnp.arange(count, dtype=jnp.int32)[:, None]
        began = jax.lax.cummax(jnp.where(is_first, times, -1 - last_age[None]), axis=0)
        age = state.age.at[rows[1:]].set(
            jnp.minimum(times - began, length), unique_indices=True, mode="promise_in_bounds"
        )
        with_ages: HindsightState = after.replace(age=age)
        return with_ages

    def propose(self, state: HindsightState, key: Key, ratio: ArrayLike) -> Proposal:
        """Draws windows, and new goals for `ratio` of them per one that keeps its own."""
        window_key, goal_key, choice_key = jax.random.split(key, 3)
        window, storage = self._draw_window(state, window_key), state.storage
        time, env = window[0][0], window[1][0]
        newer = (state.cursor.head - 1 - time) % len(state.age)
        offset = ahead = self._rows_ahead(state, time, env, newer)
        if self.strategy != "final":
            older = jnp.minimum(state.age[time, env], state.cursor.filled - 1 - newer)
            first = -older if self.strategy == "episode" else 0
            offset = jax.random.randint(goal_key, time.shape, first, ahead + 1)
        own = storage.obs[DESIRED_GOAL][time, env]
        achieved = storage.next_obs[ACHIEVED_GOAL][(time + offset) % len(state.age), env]
        is_relabelled = jax.random.uniform(choice_key, time.shape) < 1 - 1 / jnp.add(ratio, 1)
        return Proposal(
            window, select(is_relabelled, achieved.astype(own.dtype), own), is_relabelled
        )

    def question(self, state: HindsightState, proposal: Proposal) -> Question:
        """The `[n_step, batch]` steps of the windows."""
        storage, window = state.storage, proposal.window
        original = storage.next_obs[DESIRED_GOAL][window]
        return Question(
            achieved=storage.next_obs[ACHIEVED_GOAL][window],
            desired=jnp.broadcast_to(proposal.goal, original.shape),
            original=original,
            terminated=storage.terminated[window],
            is_asked=proposal.is_relabelled[None] & storage.valid[window],
        )

    def batch(
        self, state: HindsightState, proposal: Proposal, verdict: Verdict, gamma: ArrayLike
    ) -> Batch:
        """Rows that keep their goals keep their stored rewards too."""
        storage, (window, goal, is_relabelled) = state.storage, proposal
        rewards = jnp.where(is_relabelled[None], verdict.reward, storage.reward[window])
        terminated = jnp.where(is_relabelled[None], verdict.terminated, storage.terminated[window])
        batch = self._fold(state, window, rewards, terminated, gamma)
        # The environment may have moved the goal on since.
        next_goal = select(is_relabelled, goal, batch.next_obs[DESIRED_GOAL])
        return batch._replace(
            obs=batch.obs | {DESIRED_GOAL: goal},
            next_obs=batch.next_obs | {DESIRED_GOAL: next_goal},
        )

    def _rows_ahead(
        self, state: HindsightState, time: jax.Array, env: jax.Array, newer: jax.Array
    ) -> jax.Array:
        """How many of the `newer` rows are of each row's episode.

        The row k places on is, exactly if its age is k or more. So bisection finds the end, and
        no episode's end needs to be written back to its earlier rows.
        """
        length = len(state.age)
        bits = (min(self.longest_episode or length, length) - 1).bit_length()

        def refine(done: jax.Array, found: jax.Array) -> jax.Array:
            tried = found + (1 << (bits - 1 - done))
            holds = (tried <= newer) & (state.age[(time + tried) % length, env] >= tried)
            return jnp.where(holds, tried, found)

        found: jax.Array = jax.lax.fori_loop(0, bits, refine, jnp.zeros_like(time))
        return found
