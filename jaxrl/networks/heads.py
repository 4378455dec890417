"""Heads that turn an actor's outputs into a distribution over actions."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.types import PyTree
from jaxrl.ops.distributions import Beta, Categorical, Gaussian, Hybrid, TanhGaussian, masked

_LEAST_STD = 1e-3


@dataclasses.dataclass(frozen=True)
class CategoricalHead:
    """The actor gives one logit per action."""

    inputs: int

    def init(self) -> PyTree:
        return {}

    def __call__(self, params: PyTree, outputs: jax.Array, mask: jax.Array | None) -> Categorical:
        return Categorical(masked(outputs, mask))


@dataclasses.dataclass(frozen=True)
class MultiCategoricalHead:
    """The actor gives the concatenated logits of all sub-actions; a mask has the same layout."""

    counts: tuple[int, ...]

    @property
    def inputs(self) -> int:
        return sum(self.counts)

    def init(self) -> PyTree:
        return {}

    def __call__(self, params: PyTree, outputs: jax.Array, mask: jax.Array | None) -> Categorical:
        counts, options = np.array(self.counts)[:, None], np.arange(max(self.counts))
        exists = options < counts
        columns = np.where(exists, counts.cumsum(axis=0) - counts + options, 0)
        allowed = None if mask is None else mask[:, columns] & exists[None]
        return Categorical(masked(masked(outputs[:, columns], allowed), jnp.asarray(exists[None])))


@dataclasses.dataclass(frozen=True)
class GaussianHead:
    """The actor gives the means; the log standard deviations are state-independent parameters."""

    inputs: int
    initial_log_std: float

    def init(self) -> PyTree:
        return {"log_std": jnp.full(self.inputs, self.initial_log_std, jnp.float32)}

    def __call__(self, params: PyTree, outputs: jax.Array, mask: jax.Array | None) -> Gaussian:
        return Gaussian(outputs, jnp.broadcast_to(params["log_std"], outputs.shape))


@dataclasses.dataclass(frozen=True)
class TanhGaussianHead:
    """The actor gives all means, then all deviations before a softplus, as in Brax's PPO."""

    inputs: int
    initial_log_std: float

    def init(self) -> PyTree:
        return {}

    def __call__(self, params: PyTree, outputs: jax.Array, mask: jax.Array | None) -> TanhGaussian:
        mean, spread = jnp.split(outputs, 2, axis=-1)
        std = jnp.exp(self.initial_log_std) * jax.nn.softplus(spread) / math.log(2)
        return TanhGaussian(mean, jnp.log(std + _LEAST_STD))


@dataclasses.dataclass(frozen=True)
class BetaHead:
    """The actor gives all alphas, then all betas; 1 + softplus keeps each density unimodal."""

    inputs: int

    def init(self) -> PyTree:
        return {}

    def __call__(self, params: PyTree, outputs: jax.Array, mask: jax.Array | None) -> Beta:
        return Beta(*jnp.split(1 + jax.nn.softplus(outputs), 2, axis=-1))


ContinuousHead = GaussianHead | TanhGaussianHead | BetaHead


@dataclasses.dataclass(frozen=True)
class HybridHead:
    """The actor gives all logits, then the continuous head's inputs; a mask is for the logits."""

    choices: MultiCategoricalHead
    continuous: ContinuousHead

    @property
    def inputs(self) -> int:
        return self.choices.inputs + self.continuous.inputs

    def init(self) -> PyTree:
        return self.continuous.init()

    def __call__(self, params: PyTree, outputs: jax.Array, mask: jax.Array | None) -> Hybrid:
        logits, rest = jnp.split(outputs, [self.choices.inputs], axis=-1)
        return Hybrid(self.choices({}, logits, mask), self.continuous(params, rest, None))


Head = CategoricalHead | MultiCategoricalHead | ContinuousHead | HybridHead
