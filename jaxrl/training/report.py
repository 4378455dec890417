"""What a chunk tells the host: its metrics, and whether the agents are still sound."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents.state import AgentState
from jaxrl.envs.host.normalizers import Statistics
from jaxrl.ops import replicas
from jaxrl.ops.trees import named_floats
from jaxrl.training.loop import Loop, RunState
from jaxrl.training.tally import Tally, read

# Accelerators may round differently from each other.
_DRIFT = 1e-3


class Report(NamedTuple):
    """What the host learns from a chunk. The arrays start with the axis `[seed]`.

    Attributes:
        tally: All that has happened since the tally was last emptied.
        metrics: Its values.
        is_finite: Whether the agent's state has stayed so.
        idle_iterations: How many more will pass without an update.
        iterations: How many the chunk has run.
        failure: What ended it early. The states are whole all the same.
        env_statistics: For each seed, those of a host environment's normalising wrappers, if any.
    """

    tally: Tally
    metrics: dict[str, np.ndarray]
    is_finite: np.ndarray
    idle_iterations: np.ndarray
    iterations: int
    failure: BaseException | None
    env_statistics: Sequence[Statistics] = ()


def findings(loop: Loop, before: AgentState, after: RunState, tally: Tally) -> tuple[Any, ...]:
    """One seed's arrays of a `Report`."""
    is_finite = _stayed_finite(before, after.agent)
    return tally, read(tally), is_finite, loop.idle_iterations(after), _has_drifted(after.agent)


def _has_drifted(agent: AgentState) -> jax.Array | None:
    """Nothing else would tell: a checkpoint takes the first replica for all."""
    if replicas.count() == 1:
        return None
    leaves = jax.tree.leaves(agent.learned())
    sizes = replicas.stacked(jnp.array([jnp.abs(x.astype(jnp.float32)).sum() for x in leaves]))
    return jnp.any(jnp.ptp(sizes, axis=0) > _DRIFT * sizes.max(axis=0))


def _stayed_finite(before: AgentState, after: AgentState) -> jax.Array:
    """Optimisers count: an infinite moment freezes Adam's parameters. Some start at infinity."""
    # Array by array, this would be a third of all the kernels to compile. A match has no arrays.
    old, new = (
        jnp.concatenate([jnp.zeros(0), *(leaf.ravel() for leaf in named_floats(state).values())])
        for state in (before, after)
    )
    return (jnp.isfinite(new) | ~jnp.isfinite(old)).all()
