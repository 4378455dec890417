"""Running normalisation of observations and rewards, as a part of any agent's state."""

from typing import Self, TypeVar

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.core.errors import InputError
from jaxrl.core.types import Batch, Transition
from jaxrl.ops.statistics import RunningMoments
from jaxrl.ops.trees import merge_leading_axes

OBS_CLIP = 5.0
REWARD_CLIP = 10.0

Experience = TypeVar("Experience", Batch, Transition)


class Normalizer(struct.PyTreeNode):
    """Standardises observations, and divides rewards by the deviation of the running return.

    A part whose moments are `None` is off, and passes its input through.
    """

    obs: RunningMoments | None
    returns: RunningMoments | None

    def observe(self, transitions: Transition) -> Self:
        """Takes statistics from the valid rows of `[time, env]` transitions."""
        rows: Transition = merge_leading_axes(transitions)
        obs, returns = self.obs, self.returns
        if obs is not None:
            obs = obs.update(rows.obs, rows.valid)
        if returns is not None:
            if rows.running_return is None:
                raise InputError("normalize_reward needs transitions with a running_return")
            returns = returns.update(rows.running_return, rows.valid)
        return self.replace(obs=obs, returns=returns)

    def normalize_obs(self, obs: jax.Array) -> jax.Array:
        """Standardises observations with any leading axes."""
        if self.obs is None:
            return obs
        mean, std = (jnp.broadcast_to(x, obs.shape) for x in (self.obs.mean, self.obs.std))
        return jnp.clip((obs.astype(jnp.float32) - mean) / std, -OBS_CLIP, OBS_CLIP)

    def normalize(self, data: Experience) -> Experience:
        """Normalises the observations and rewards of a batch or a rollout."""
        reward = data.reward
        if self.returns is not None:
            reward = jnp.clip(reward / self.returns.std, -REWARD_CLIP, REWARD_CLIP)
        obs, next_obs = self.normalize_obs(data.obs), self.normalize_obs(data.next_obs)
        return data._replace(obs=obs, next_obs=next_obs, reward=reward)
