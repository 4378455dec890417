"""Heads that turn an actor's outputs into a distribution over actions."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxrl.core.types import PyTree
from jaxrl.ops.distributions import Beta, Categorical, Gaussian


@dataclasses.dataclass(frozen=True)
class CategoricalHead:
    """The actor gives one logit per action."""

    inputs: int

    def init(self) -> PyTree:
        return {}

    def __call__(self, params: PyTree, outputs: jax.Array) -> Categorical:
        return Categorical(outputs)


@dataclasses.dataclass(frozen=True)
class GaussianHead:
    """The actor gives the means; the log deviations are parameters that ignore the state."""

    inputs: int
    initial_log_std: float

    def init(self) -> PyTree:
        return {"log_std": jnp.full(self.inputs, self.initial_log_std, jnp.float32)}

    def __call__(self, params: PyTree, outputs: jax.Array) -> Gaussian:
        return Gaussian(outputs, jnp.broadcast_to(params["log_std"], outputs.shape))


@dataclasses.dataclass(frozen=True)
class BetaHead:
    """The actor gives all alphas, then all betas; 1 + softplus keeps each density unimodal."""

    inputs: int

    def init(self) -> PyTree:
        return {}

    def __call__(self, params: PyTree, outputs: jax.Array) -> Beta:
        return Beta(*jnp.split(1 + jax.nn.softplus(outputs), 2, axis=-1))


Head = CategoricalHead | GaussianHead | BetaHead
