"""Exploration: random choices for Q-learners, and noise for deterministic actors."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl.core.counters import Clock
from jaxrl.core.errors import InputError
from jaxrl.core.settings import Settings, static, traced
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, PyTree
from jaxrl.core.values import FRACTION, NON_NEGATIVE, POSITIVE, or_default
from jaxrl.ops.distributions import Categorical, masked
from jaxrl.ops.noise import gaussian, linear_decay, ornstein_uhlenbeck


class DiscreteExploration(Settings):
    """How a Q-learner explores."""

    exploration: Literal["epsilon_greedy", "boltzmann"] = static(
        "epsilon_greedy", "Exploration strategy: epsilon-greedy, or a softmax of the Q values."
    )
    temperature: float = traced(1.0, "Temperature of Boltzmann exploration.", POSITIVE)


class ActionNoise(Settings):
    """How a deterministic actor explores: with clip(action + factor * noise)."""

    noise: Literal["gaussian", "ou"] = static(
        "gaussian", "Exploration noise: Gaussian, or Ornstein-Uhlenbeck (OU)."
    )
    noise_scale: float | None = traced(
        None, "Sigma of the exploration noise. Default: 0.1, or 0.2 for OU.", NON_NEGATIVE
    )
    ou_theta: float = traced(0.15, "Mean-reversion rate of OU noise, per step.", FRACTION)
    noise_decay: float = traced(
        0.0, "Linear decay of the exploration noise per update, from a factor of 1.", FRACTION
    )
    noise_floor: float = traced(0.1, "Factor at which `noise_decay` stops.", FRACTION)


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
    settings: ActionNoise, action: jax.Array, carry: PyTree, key: Key, updates: Clock
) -> tuple[jax.Array, PyTree]:
    """The noisy actions in [-1, 1], and the next carry."""
    if settings.noise == "ou":
        sigma = or_default(settings.noise_scale, 0.2)
        noise = carry = ornstein_uhlenbeck(carry, key, settings.ou_theta, sigma)
    else:
        noise = gaussian(action, key, or_default(settings.noise_scale, 0.1))
    factor = linear_decay(updates.as_float(), settings.noise_decay, settings.noise_floor)
    return jnp.clip(action + factor * noise, -1, 1), carry
