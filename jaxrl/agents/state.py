"""What the state of every agent has."""

from typing import Any, Self

import jax
from flax import struct

from jaxrl.agents.parts.learner import Learner
from jaxrl.agents.parts.normalizer import Normalizer
from jaxrl.core.counters import Lockstep
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import PyTree


class AgentState(struct.PyTreeNode):
    """What every agent's state starts with. A subclass adds fields, whose leaves are all arrays.

    Attributes:
        spec: The environment's. It is static.
        normalizer: From `Agent.init_normalizer`. Its `normalize` takes a batch or a rollout.
        add_ons: Their own states, by name.
    """

    spec: EnvSpec = struct.field(pytree_node=False)
    normalizer: Normalizer
    add_ons: dict[str, PyTree] = struct.field(default_factory=dict, kw_only=True)

    def see(self, obs: PyTree) -> PyTree:
        """Checks the shapes of `[batch, ...]` raw observations, and normalises them."""
        self.spec.assert_obs(obs, None)
        return self.normalizer.normalize_obs(obs)

    def with_add_on(self, name: str, part: PyTree) -> Self:
        """This state with an add-on's own part put in."""
        return self.replace(add_ons=self.add_ons | {name: part})

    def learned(self) -> PyTree:
        """The networks and statistics: this state with `None` for optimisers and clocks."""

        def strip(part: Any) -> Any:
            if isinstance(part, Learner):
                return part.replace(optimizer_state=None)
            return None if isinstance(part, Lockstep) else part

        return jax.tree.map(strip, self, is_leaf=lambda part: isinstance(part, Learner | Lockstep))
