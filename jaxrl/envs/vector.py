"""Many copies of one environment, with time limits, episode statistics and fresh resets."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.core.multi_agent import ACTING, GONE, GROUPS, STATUS, MultiAgentSpec
from jaxrl.core.observations import MISFIT, largest_flagged, unknown_choices
from jaxrl.core.protocols import Environment
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, PyTree, TimeStep
from jaxrl.envs.checked import checked_reset, checked_step, time_limit
from jaxrl.ops import lapack, replicas
from jaxrl.ops.branching import any_in_any_seed
from jaxrl.ops.random import standard
from jaxrl.ops.trees import finite_rows, select, zero_unless


class Episodes(struct.PyTreeNode):
    """The episodes under way. Every leaf starts with the axis `[env]`."""

    state: PyTree
    obs: PyTree
    length: jax.Array
    total_reward: jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class CompiledVector:
    """Steps `num_envs` copies of `env` under `vmap`. `params` has one row per copy."""

    env: Environment
    num_envs: int

    def __post_init__(self) -> None:
        lapack.prevent_hangs()

    def repeated(self, params: PyTree = None) -> PyTree:
        """These parameters, or else the environment's own, once per copy."""

        def repeat(leaf: Any) -> jax.Array:
            leaf = jnp.asarray(leaf)
            return jnp.broadcast_to(leaf, (self.num_envs, *leaf.shape)).astype(leaf.dtype)

        return jax.tree.map(repeat, self.env.params if params is None else params)

    def reset(self, key: Key, params: PyTree, goals: jax.Array | None = None) -> Episodes:
        """Starts an episode in every copy, with `[env, ...]` goals in place of its own."""
        reset = jax.vmap(functools.partial(checked_reset, self.env))
        state, obs = reset(self._keys(key), params, goals)
        spec, length = self.env.spec, jnp.zeros(self.num_envs, jnp.int32)
        if isinstance(spec, MultiAgentSpec):
            obs = spec.stack_obs(obs, jnp.full((self.num_envs, len(spec.agents)), ACTING))
        total_reward = jnp.zeros((self.num_envs, *spec.reward_shape), jnp.float32)
        return Episodes(state, obs, length, total_reward)

    def step(
        self, episodes: Episodes, action: PyTree, key: Key, params: PyTree
    ) -> tuple[Episodes, TimeStep]:
        """Takes the agents' `[env, ...]` actions. It resets nothing, so final states show."""
        state, outcome = jax.vmap(functools.partial(checked_step, self.env))(
            episodes.state, self.env.spec.to_env_action(action), self._keys(key), params
        )
        if isinstance(self.env.spec, MultiAgentSpec):
            outcome = _for_learners(self.env.spec, outcome, episodes.obs[STATUS] == ACTING)
        outcome = _with_misfit(self.env.spec, episodes.obs, outcome)
        length = episodes.length + 1
        outcome = outcome._replace(truncated=outcome.truncated | (length >= time_limit(self.env)))
        return Episodes(state, outcome.obs, length, episodes.total_reward + outcome.reward), outcome

    def reset_where(
        self,
        ended: jax.Array,
        episodes: Episodes,
        key: Key,
        params: PyTree,
        goals: jax.Array | None = None,
    ) -> Episodes:
        """Starts afresh in the copies that have `ended`, and costs nothing when none has."""
        restarted: Episodes = jax.lax.cond(
            any_in_any_seed(ended),
            lambda: select(ended, self.reset(key, params, goals), episodes),
            lambda: episodes,
        )
        return restarted

    def _keys(self, key: Key) -> Key:
        """By a copy's place among those of all replicas, so that the devices change no episode."""
        places = jnp.arange(self.num_envs) + replicas.index() * self.num_envs
        return standard(jax.vmap(jax.random.fold_in, (None, 0))(key, places))


def is_sound(obs: PyTree, action: PyTree, outcome: TimeStep) -> jax.Array:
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
    reward = jnp.where(has_acted, reward, 0.0)
    return outcome._replace(obs=obs, reward=reward, terminated=~goes_on.any(axis=1))
