"""The runs that one program trains side by side: seeds, each perhaps with settings of its own."""

from collections.abc import Collection, Sequence
from typing import Any, Self

import jax
import numpy as np
from flax import struct

from jaxrl.agents.base import Agent
from jaxrl.core.counters import Lockstep
from jaxrl.core.types import PyTree
from jaxrl.ops.trees import named_leaves, replace_leaves


class _Shared(struct.PyTreeNode, Lockstep):
    agent: Agent[Any]


class Members(struct.PyTreeNode):
    """Every leaf starts with the axis `[seed]`; under `over_seeds`, this is one member.

    Attributes:
        seed: Draws its networks and all that follows.
        shared: The agent, whose settings hold where `own` has none.
        own: The agent's traced settings that differ between members, by name.
        env_params: The environment's parameters, or `None` where all have its own.
    """

    seed: jax.Array
    shared: _Shared
    own: dict[str, jax.Array]
    env_params: PyTree

    @classmethod
    def of(cls, agent: Agent[Any], seeds: Sequence[int]) -> Self:
        """Seeds of one agent."""
        return cls.varying([agent] * len(seeds), seeds, (), None)

    @classmethod
    def varying(
        cls,
        agents: Sequence[Agent[Any]],
        seeds: Sequence[int],
        names: Collection[str],
        env_params: Sequence[PyTree] | None,
    ) -> Self:
        """One for each of the `agents`, which differ at most in the traced settings `names`."""
        stacked = _stack(agents)
        own = {name: leaf for name, leaf in named_leaves(stacked).items() if name in names}
        seed: Any = np.array(seeds, np.uint32)
        return cls(seed, _Shared(stacked), own, env_params and _stack(env_params))

    @property
    def agent(self) -> Agent[Any]:
        """That of one member."""
        agent: Agent[Any] = jax.tree.map(_weakly_typed, replace_leaves(self.shared.agent, self.own))
        return agent

    def __len__(self) -> int:
        return len(self.seed)


def _stack(trees: Sequence[PyTree]) -> PyTree:
    def stack(*leaves: Any) -> np.ndarray:
        array = np.array(leaves)
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))

    return jax.tree.map(stack, *trees)


def _weakly_typed(number: jax.Array) -> jax.Array:
    """Like the Python number that it was, it must not turn 16-bit parameters into 32-bit ones."""
    return jax.lax.full_like(number.dtype.type(0).item(), number)
