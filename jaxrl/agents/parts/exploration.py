"""Exploration: random choices for Q-learners, and noise for deterministic actors."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from jaxrl.core.counters import Clock, Lockstep
from jaxrl.core.errors import InputError
from jaxrl.core.settings import Settings, static, traced
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, PyTree
from jaxrl.core.values import FRACTION, NON_NEGATIVE, POSITIVE, or_default
from jaxrl.ops.distributions import Categorical, masked
from jaxrl.ops.schedules import linear_decay


class DiscreteExploration(Settings):
    """How a Q-learner explores."""

    exploration: Literal["epsilon_greedy", "boltzmann"] = static(
        "epsilon_greedy", "Exploration strategy: epsilon-greedy, or a softmax of the Q values."
    )
    temperature: float = traced(1.0, "Temperature of Boltzmann exploration.", POSITIVE)


class EpsilonSchedule(DiscreteExploration):
    """How the probability of a random action falls."""

    epsilon_start: float = traced(1.0, "Initial probability of a random action.", FRACTION)
    epsilon_end: float = traced(0.01, "Final probability of a random action.", FRACTION)
    epsilon_decay: Literal["exponential", "linear"] = static("exponential", "Schedule of epsilon.")
    epsilon_steps: float = traced(
        3000.0, "Time constant of epsilon's decay in steps, or its length if linear.", POSITIVE
    )


class LastUpdate(struct.PyTreeNode, Lockstep):
    """The `step` of the last update."""

    step: jax.Array


class ActionNoise(Settings):
    """How a deterministic actor explores: with clip(action + factor * noise)."""

    noise: Literal["gaussian", "ou"] = static(
        "gaussian", "Exploration noise: Gaussian, or Ornstein-Uhlenbeck (OU)."
    )
    noise_scale: float | None = traced(
        None, "Sigma of the exploration noise. Default: 0.1, or 0.2 for OU.", NON_NEGATIVE
    )
    min_noise_scale: float | None = traced(
        None,
        "Gives each environment its own sigma, evenly from `noise_scale` down to this.",
        NON_NEGATIVE,
    )
    ou_theta: float = traced(0.15, "Mean-reversion rate of OU noise, per step.", FRACTION)
    noise_decay: float = traced(
        0.0, "Linear decay of the exploration noise per update, from a factor of 1.", FRACTION
    )
    noise_floor: float = traced(0.1, "Factor at which `noise_decay` stops.", FRACTION)


def epsilon_at(settings: EpsilonSchedule, step: ArrayLike) -> jax.Array:
    """The probability of a random action after so many steps."""
    time = jnp.divide(step, settings.epsilon_steps)
    left = jnp.exp(-time) if settings.epsilon_decay == "exponential" else jnp.maximum(1 - time, 0)
    return settings.epsilon_end + (settings.epsilon_start - settings.epsilon_end) * left


def explore_choices(
    settings: DiscreteExploration,
    q_values: jax.Array,
    key: Key,
    epsilon: ArrayLike,
    mask: jax.Array | None = None,
) -> jax.Array:
    """Epsilon-greedy or Boltzmann actions from `[batch, n]` values, among the allowed ones."""
    if settings.exploration == "boltzmann":
        return Categorical(masked(q_values / settings.temperature, mask)).sample(key)
    choice_key, action_key = jax.random.split(key)
    greedy = Categorical(masked(q_values, mask)).mode()
    random = Categorical(masked(jnp.zeros_like(q_values), mask)).sample(action_key)
    return jnp.where(jax.random.uniform(choice_key, greedy.shape) < epsilon, random, greedy)


def initial_noise(settings: ActionNoise, spec: EnvSpec | None, *leading: int) -> PyTree:
    """The carry at an episode's start: zeros for OU noise, and nothing for Gaussian noise."""
    if settings.noise == "gaussian":
        return ()
    if spec is None:
        raise InputError("OU noise has the actions' shape: call init_carry(num_envs, env.spec)")
    return jnp.zeros((*leading, *spec.action_shape), jnp.float32)


def add_noise(
    settings: ActionNoise,
    action: jax.Array,
    carry: PyTree,
    key: Key,
    updates: Clock,
    held_steps: int | None = None,
) -> tuple[jax.Array, PyTree]:
    """The noisy `[env, ...]` actions in [-1, 1], and the next carry."""
    sigma = _sigma(settings, action)
    if settings.noise == "ou":
        # One step of n <- n - theta * n + sigma * xi, with xi standard normal.
        white = jax.random.normal(key, carry.shape, carry.dtype) * sigma
        noise = carry = carry - settings.ou_theta * carry + white
    elif held_steps:
        noise, carry = held_noise(carry, key, held_steps)
        noise *= sigma
    else:
        noise = jax.random.normal(key, action.shape, action.dtype) * sigma
    factor = linear_decay(updates.as_float(), settings.noise_decay, settings.noise_floor)
    return jnp.clip(action + factor * noise, -1, 1), carry


def _sigma(settings: ActionNoise, action: jax.Array) -> ArrayLike:
    sigma = or_default(settings.noise_scale, 0.2 if settings.noise == "ou" else 0.1)
    if settings.min_noise_scale is None:
        return sigma
    ladder = jnp.linspace(sigma, settings.min_noise_scale, len(action), dtype=jnp.float32)
    return jnp.expand_dims(ladder, range(1, action.ndim))


def initial_held_noise(spec: EnvSpec | None, num_envs: int) -> tuple[jax.Array, jax.Array]:
    """The carry of `held_noise` at an episode's start, where no noise is held."""
    if spec is None:
        raise InputError("the noise has the actions' shape: call init_carry(num_envs, env.spec)")
    return jnp.zeros((num_envs, *spec.action_shape), jnp.float32), jnp.zeros(num_envs, jnp.int32)


def held_noise(carry: PyTree, key: Key, longest: int) -> tuple[jax.Array, PyTree]:
    """Standard normal noise that is held for k steps, and the next carry.

    P(k) is proportional to 1 / k^2, from 1 to `longest`.
    """
    noise, steps_left = carry
    noise_key, length_key = jax.random.split(key)
    logits = jnp.asarray(-2 * np.log(np.arange(1, longest + 1)), jnp.float32)
    repeats = jax.random.categorical(length_key, jnp.broadcast_to(logits, (len(noise), longest)))
    is_due = steps_left == 0
    fresh = jax.random.normal(noise_key, noise.shape, noise.dtype)
    noise = jnp.where(is_due[:, None], fresh, noise)
    return noise, (noise, jnp.where(is_due, repeats.astype(jnp.int32), steps_left - 1))
