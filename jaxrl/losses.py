"""The equations of the algorithms, as pure functions of arrays.

They work row by row and take no mean. Shapes are checked, since a `[batch, 1]` array beside a
`[batch]` one would broadcast silently. None of them stops a gradient, so meta-gradients flow
through them: compute a target outside the function that you differentiate, as the agents do.
"""

import chex
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxrl.core.types import PyTree
from jaxrl.ops.distributions import masked, pick

__all__ = [
    "categorical_mean",
    "categorical_projection",
    "clipped_double_q",
    "double_q",
    "gae",
    "polyak",
    "ppo_clip",
    "td_target",
    "value_loss",
]


def td_target(reward: jax.Array, discount: jax.Array, next_value: jax.Array) -> jax.Array:
    """The temporal-difference target r + discount * V(s').

    Args:
        reward: `[batch]`, or any shape that all three share.
        discount: `[batch]`: gamma ** n, or 0 after a termination.
        next_value: `[batch]`.

    Returns:
        `[batch]` targets.
    """
    chex.assert_equal_shape([reward, discount, next_value])
    return reward + discount * next_value


def clipped_double_q(q_values: jax.Array) -> jax.Array:
    """Clipped double Q-learning: min_i Q_i (Fujimoto et al. 2018, arXiv:1802.09477).

    Args:
        q_values: `[critic, batch]`.

    Returns:
        `[batch]` values.
    """
    chex.assert_rank(q_values, 2)
    # The gradient of `min` divides by the number of entries that equal it. That is 0 / 0 where XLA
    # computes the values twice, with different rounding.
    least = q_values[0]
    for values in q_values[1:]:
        least = jnp.where((values < least) | jnp.isnan(values), values, least)
    return least


def double_q(q_target: jax.Array, q_online: jax.Array, mask: jax.Array | None = None) -> jax.Array:
    """Double DQN: Q_target(s', argmax Q_online(s')) (van Hasselt et al. 2016, arXiv:1509.06461).

    Args:
        q_target: `[batch, action]`, from the target network.
        q_online: `[batch, action]`, from the online network. Pass `q_target` for plain DQN.
        mask: `[batch, action]`, true for the allowed actions.

    Returns:
        `[batch]` values.
    """
    chex.assert_rank(q_target, 2)
    chex.assert_equal_shape([q_target, q_online])
    return pick(q_target, masked(q_online, mask).argmax(axis=-1))


def categorical_mean(logits: jax.Array, atoms: jax.Array) -> jax.Array:
    """The expected return of a distributional critic.

    Args:
        logits: `[..., atom]`.
        atoms: `[atom]` returns.

    Returns:
        `[...]` values.
    """
    chex.assert_shape(atoms, logits.shape[-1:])
    return (jax.nn.softmax(logits) * jnp.broadcast_to(atoms, logits.shape)).sum(axis=-1)


def categorical_projection(returns: jax.Array, probs: jax.Array, atoms: jax.Array) -> jax.Array:
    """Projects returns onto fixed atoms, as C51 does (Bellemare et al. 2017, arXiv:1707.06887).

    Each return's mass goes to the two atoms around it, or to the nearest one beyond their range.

    Args:
        returns: `[batch, n]`, such as r + discount * atoms.
        probs: `[batch, n]`, their probabilities.
        atoms: `[atom]`, ascending and evenly spaced, as from `jnp.linspace`.

    Returns:
        `[batch, atom]` probabilities.
    """
    chex.assert_rank([returns, atoms], [2, 1])
    chex.assert_equal_shape([returns, probs])
    last = len(atoms) - 1
    position = jnp.clip((returns - atoms[0]) / (atoms[-1] - atoms[0]) * last, 0, last)
    lower = jnp.minimum(position.astype(jnp.int32), last - 1)
    upper_mass = probs * (position - lower.astype(position.dtype))
    rows = jnp.arange(len(probs))[:, None]
    projected = jnp.zeros((len(probs), len(atoms)), upper_mass.dtype)
    return projected.at[rows, lower].add(probs - upper_mass).at[rows, lower + 1].add(upper_mass)


