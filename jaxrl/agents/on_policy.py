"""What the agents that learn from each fresh rollout in minibatches have in common."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrl import losses
from jaxrl.agents.base import Agent, State
from jaxrl.agents.parts.minibatches import Minibatches
from jaxrl.core.settings import static
from jaxrl.core.types import PyTree, Transition
from jaxrl.core.values import SIZE
from jaxrl.ops.branching import any_in_any_seed
from jaxrl.ops.statistics import running_returns
from jaxrl.ops.trees import merge_leading_axes, take


class Valued(NamedTuple):
    """A `[time, env]` rollout, with the values of its observations and of the next ones.

    Attributes:
        paid: The rollout with the flags that say where a return ends.
    """

    rollout: Transition
    paid: Transition
    value: jax.Array
    next_value: jax.Array


class OnPolicyAgent(Agent[State]):
    """Shuffles each `[time, env]` rollout into minibatches of `batch_size`, `epochs` times over."""

    epochs: int = static(10, "Passes over each rollout.", SIZE)

    def check_sizes(self, num_envs: int) -> None:
        """Refuses minibatches that do not tile the rollout."""
        self.make_minibatches(self.update_every).count(num_envs * self.update_every)

    def prepare(self, state: State, rollout: Transition) -> Transition:
        """For a subclass's `update`: the rollout, normalised.

        It checks the shapes too, since a stray axis would broadcast silently.
        """
        axes = rollout.action.shape[:2]
        state.spec.assert_obs(rollout.obs, *axes)
        state.spec.assert_obs(rollout.next_obs, *axes)
        chex.assert_shape(
            [rollout.reward, rollout.terminated, rollout.truncated, rollout.valid], axes
        )
        if self.normalize_reward:
            rollout = with_running_return(rollout, self.gamma)
        return state.normalizer.normalize(rollout)

    def make_minibatches(self, time: int) -> Minibatches:
        """The `Minibatches` for a rollout of so many steps."""
        return Minibatches(self.batch_size, self.epochs)


def has_ended(rollout: Transition) -> jax.Array:
    """`[time, env]` flags of the steps after which a new episode starts."""
    return rollout.terminated | rollout.truncated | ~rollout.valid


def with_running_return(rollout: Transition, gamma: ArrayLike) -> Transition:
    """The rollout, with returns from its first step on if it has brought none."""
    if rollout.running_return is not None:
        return rollout
    returns = running_returns(rollout.reward, has_ended(rollout), gamma)
    return rollout._replace(running_return=returns)


def rollout_gae(
    rollout: Transition, value: jax.Array, next_value: jax.Array, gamma: ArrayLike, decay: ArrayLike
) -> jax.Array:
    """`losses.gae` with lambda = `decay`. An invalid step gets 0."""
    discount = jnp.where(rollout.terminated, 0.0, gamma)
    return losses.gae(
        reward=jnp.where(rollout.valid, rollout.reward, value),
        discount=jnp.where(rollout.valid, discount, 0.0),
        value=value,
        next_value=next_value,
        done=has_ended(rollout),
        gae_lambda=decay,
    )


def next_values(
    rollout: Transition, value: jax.Array, value_of: Callable[[PyTree], jax.Array]
) -> jax.Array:
    """The `[time, env]` values of the next observations, where they count.

    A next observation is the following step's, except after the last step and where an episode is
    cut. With at most one cut per environment, only those two need a pass of their own.

    Args:
        rollout: `[time, env]`.
        value: The values of its observations.
        value_of: Maps `[batch, ...]` observations to `[batch]` values.
    """
    length, num_envs = rollout.valid.shape

    def values(obs: PyTree) -> jax.Array:
        return value_of(merge_leading_axes(obs)).reshape(-1, num_envs)

    is_cut = ~jnp.roll(rollout.valid, -1, axis=0) | rollout.truncated
    is_before_last = jnp.arange(length, dtype=jnp.int32)[:, None] < length - 1
    is_cut &= rollout.valid & ~rollout.terminated & is_before_last
    times = jnp.stack([jnp.full(num_envs, length - 1), is_cut.argmax(axis=0)])
    next_obs = jax.tree.map(jnp.asarray, rollout.next_obs)
    last, at_cut = values(take(next_obs, (times, np.arange(num_envs)[None])))
    next_value: jax.Array = jax.lax.cond(
        any_in_any_seed(is_cut.sum(axis=0) > 1),
        lambda: values(next_obs),
        lambda: jnp.where(is_cut, at_cut[None], jnp.concatenate([value[1:], last[None]])),
    )
    return next_value
