"""Running normalisation of observations and rewards, as a part of any agent's state."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.core.errors import InputError
from jaxrl.core.mirror import Mirror
from jaxrl.core.spaces import ArraySpace, Box, map_space
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import ACHIEVED_GOAL, ACTION_MASK, DESIRED_GOAL, Batch, PyTree, Transition
from jaxrl.networks.inputs import is_image
from jaxrl.ops import replicas
from jaxrl.ops.statistics import EPSILON, RunningMoments
from jaxrl.ops.trees import merge_leading_axes, select

OBS_CLIP = 5.0
REWARD_CLIP = 10.0
# An object that has never moved must not turn its first millimetre into the largest input.
GOAL_TASK_LEAST_STD = 0.01

Experience = TypeVar("Experience", Batch, Transition)


class Normalizer(struct.PyTreeNode):
    """Standardises observations, and divides rewards by the standard deviation of the return.

    A part whose moments are `None` is off, and passes its input through. `obs` is laid out as an
    observation is; choices, masks and images of bytes have no moments. Achieved and desired goals
    are pooled, so that equal goals stay equal, and relabelled ones are within the statistics.

    `passes_rewards` is set while add-ons update, whose rewards were scaled before they got them.
    """

    obs: PyTree
    returns: RunningMoments | None
    passes_rewards: bool = struct.field(pytree_node=False, default=False, kw_only=True)
    epsilon: float = struct.field(pytree_node=False, default=EPSILON, kw_only=True)

    @classmethod
    def create(cls, spec: EnvSpec, *, obs: bool, reward: bool, epsilon: float) -> Self:
        """Statistics that have seen no data."""

        def moments(space: ArraySpace) -> RunningMoments | None:
            is_picture = is_image(space) and space.dtype == jnp.uint8
            is_scaled = isinstance(space, Box) and not is_picture
            return RunningMoments.create(space.shape) if is_scaled else None

        of_obs = map_space(moments, spec.observation_space) if obs else None
        if obs and spec.has_part(ACTION_MASK):
            of_obs = {**(of_obs or {}), ACTION_MASK: None}
        return cls(of_obs, RunningMoments.create(()) if reward else None, epsilon=epsilon)

    def observe(self, transitions: Transition) -> Self:
        """Takes statistics from the valid rows of `[time, env]` transitions."""
        rows: Transition = merge_leading_axes(transitions)
        obs = self.map_obs(
            lambda moments, part: moments and moments.update(part, rows.valid), rows.obs
        )
        if self._has_goals():
            goals = jnp.concatenate([rows.obs[DESIRED_GOAL], rows.next_obs[ACHIEVED_GOAL]])
            for name in (ACHIEVED_GOAL, DESIRED_GOAL):
                obs[name] = self.obs[name].update(goals, jnp.tile(rows.valid, 2))
        returns = self.returns
        if returns is not None:
            if rows.running_return is None:
                raise InputError("normalize_reward needs transitions with a running_return")
            returns = returns.update(rows.running_return, rows.valid)
        return self.replace(obs=obs, returns=returns)

    def symmetric(self, mirror: Mirror) -> Self:
        """Pools the observations with their images, so that standardising commutes with that."""
        if self.obs is None:
            return self
        reflections = iter(mirror.parts)

        def pooled(moments: RunningMoments | None, _: Any) -> RunningMoments | None:
            image = next(reflections)
            if moments is None:
                return None
            gap = (moments.mean - image(moments.mean)) / 2
            variance = (moments.variance + image.swap(moments.variance)) / 2 + gap**2
            return moments.replace(mean=(moments.mean + image(moments.mean)) / 2, variance=variance)

        return self.replace(obs=self.map_obs(pooled, self.obs))

    def normalize_obs(self, obs: PyTree) -> PyTree:
        """Standardises observations with any leading axes."""

        def standardize(moments: RunningMoments | None, part: jax.Array) -> jax.Array:
            if moments is None:
                return part
            mean, std = (jnp.broadcast_to(x, part.shape) for x in self.mean_and_std(moments))
            return jnp.clip((part.astype(jnp.float32) - mean) / std, -OBS_CLIP, OBS_CLIP)

        return self.map_obs(standardize, obs)

    def mean_and_std(self, moments: RunningMoments) -> tuple[jax.Array, jax.Array]:
        """What standardises the part of an observation that has these moments."""
        std = moments.std(self.epsilon)
        return moments.mean, jnp.maximum(std, GOAL_TASK_LEAST_STD) if self._has_goals() else std

    def normalize_reward(self, reward: jax.Array) -> jax.Array:
        """Scales rewards of any shape."""
        if self.returns is None:
            return reward
        # Until a sparse reward is found, all returns are 0 and give no scale.
        has_scale = (self.returns.variance > 0) | (self.returns.mean != 0)
        scale = jnp.where(has_scale, self.returns.std(self.epsilon), 1.0)
        return jnp.clip(reward / scale, -REWARD_CLIP, REWARD_CLIP)

    def normalize(self, data: Experience) -> Experience:
        """Normalises the observations and rewards of a batch or a rollout."""
        return data._replace(
            obs=self.normalize_obs(data.obs),
            next_obs=self.normalize_obs(data.next_obs),
            reward=data.reward if self.passes_rewards else self.scaled_rewards(data),
        )

    def scaled_rewards(self, data: Batch | Transition) -> jax.Array:
        """The normalised rewards. A rollout's own returns count if earlier ones give no scale.

        A rollout is observed only after its update. So the first, and the first to find a sparse
        reward, would meet a standard deviation that has nothing to do with their rewards.
        """
        if self.returns is None or not isinstance(data, Transition) or data.running_return is None:
            return self.normalize_reward(data.reward)
        updated = self.returns.update(*merge_leading_axes((data.running_return, data.valid)))
        has_scale = (self.returns.count.as_float() > 0) & (self.returns.variance > 0)
        returns = select(has_scale, self.returns, updated)
        return self.replace(returns=returns).normalize_reward(data.reward)

    def _has_goals(self) -> bool:
        parts = self.obs if isinstance(self.obs, dict) else {}
        achieved, desired = parts.get(ACHIEVED_GOAL), parts.get(DESIRED_GOAL)
        return (
            isinstance(achieved, RunningMoments)
            and isinstance(desired, RunningMoments)
            and achieved.mean.shape == desired.mean.shape
        )

    def map_obs(self, function: Callable[[Any, Any], Any], obs: PyTree) -> PyTree:
        """`function(moments, part)` for each part of an observation, or for all that has none."""
        return jax.tree.map(
            function, self.obs, obs, is_leaf=lambda node: isinstance(node, RunningMoments | None)
        )


class ReturnScale(struct.PyTreeNode):
    """FlashSAC's scale of rewards: the moments and the largest magnitude of the running return."""

    moments: RunningMoments
    largest: jax.Array

    @classmethod
    def create(cls) -> Self:
        """Statistics that have seen no data."""
        return cls(RunningMoments.create(()), jnp.zeros((), jnp.float32))

    def observe(self, transitions: Transition) -> Self:
        """Takes in the valid rows of `[time, env]` transitions."""
        if transitions.running_return is None:
            raise InputError("FlashSAC needs transitions with a running_return")
        returns, valid = merge_leading_axes((transitions.running_return, transitions.valid))
        observed = self.replace(moments=self.moments.update(returns, valid))
        return observed.widened(jnp.where(valid, returns, 0))

    def widened(self, returns: jax.Array) -> Self:
        """Takes in the magnitudes alone, as of rewards that an add-on has changed."""
        largest = replicas.maximum(jnp.abs(returns).max().astype(jnp.float32))
        return self.replace(largest=jnp.maximum(self.largest, largest))

    def divisor(self, bound: jax.Array) -> jax.Array:
        """The standard deviation, or more if a return would otherwise exceed the `bound`."""
        return jnp.maximum(self.moments.std(), self.largest / bound)
