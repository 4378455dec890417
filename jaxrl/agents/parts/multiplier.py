"""A Lagrange multiplier, as a PID controller of the episodes' cost (Stooke et al. 2020)."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from jaxrl.core.errors import InputError
from jaxrl.core.types import Transition
from jaxrl.ops import replicas

COST = "cost"
# The shares of a run over which the recent cost and the other figures are averaged.
_RECENT = 0.02
_LASTING = 0.1


def cost_of(data: Any) -> jax.Array:
    """The costs of a batch or of transitions."""
    if COST not in data.signals:
        raise InputError(f'+lagrange needs the costs: pass batch.with_signals({{"{COST}": cost}})')
    cost: jax.Array = data.signals[COST]
    return cost


class Multiplier(struct.PyTreeNode):
    """Running means of what the steps cost, and the integral of the excess over a limit.

    An episode's cost is taken as the cost of a step times the mean length. With thousands of
    environments, the episodes that have ended are those of a policy long gone.

    Attributes:
        progress: The share of the run that it has seen.
        squares: The mean squares of the reward and of the cost, over all steps.
        end_rates: The episodes that end per step, and those that terminate.
        costs: An episode's cost of late, and over a longer time.
        integral: The relative excess, summed over shares of the run. It is never negative.
    """

    progress: jax.Array
    squares: jax.Array
    end_rates: jax.Array
    costs: jax.Array
    integral: jax.Array

    @classmethod
    def create(cls) -> Self:
        """A multiplier of 0, which has seen no steps."""
        return cls(*(jnp.zeros(shape, jnp.float32) for shape in [(), 2, 2, 2, ()]))

    def observe(
        self, steps: Transition, limit: ArrayLike, run_steps: ArrayLike, time_limit: int | None
    ) -> Self:
        """Takes in `[time, env]` transitions of a run that has `run_steps` in all."""
        cost = cost_of(steps)
        ends = steps.terminated | steps.truncated
        columns = jnp.stack([steps.valid, steps.reward**2, cost**2, ends, steps.terminated, cost])
        sums = replicas.total(jnp.where(steps.valid[None], columns, 0).sum(axis=(1, 2)))
        means = sums[1:].astype(jnp.float32) / jnp.maximum(sums[0], 1).astype(jnp.float32)
        share = (sums[0] / run_steps).astype(jnp.float32)
        progress = self.progress + share

        def averaged(old: jax.Array, new: jax.Array, window: ArrayLike) -> jax.Array:
            weight = jnp.minimum(share / jnp.minimum(window, progress), 1)
            return old + jnp.where(share > 0, weight, 0) * (new - old)

        end_rates = averaged(self.end_rates, means[2:4], _LASTING)
        now = means[4] * _mean_length(end_rates[0], end_rates[1], time_limit)
        costs = averaged(self.costs, now, jnp.array([_RECENT, _LASTING], jnp.float32))
        integral = jnp.maximum(self.integral + share * _relative(now - limit, costs, limit), 0)
        squares = averaged(self.squares, means[:2], progress)
        return type(self)(progress, squares, end_rates, costs, integral.astype(jnp.float32))

    def value(self, limit: ArrayLike, p: ArrayLike, i: ArrayLike, d: ArrayLike) -> jax.Array:
        """The multiplier under the three gains. Only a rising cost counts for the last."""
        recent, lasting = self.costs
        error = p * (recent - limit) + d * jnp.maximum(recent - lasting, 0)
        return jnp.maximum(_relative(error, self.costs, limit) + i * self.integral, 0)


def _relative(error: jax.Array, costs: jax.Array, limit: ArrayLike) -> jax.Array:
    """Near the limit, an error's share of it. Far from it, or at a limit of 0, it is bounded."""
    scale = (abs(costs).max() + limit) / 2
    return jnp.where(scale > 0, error / scale, 0)


def _mean_length(ends: jax.Array, terminations: jax.Array, time_limit: int | None) -> jax.Array:
    """From the rates per step. Episodes that reach the time limit all end at once."""
    if time_limit is None:
        return jnp.where(ends > 0, 1 / ends, 0)
    return 1 / jnp.clip(ends, 1 / time_limit, 1 / time_limit + terminations)
