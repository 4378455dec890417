"""Exploration: noise and a cosine for deterministic actors, and random choices for Q-learners."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrl.agents.base import or_default
from jaxrl.core.counters import Clock
from jaxrl.core.errors import InputError
from jaxrl.core.settings import Settings, static, traced
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, PyTree
from jaxrl.core.values import FRACTION, NON_NEGATIVE, POSITIVE
from jaxrl.ops import replicas
from jaxrl.ops.distributions import Categorical, masked
from jaxrl.ops.noise import gaussian, linear_decay, ornstein_uhlenbeck


def epsilon_greedy(
    q_values: jax.Array, key: Key, epsilon: ArrayLike, mask: jax.Array | None = None
) -> jax.Array:
    """By `[batch, n]` values, the best allowed choice, or with probability `epsilon` any."""
    choice_key, action_key = jax.random.split(key)
    greedy = Categorical(masked(q_values, mask)).noise_free()
    random = Categorical(masked(jnp.zeros_like(q_values), mask)).sample(action_key)
    return jnp.where(jax.random.uniform(choice_key, greedy.shape) < epsilon, random, greedy)


class ActionNoise(Settings):
    """Explores with clip(action + factor * noise)."""

    noise: Literal["gaussian", "ou"] = static("gaussian", "Exploration noise process.")
    noise_scale: float | None = traced(
        None, "Its sigma. Default: 0.1, or 0.2 for OU.", NON_NEGATIVE
    )
    ou_theta: float = traced(0.15, "Share of OU noise that fades per step.", FRACTION)
    noise_decay: float = traced(
        0.0, "The noise's factor falls from 1 by this per update.", FRACTION
    )
    noise_floor: float = traced(0.1, "Where that factor stops falling.", FRACTION)

    def _noise_at_rest(self, spec: EnvSpec | None, *leading: int) -> PyTree:
        """Gaussian noise has nothing to remember."""
        if self.noise == "gaussian":
            return ()
        if spec is None:
            raise InputError("OU noise has the actions' shape: call init_carry(num_envs, env.spec)")
        return jnp.zeros((*leading, *spec.action_shape), jnp.float32)

    def _with_noise(
        self, action: jax.Array, carry: PyTree, key: Key, updates: Clock
    ) -> tuple[jax.Array, PyTree]:
        if self.noise == "ou":
            sigma = or_default(self.noise_scale, 0.2)
            noise = carry = ornstein_uhlenbeck(carry, key, self.ou_theta, sigma)
        else:
            noise = gaussian(action, key, or_default(self.noise_scale, 0.1))
        factor = linear_decay(updates.as_float(), self.noise_decay, self.noise_floor)
        return jnp.clip(action + factor * noise, -1, 1), carry


class CosineSchedule(Settings):
    """Adds m * (offset + amplitude * cos(2 pi t / period)) to each dimension of early actions.

    m = max(floor, 1 - step / cosine_decay_steps). In a single environment t is the step. Several
    count their own steps, and are spread evenly over the longest period.
    """

    cosine_amplitude: tuple[float, ...] | None = static(
        None, "Of a cosine added to early actions; one for all dimensions, or one each."
    )
    cosine_period: tuple[float, ...] = static((100.0,), "In an environment's steps.", POSITIVE)
    cosine_offset: tuple[float, ...] = static((0.0,), "Added to the cosine.")
    cosine_floor: tuple[float, ...] = static((0.1,), "Where the factor on both stays.", FRACTION)
    cosine_steps: float | None = traced(
        None, "When the cosine ends. Default: `warmup_steps`.", NON_NEGATIVE
    )
    cosine_decay_steps: float | None = traced(
        None, "When its factor would reach 0. Default: twice that.", POSITIVE
    )

    def _check_cosine(self, size: int) -> None:
        for name in ("cosine_amplitude", "cosine_period", "cosine_offset", "cosine_floor"):
            if (given := getattr(self, name)) is not None and len(given) not in (1, size):
                raise InputError(
                    f"{name} takes one number, or one for each of the action's {size} "
                    f"dimension(s), not {len(given)}"
                )

    def _with_cosine(
        self, action: jax.Array, step: ArrayLike | None, warmup_steps: int
    ) -> jax.Array:
        """Of `[env, size]` actions, unclipped. Without `step`, there is no cosine."""
        if self.cosine_amplitude is None or step is None:
            return action
        amplitude, period, offset, floor = (
            np.array([x], np.float32)
            for x in (
                self.cosine_amplitude,
                self.cosine_period,
                self.cosine_offset,
                self.cosine_floor,
            )
        )
        step, end = jnp.float32(step), or_default(self.cosine_steps, float(warmup_steps))
        places = jnp.arange(len(action)) + replicas.index() * len(action)
        time = step + period.max() * places[:, None].astype(jnp.float32)
        time /= len(action) * replicas.count()
        decay_steps: Any = or_default(self.cosine_decay_steps, jnp.maximum(2 * end, 1))
        factor = linear_decay(step, 1 / decay_steps, floor)
        wave = offset + amplitude * jnp.cos(2 * np.pi * time / period)
        return action + jnp.where(step < end, factor * wave, 0)
