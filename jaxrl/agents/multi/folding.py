"""Folds the members of each group of agents into the batch, for a learner of a single agent."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.multi_agent import ACTING, CUT, GONE, GROUPS, STATUS, WORLD_STATE, MultiAgentSpec
from jaxrl.core.spaces import Box, Dict, as_space, map_space, zeros
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import ACTION_MASK, OBSERVATION, PRIVILEGED, PyTree, Transition
from jaxrl.ops.trees import merge_leading_axes, select, zero_unless


@dataclasses.dataclass(frozen=True)
class Folding:
    """Shows a group as one agent in `[env * member]` environments.

    Attributes:
        of: The environment's spec.
        name: The group's name.
        is_central: Whether observations gain a `privileged_state` for a central critic. It is a
            dict of the member's one-hot `identity`, of the `world`, which is the world state or
            else all agents' observations, and of any privileged state of the `member`.
    """

    of: MultiAgentSpec
    name: str
    is_central: bool

    @property
    def places(self) -> np.ndarray:
        """The members' indices among all agents."""
        return np.array(self.of.groups[self.name].places)

    @property
    def members(self) -> int:
        return len(self.places)

    @functools.cached_property
    def spec(self) -> EnvSpec:
        """The spec of one member, as the learner sees it."""
        member = self.of.groups[self.name].spec
        if not self.is_central:
            return member
        spaces = map_space(lambda part: part, Dict(self.of.observation_spaces))
        world = self.of.state_space or self._joined(spaces)
        seen = map_space(lambda part: part, member.observation_space)
        space = as_space(self._with_privileged(seen, world, Box(0, 1, (self.members,))))
        return EnvSpec(space, member.action_space)

    def obs(self, obs: PyTree) -> PyTree:
        """`[env * member, ...]` observations from a learner's `[env, ...]` ones."""
        seen = obs[GROUPS][self.name]
        if self.is_central:
            rows = len(obs[STATUS])
            identity = jnp.tile(jnp.eye(self.members, dtype=jnp.float32), (rows, 1, 1))
            world = jax.tree.map(
                lambda part: jnp.repeat(part[:, None], self.members, axis=1), self._world(obs, rows)
            )
            seen = self._with_privileged(seen, world, identity)
        return merge_leading_axes(seen)

    def unfold(self, tree: PyTree) -> PyTree:
        """`[env, member, ...]` arrays from `[env * member, ...]` ones."""
        return jax.tree.map(lambda leaf: leaf.reshape(-1, self.members, *leaf.shape[1:]), tree)

    def next_carry(self, obs: PyTree, carry: PyTree, before: PyTree, after: PyTree) -> PyTree:
        """The `[env, member, ...]` carry, once its folded form has gone from `before` to `after`.

        An inactive member's waits, so one that joins late starts afresh.
        """
        acts = self.columns(obs[STATUS]) == ACTING

        def advance(kept: jax.Array, old: jax.Array, new: jax.Array) -> Any:
            # An export knows a critic's state by its being passed on untouched.
            return kept if new is old else self.unfold(select(acts, new, old))

        return jax.tree.map(advance, carry, before, after)

    def columns(self, by_agent: jax.Array) -> jax.Array:
        """The members' entries of `[..., env, agent]`, as `[..., env * member]`."""
        return jax.lax.collapse(jnp.asarray(by_agent)[..., self.places], -2)

    def rollout(self, rollout: Transition) -> Transition:
        """A `[time, env * member]` rollout. A member's steps are valid while it acts."""
        valid, terminated, truncated = self._episode_flags(rollout)
        valid &= self.columns(rollout.obs[STATUS]) == ACTING
        status = self.columns(rollout.next_obs[STATUS])
        return Transition(
            obs=jax.vmap(self.obs)(rollout.obs),
            action=jax.vmap(merge_leading_axes)(rollout.action[self.name]),
            reward=self.columns(rollout.reward),
            next_obs=jax.vmap(self.obs)(rollout.next_obs),
            terminated=terminated | (status == GONE),
            truncated=truncated | (status == CUT),
            valid=valid,
            extras=zero_unless(valid, jax.vmap(merge_leading_axes)(rollout.extras[self.name])),
        )

    def with_episode_flags(self, folded: Transition, rollout: Transition) -> Transition:
        """A folded rollout whose flags are those of the episodes, and not of the members."""
        valid, terminated, truncated = self._episode_flags(rollout)
        return folded._replace(valid=valid, terminated=terminated, truncated=truncated)

    def _episode_flags(self, rollout: Transition) -> tuple[jax.Array, ...]:
        flags = rollout.valid, rollout.terminated, rollout.truncated
        return tuple(jnp.repeat(flag, self.members, axis=1) for flag in flags)

    def _world(self, obs: PyTree, rows: int) -> PyTree:
        if self.of.state_space is None:
            return self._joined(self.of.unstack(obs[GROUPS]))
        # A trained policy also plays where there is no world state, since only its critic reads it.
        return obs[WORLD_STATE] if WORLD_STATE in obs else zeros(self.of.state_space, rows)

    @staticmethod
    def _joined(by_agent: dict[str, Any]) -> dict[str, Any]:
        def without_mask(obs: Any) -> Any:
            if not isinstance(obs, dict):
                return obs
            return {name: part for name, part in obs.items() if name != ACTION_MASK}

        return {agent: without_mask(obs) for agent, obs in by_agent.items()}

    @staticmethod
    def _with_privileged(seen: Any, world: Any, identity: Any) -> dict[str, Any]:
        parts = seen if isinstance(seen, dict) else {OBSERVATION: seen}
        privileged = {"world": world, "identity": identity}
        if PRIVILEGED in parts:
            privileged["member"] = parts[PRIVILEGED]
        return parts | {PRIVILEGED: privileged}


def foldings(spec: MultiAgentSpec, *, is_central: bool) -> dict[str, Folding]:
    """The `Folding` of each group."""
    return {name: Folding(spec, name, is_central) for name in spec.groups}
