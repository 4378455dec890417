"""Lets a trained agent act on the raw observations of an environment that standardised them."""

from typing import Any, ClassVar

import jax.numpy as jnp

from jaxrl.agents.add_ons.base import AddOn
from jaxrl.agents.base import AnyAgent, State
from jaxrl.core.settings import static
from jaxrl.core.types import OBSERVATION, Key, PyTree


class Standardizing(AddOn):
    """Acts on clip((obs - mean) / std), with a fixed mean and standard deviation."""

    name: ClassVar[str] = "standardizing"
    # Around all others.
    rank: ClassVar[int] = 100

    standardized_clip: float | None = static(None, "Bound of the standardised observations.")

    def act(self, state: Any, obs: PyTree, carry: PyTree, key: Key, **how: Any) -> Any:
        mean, std = state.add_ons[self.name]
        # An action mask makes a dict of the observation.
        has_mask = isinstance(obs, dict)
        seen = ((obs[OBSERVATION] if has_mask else obs) - mean[None]) / std[None]
        if self.standardized_clip is not None:
            seen = jnp.clip(seen, -self.standardized_clip, self.standardized_clip)
        obs = obs | {OBSERVATION: seen} if has_mask else seen
        return super().act(state, obs, carry, key, **how)


def with_standardizing(
    agent: AnyAgent, state: State, mean: Any, std: Any, clip: float | None
) -> tuple[AnyAgent, State]:
    """The agent and its state, given arrays of the observation's shape."""
    moments = jnp.asarray(mean, jnp.float32), jnp.asarray(std, jnp.float32)
    joined = Standardizing.join(agent, standardized_clip=clip)
    return joined, state.with_add_on(Standardizing.name, moments)
