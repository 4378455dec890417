"""Policy distributions over a batch.

`log_prob` scores the raw sample and, like `entropy`, gives one number per row. `to_action` maps a
raw sample to the agents' action space.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import betaln, digamma

from jaxrl.core.types import Key

_LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)
# A Beta sample that rounds to 0 or 1 would have an infinite log-probability.
_BETA_MARGIN = 1e-6
# Not minus infinity, whose entropy and gradients are NaN.
_FORBIDDEN = -1e30


def masked(scores: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Sinks the `[..., n]` scores of forbidden actions. A mask that allows nothing is ignored."""
    if mask is None:
        return scores
    return jnp.where(mask | ~mask.any(axis=-1, keepdims=True), scores, _FORBIDDEN)


def pick(values: jax.Array, index: jax.Array) -> jax.Array:
    """The entries of `[..., n]` values at `[...]` indices."""
    # A mask, since the gradient of a gather is a slow scatter.
    return jnp.where(jax.nn.one_hot(index, values.shape[-1], dtype=bool), values, 0.0).sum(axis=-1)


class Categorical(NamedTuple):
    """A choice from `[batch, n]` logits, or independent choices from `[batch, size, n]`."""

    logits: jax.Array

    def sample(self, key: Key) -> jax.Array:
        return jax.random.categorical(key, self.logits).astype(jnp.int32)

    def mode(self) -> jax.Array:
        return self.logits.argmax(axis=-1).astype(jnp.int32)

    def to_action(self, sample: jax.Array) -> jax.Array:
        return sample

    def log_prob(self, sample: jax.Array) -> jax.Array:
        return pick(jax.nn.log_softmax(self.logits), sample).sum(axis=range(1, sample.ndim))

    def entropy(self) -> jax.Array:
        log_probs = jax.nn.log_softmax(self.logits)
        return -(jnp.exp(log_probs) * log_probs).sum(axis=range(1, log_probs.ndim))


class Gaussian(NamedTuple):
    """Independent normal distributions, from `[batch, size]` means and log sigmas."""

    mean: jax.Array
    log_std: jax.Array

    def sample(self, key: Key) -> jax.Array:
        noise = jax.random.normal(key, self.mean.shape, self.mean.dtype)
        return self.mean + jnp.exp(self.log_std) * noise

    def mode(self) -> jax.Array:
        return self.mean

    def to_action(self, sample: jax.Array) -> jax.Array:
        return jnp.clip(sample, -1, 1)

    def log_prob(self, sample: jax.Array) -> jax.Array:
        z = (sample - self.mean) * jnp.exp(-self.log_std)
        return (-0.5 * z**2 - self.log_std - _LOG_SQRT_TWO_PI).sum(axis=-1)

    def entropy(self) -> jax.Array:
        return (self.log_std + 0.5 + _LOG_SQRT_TWO_PI).sum(axis=-1)


class SquashedGaussian(NamedTuple):
    """The tanh of a `Gaussian` (Haarnoja et al. 2018, appendix C)."""

    mean: jax.Array
    log_std: jax.Array

    def sample_and_log_prob(self, key: Key) -> tuple[jax.Array, jax.Array]:
        """An action and its log-probability, both differentiable through the noise."""
        noise = jax.random.normal(key, self.mean.shape, self.mean.dtype)
        raw = self.mean + jnp.exp(self.log_std) * noise
        log_prob = -0.5 * noise**2 - self.log_std - _LOG_SQRT_TWO_PI - _log_tanh_slope(raw)
        return jnp.tanh(raw), log_prob.sum(axis=-1)

    def mode(self) -> jax.Array:
        return jnp.tanh(self.mean)


class TanhGaussian(Gaussian):
    """A `Gaussian` whose actions are the tanh of its samples.

    `log_prob` is that of the raw sample, since the tanh's slope cancels in a ratio of two policies.
    """

    def to_action(self, sample: jax.Array) -> jax.Array:
        return jnp.tanh(sample)

    def entropy(self) -> jax.Array:
        """The action's entropy, which falls as the tanh saturates.

        It has no closed form. The expected log-slope is by Gauss-Hermite quadrature of order 3.
        """
        offset = math.sqrt(3) * jnp.exp(self.log_std)
        sides = _log_tanh_slope(self.mean - offset) + _log_tanh_slope(self.mean + offset)
        log_slope = (4 * _log_tanh_slope(self.mean) + sides) / 6
        return super().entropy() + log_slope.sum(axis=-1)


def _log_tanh_slope(raw: jax.Array) -> jax.Array:
    """log(1 - tanh^2), in a form that stays finite where the tanh rounds to 1."""
    # XLA's `softplus` and `log1p` take several times as long on a CPU.
    return 2 * (jnp.log(1 + jnp.abs(jnp.tanh(raw))) - jnp.abs(raw))


class Beta(NamedTuple):
    """Independent Beta distributions on (0, 1) (Chou et al. 2017), from `[batch, size]` shapes."""

    alpha: jax.Array
    beta: jax.Array

    def sample(self, key: Key) -> jax.Array:
        sample = jax.random.beta(key, self.alpha, self.beta, dtype=self.alpha.dtype)
        return jnp.clip(sample, _BETA_MARGIN, 1 - _BETA_MARGIN)

    def mode(self) -> jax.Array:
        return self.alpha / (self.alpha + self.beta)

    def to_action(self, sample: jax.Array) -> jax.Array:
        return 2 * sample - 1

    def log_prob(self, sample: jax.Array) -> jax.Array:
        a, b = self
        density = (a - 1) * jnp.log(sample) + (b - 1) * jnp.log1p(-sample) - betaln(a, b)
        return density.sum(axis=-1)

    def entropy(self) -> jax.Array:
        a, b = self
        spread = (a + b - 2) * digamma(a + b) - (a - 1) * digamma(a) - (b - 1) * digamma(b)
        return (betaln(a, b) + spread).sum(axis=-1)


class Hybrid(NamedTuple):
    """Independent `[batch, size, n]` choices and continuous actions.

    A sample is `[batch, size + continuous size]` floats, with the choices' indices first.
    """

    choices: Categorical
    continuous: Gaussian | Beta

    def sample(self, key: Key) -> jax.Array:
        choice_key, continuous_key = jax.random.split(key)
        return self._join(self.choices.sample(choice_key), self.continuous.sample(continuous_key))

    def mode(self) -> jax.Array:
        return self._join(self.choices.mode(), self.continuous.mode())

    def to_action(self, sample: jax.Array) -> jax.Array:
        indices, raw = self._split(sample)
        return self._join(indices, self.continuous.to_action(raw))

    def log_prob(self, sample: jax.Array) -> jax.Array:
        indices, raw = self._split(sample)
        return self.choices.log_prob(indices) + self.continuous.log_prob(raw)

    def entropy(self) -> jax.Array:
        return self.choices.entropy() + self.continuous.entropy()

    def _join(self, indices: jax.Array, continuous: jax.Array) -> jax.Array:
        return jnp.concatenate([indices.astype(continuous.dtype), continuous], axis=-1)

    def _split(self, sample: jax.Array) -> tuple[jax.Array, jax.Array]:
        size = self.choices.logits.shape[-2]
        return sample[..., :size].astype(jnp.int32), sample[..., size:]


Distribution = Categorical | Gaussian | Beta | Hybrid
