"""The runs that one program trains side by side: seeds, each perhaps with settings of its own."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

import jax
import numpy as np
from flax import struct

from jaxrl.agents.base import Agent
from jaxrl.core.counters import Lockstep, Shared
from jaxrl.core.types import PyTree
from jaxrl.ops.trees import named_leaves, replace_leaves, take


class Population(struct.PyTreeNode):
    """Every leaf starts with the axis `[seed]`; under `over_seeds`, this is one member.

    Attributes:
        seed: Initialises its networks and all that follows.
        shared: The agent, whose settings hold where `swept` has none.
        swept: The agent's traced settings that differ between members, by name.
        env_params: The environment's parameters, or `None` where all have its own.
    """

    seed: jax.Array
    shared: Shared
    swept: dict[str, jax.Array]
    env_params: PyTree

    @classmethod
    def varying(
        cls,
        agents: Sequence[Agent[Any]],
        seeds: Sequence[int],
        names: Collection[str],
        env_params: Sequence[PyTree] | None,
    ) -> Self:
        """A member for each of the `agents`, which differ only in the traced settings `names`."""
        stacked = _stack(agents)
        swept = {name: leaf for name, leaf in named_leaves(stacked).items() if name in names}
        seed: Any = np.array(seeds, np.uint32)
        return cls(seed, Shared(stacked), swept, env_params and _stack(env_params))

    @property
    def agent(self) -> Agent[Any]:
        """One member's agent."""
        agent: Agent[Any] = jax.tree.map(
            _weakly_typed, replace_leaves(self.shared.value, self.swept)
        )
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


def over_seeds(function: Callable[..., PyTree], *stacked: PyTree, may_copy: bool = False) -> PyTree:
    """`vmap(function)(*stacked)`, except that `Lockstep` parts stay unbatched inside.

    Every leaf of the arguments and of the result starts with the axis `[seed]`. With `may_copy`, a
    single seed goes without that axis: it is quicker to trace, but XLA may copy a donated array.
    """
    if may_copy and all(len(leaf) == 1 for leaf in jax.tree.leaves(stacked)):
        # Batching traces every loop several times over, which takes seconds with a simulator.
        alone = function(*jax.tree.map(lambda leaf: jax.lax.squeeze(leaf, [0]), stacked))
        return jax.tree.map(lambda leaf: jax.lax.expand_dims(leaf, [0]), alone)

    def is_shared(node: Any) -> bool:
        return isinstance(node, Lockstep)

    axes = jax.tree.map(lambda node: None if is_shared(node) else 0, stacked, is_leaf=is_shared)
    arguments = jax.tree.map(
        lambda node: take(node, 0) if is_shared(node) else node, stacked, is_leaf=is_shared
    )
    return jax.vmap(function, axes)(*arguments)
