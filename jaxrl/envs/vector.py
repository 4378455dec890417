"""Many copies of one environment, with time limits, episode statistics and automatic resets."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl._platform import lapack
from jaxrl._platform.keys import standard
from jaxrl.core.errors import refuse_unknown
from jaxrl.core.multi_agent import ACTING, GONE, GROUPS, STATUS, MultiAgentSpec
from jaxrl.core.observations import MISFIT, largest_flagged, unknown_choices
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, PyTree, TimeStep, Transition
from jaxrl.core.values import SIZE, read_value
from jaxrl.envs.checked import checked_reset, checked_step, time_limit, with_goal
from jaxrl.envs.registry import EnvLike, make_env
from jaxrl.envs.traits import require_jax
from jaxrl.ops import replicas
from jaxrl.ops.branching import any_in_any_seed
from jaxrl.ops.trees import finite_rows, put_rows, select, take, zero_unless

# The environment's states and observations after a reset, `[row, ...]`.
Starts = tuple[PyTree, PyTree]
# Up to so many, choosing the rows would cost as much as resetting all.
_FEW_BLOCKS = 4


class Episodes(struct.PyTreeNode):
    """The episodes under way in a `VectorEnv`. Every leaf starts with the axis `[env]`.

    Attributes:
        state: The environment's own.
        obs: The observations to act on.
        length: The steps so far.
        total_reward: The return so far.
    """

    state: PyTree
    obs: PyTree
    length: jax.Array
    total_reward: jax.Array


class VectorEnv:
    """Steps copies of a pure-JAX environment under `vmap`, and resets those whose episodes end.

    Its methods are pure. They take actions as agents give them: in [-1, 1] or 0..n-1. Among many
    copies, only blocks of those that have ended are reset.

    Args:
        env: An ID, or anything else that `make_env` takes.
        num_envs: The number of copies.

    Attributes:
        spec: The spaces of one copy.
    """

    def __init__(self, env: EnvLike, num_envs: int) -> None:
        self.env = require_jax(make_env(env), "VectorEnv", "for this one, use Gymnasium's own")
        self.num_envs: int = read_value("num_envs", num_envs, int, SIZE)
        self.spec = self.env.spec
        lapack.prevent_hangs()

    def reset(self, key: Key, params: PyTree = None, goals: jax.Array | None = None) -> Episodes:
        """Starts an episode in every copy.

        Args:
            key: Draws the initial states.
            params: The environment's parameters, `[env, ...]`. Default: its own in every copy.
            goals: `[env, ...]` goals, in place of those that a goal environment draws.
        """
        params = self.repeated() if params is None else params
        rows = jnp.arange(self.num_envs)
        return self._begin(self.draw_starts(self.keys(key, rows), params), params, goals)

    def step(
        self,
        episodes: Episodes,
        action: PyTree,
        key: Key,
        params: PyTree = None,
        goals: jax.Array | None = None,
        *,
        reset_key: Key | None = None,
    ) -> tuple[Episodes, Transition, dict[str, Any]]:
        """Takes `[env, ...]` actions, and starts a new episode wherever one ends.

        Args:
            episodes: From `reset` or `step`.
            action: `[env, action_size]` in [-1, 1], or `[env]` in 0..n-1.
            key: Draws the step's randomness.
            params: As for `reset`. They are not kept, so pass them at every step.
            goals: As for `reset`, for the episodes that start now.
            reset_key: Draws their initial states. Default: one split from `key`.

        Returns:
            The next `Episodes`; the `[env]` `Transition`, whose `next_obs` is from before any
            reset; and a dict of `episode_return` and `episode_length`, which are `[env]` and final
            where the episode has ended, with the environment's own `info`. A step that gives NaN or
            infinity ends its episode, and its transition is zeros with `valid` false.
        """
        if reset_key is None:
            key, reset_key = jax.random.split(key)
        params = self.repeated() if params is None else params
        after, ended, transition, report = self.transit(episodes, action, key, params)

        def restart(in_blocks: bool, after: Episodes, *given: Any) -> Episodes:
            ended, key, params, goals = given
            starts = self.starts_from(key, params)
            return self.restart(after, ended, starts, params, goals, in_blocks=in_blocks)

        # A loop over blocks has no gradient.
        restarted = jax.custom_jvp(functools.partial(restart, True))
        restarted.defjvp(functools.partial(jax.jvp, functools.partial(restart, False)))
        return restarted(after, ended, reset_key, params, goals), transition, report

    def transit(
        self,
        episodes: Episodes,
        action: PyTree,
        key: Key,
        params: PyTree,
        signal_names: Sequence[str] = (),
    ) -> tuple[Episodes, jax.Array, Transition, dict[str, Any]]:
        """The first half of `step`. It also gives `[env]` flags of the episodes that have ended."""
        after, outcome = self.advance(episodes, action, key, params)
        valid = is_valid(episodes.obs, action, outcome)
        refuse_unknown("signal in the environment's info", signal_names, outcome.info)
        if signals := {name: outcome.info[name] for name in signal_names}:
            valid &= finite_rows(signals)
        transition = Transition(
            obs=episodes.obs,
            action=action,
            reward=jnp.asarray(outcome.reward),
            next_obs=outcome.obs,
            terminated=jnp.asarray(outcome.terminated),
            truncated=jnp.asarray(outcome.truncated),
            valid=valid,
        ).with_signals(signals)
        ended = transition.terminated | transition.truncated | ~valid
        totals = {"episode_return": after.total_reward, "episode_length": after.length}
        return after, ended, zero_unless(valid, transition), totals | {"info": dict(outcome.info)}

    def restart(
        self,
        episodes: Episodes,
        ended: jax.Array,
        starts: Callable[[jax.Array], Starts],
        params: PyTree,
        goals: jax.Array | None,
        *,
        in_blocks: bool = True,
    ) -> Episodes:
        """The second half of `step`: new episodes where `ended`, from the `starts` of some rows."""

        def begin(rows: jax.Array) -> Episodes:
            return self._begin(starts(rows), *take((params, goals), rows))

        size = block_size(self.num_envs)
        if self.num_envs <= _FEW_BLOCKS * size or not in_blocks:
            # A branch, so that it costs nothing while no episode ends.
            restarted: Episodes = jax.lax.cond(
                any_in_any_seed(ended),
                lambda: select(ended, begin(jnp.arange(self.num_envs)), episodes),
                lambda: episodes,
            )
            return restarted

        def restart_block(carried: tuple[Episodes, jax.Array]) -> tuple[Episodes, jax.Array]:
            episodes, waiting = carried
            rows, is_waiting = most_urgent(waiting, size)
            episodes = put_rows(episodes, (rows,), begin(rows), is_waiting)
            return episodes, waiting.at[rows].set(False)

        restarted, _ = jax.lax.while_loop(
            lambda carried: any_in_any_seed(carried[1]), restart_block, (episodes, ended)
        )
        return restarted

    def starts_from(self, key: Key, params: PyTree) -> Callable[[jax.Array], Starts]:
        """For `restart`: draws the starts of some rows, as `reset` would for all."""
        return lambda rows: self.draw_starts(self.keys(key, rows), take(params, rows))

    def draw_starts(self, keys: Key, params: PyTree) -> Starts:
        """The environment's `reset`, for each of some keys and their parameters."""
        return jax.vmap(functools.partial(checked_reset, self.env))(standard(keys), params)

    def advance(
        self, episodes: Episodes, action: PyTree, key: Key, params: PyTree = None
    ) -> tuple[Episodes, TimeStep]:
        """A step without resets, so that final states show."""
        params = self.repeated() if params is None else params
        self.spec.assert_action(action, self.num_envs)
        keys = standard(self.keys(key, jnp.arange(self.num_envs)))
        state, outcome = jax.vmap(functools.partial(checked_step, self.env))(
            episodes.state, self.spec.to_env_action(action), keys, params
        )
        if isinstance(self.spec, MultiAgentSpec):
            outcome = _for_learners(self.spec, outcome, episodes.obs[STATUS] == ACTING)
        outcome = _with_misfit(self.spec, episodes.obs, outcome)
        length = episodes.length + 1
        outcome = outcome._replace(truncated=outcome.truncated | (length >= time_limit(self.env)))
        return Episodes(state, outcome.obs, length, episodes.total_reward + outcome.reward), outcome

    def repeated(self, params: PyTree = None) -> PyTree:
        """These parameters, or else the environment's own, once per copy."""

        def repeat(leaf: Any) -> jax.Array:
            leaf = jnp.asarray(leaf)
            return jnp.broadcast_to(leaf, (self.num_envs, *leaf.shape)).astype(leaf.dtype)

        return jax.tree.map(repeat, self.env.params if params is None else params)

    def keys(self, key: Key, rows: jax.Array) -> Key:
        """By a copy's place among those of all replicas, so that the devices change no episode."""
        places = rows + replicas.index() * self.num_envs
        return jax.vmap(jax.random.fold_in, (None, 0))(key, places)

    def _begin(self, starts: Starts, params: PyTree, goals: jax.Array | None) -> Episodes:
        state, obs = jax.vmap(functools.partial(with_goal, self.env))(starts, params, goals)
        count = len(jax.tree.leaves(obs)[0])
        if isinstance(self.spec, MultiAgentSpec):
            obs = self.spec.stack_obs(obs, jnp.full((count, len(self.spec.agents)), ACTING))
        length = jnp.zeros(count, jnp.int32)
        total_reward = jnp.zeros((count, *self.spec.reward_shape), jnp.float32)
        return Episodes(state, obs, length, total_reward)