def gae(
    reward: jax.Array,
    discount: jax.Array,
    value: jax.Array,
    next_value: jax.Array,
    done: jax.Array,
    gae_lambda: ArrayLike,
) -> jax.Array:
    """Generalised advantage estimation (Schulman et al. 2016, arXiv:1506.02438).

    A_t = delta_t + discount_t * lambda * A_(t+1) within an episode, where
    delta_t = r_t + discount_t * V(s'_t) - V(s_t).

    Args:
        reward: `[time, ...]`, as are the next four.
        discount: gamma, or 0 where the episode terminated. A time limit keeps gamma.
        value: V(s).
        next_value: V(s'), of the true next observation from before any reset.
        done: True where the episode terminated or was truncated.
        gae_lambda: A scalar from 0 to 1.

    Returns:
        `[time, ...]` advantages. Add `value` for the critic's targets.
    """
    chex.assert_equal_shape([reward, value, done])
    td_errors = td_target(reward, discount, next_value) - value
    decays = jnp.where(done, 0.0, discount * gae_lambda).astype(td_errors.dtype)

    def step_back(later: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        td_error, decay = step
        advantage = td_error + decay * later
        return advantage, advantage

    last = jnp.zeros_like(td_errors[0])
    advantages: jax.Array
    _, advantages = jax.lax.scan(step_back, last, (td_errors, decays), reverse=True)
    return advantages


def ppo_clip(ratio: jax.Array, advantage: jax.Array, clip_range: ArrayLike) -> jax.Array:
    """PPO's clipped surrogate loss (Schulman et al. 2017, arXiv:1707.06347).

    It is -min(ratio * A, clip(ratio, 1 - eps, 1 + eps) * A).

    Args:
        ratio: `[batch]`, pi(a|s) / pi_old(a|s).
        advantage: `[batch]`.
        clip_range: The scalar eps.

    Returns:
        `[batch]` losses.
    """
    chex.assert_equal_shape([ratio, advantage])
    clipped = jnp.clip(ratio, 1 - clip_range, 1 + clip_range)
    return -jnp.minimum(ratio * advantage, clipped * advantage)


def value_loss(
    value: jax.Array, old_value: jax.Array, target: jax.Array, clip_range: ArrayLike | None = None
) -> jax.Array:
    """(V - R)^2; with a clip, the larger of that and the loss of V clipped around its old value.

    Args:
        value: `[batch]`.
        old_value: `[batch]`, from before the update.
        target: `[batch]` returns.
        clip_range: A scalar, or `None` for no clipping.

    Returns:
        `[batch]` losses.
    """
    chex.assert_equal_shape([value, old_value, target])
    if clip_range is None:
        return (value - target) ** 2
    clipped = jnp.clip(value, old_value - clip_range, old_value + clip_range)
    return jnp.maximum((value - target) ** 2, (clipped - target) ** 2)


def polyak(target: PyTree, online: PyTree, tau: ArrayLike) -> PyTree:
    """Polyak averaging of a target network: (1 - tau) * target + tau * online.

    The target comes first here, and second in `optax.incremental_update`. Integers and booleans,
    such as a layer's counter, are copied whenever `tau` is above 0.

    Args:
        target: The target network's parameters.
        online: The online network's, with the same structure.
        tau: A scalar from 0 to 1.

    Returns:
        The target network's next parameters.
    """

    def move(old: ArrayLike, new: ArrayLike) -> PyTree:
        if jnp.issubdtype(jnp.result_type(old), jnp.inexact):
            return optax.incremental_update(new, old, tau)
        return jnp.where(jnp.greater(tau, 0), new, old)

    return jax.tree.map(move, target, online)