def block_size(num_envs: int) -> int:
    """How many resets run side by side. On an accelerator, thousands take as long as one."""
    return max(32 if jax.default_backend() == "cpu" else 8192, num_envs // 32)


def most_urgent(urgency: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The indices of the largest entries, and whether each is above 0."""
    values, indices = jax.lax.top_k(urgency.astype(jnp.float32), count)
    return indices, values > 0


def is_valid(obs: PyTree, action: PyTree, outcome: TimeStep) -> jax.Array:
    """`[env]` flags of the steps whose numbers are all finite, and of their spaces."""
    is_finite = finite_rows((obs, action, outcome.reward, outcome.obs))
    if MISFIT not in outcome.info:
        return is_finite
    return is_finite & jnp.isneginf(outcome.info[MISFIT])


def _with_misfit(spec: EnvSpec, obs: PyTree, outcome: TimeStep) -> TimeStep:
    """Notes choices out of range, except after a termination, where nothing looks at them."""
    parts = unknown_choices(spec, obs)
    for values, flags in unknown_choices(spec, outcome.obs):
        parts.append((values, zero_unless(jnp.logical_not(outcome.terminated), flags)))
    if not parts:
        return outcome
    misfit = jnp.maximum(largest_flagged(parts, axes=1), outcome.info.get(MISFIT, -jnp.inf))
    return outcome._replace(info={**outcome.info, MISFIT: misfit})


def _for_learners(spec: MultiAgentSpec, outcome: TimeStep, has_acted: jax.Array) -> TimeStep:
    """Stacks dicts by agent. What they hold for an agent that is gone does not count."""
    reward, terminated = (
        jnp.stack([by_agent[agent] for agent in spec.agents], axis=1)
        for by_agent in (outcome.reward, outcome.terminated)
    )
    goes_on = has_acted & ~terminated
    obs = spec.stack_obs(outcome.obs, jnp.where(goes_on, ACTING, GONE))
    for name, group in spec.groups.items():
        obs[GROUPS][name] = zero_unless(goes_on[:, group.places], obs[GROUPS][name])
    if not spec.team_reward:
        reward = jnp.where(has_acted, reward, 0.0)
    return outcome._replace(obs=obs, reward=reward, terminated=~goes_on.any(axis=1))
