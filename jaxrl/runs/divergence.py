"""Finds where a seed's parameters became non-finite, and rolls its agent back."""

import re
import warnings
from typing import Any

import jax
import numpy as np

from jaxrl.agents.state import AgentState
from jaxrl.core.counters import Lockstep
from jaxrl.ops.trees import named_floats, replace_rows
from jaxrl.training.loop import Loop
from jaxrl.training.metrics import UpdateMean
from jaxrl.training.trainer import ChunkResult

# The prefix to report of a path such as "critic.params.0.Dense_1.bias".
_MAIN_PART = re.compile(r"\w+\.(params|optimizer_state)|normalizer\.\w+")


def first_sign(
    loop: Loop, result: ChunkResult, good: AgentState, now: AgentState, index: int
) -> tuple[int, str]:
    """Steps since the member's first non-finite update metric, or 0, and what became non-finite."""
    before = named_floats(good)
    after = named_floats(now)
    broken = [
        x for x in after if (np.isfinite(before[x][index]) > np.isfinite(after[x][index])).any()
    ]
    main_parts = [found[0] for name in broken if (found := _MAIN_PART.match(name))]
    parts = ", ".join(dict.fromkeys(main_parts or broken))
    updates = int(result.metrics["updates"][index])
    lasted = {
        name: int(entry.count[index])
        for name, entry in result.sums.items()
        if isinstance(entry, UpdateMean) and entry.count[index] < updates
    }
    if not lasted:
        return 0, parts
    shortest = min(lasted.values())
    first = " and ".join(name for name, count in lasted.items() if count == shortest)
    iterations_ago = (updates - shortest - 1) // loop.updates_per_iteration
    return iterations_ago * loop.steps_per_iteration, f"{first}, then {parts}"


def warn(name: str, entry: dict[str, Any]) -> None:
    """Warns about an entry of `Progress.divergences`."""
    warnings.warn(
        f"{name} diverged at step {entry['steps']:,}: non-finite {entry['quantity']}. It stops "
        f"with its networks of step {entry['kept_steps']:,}; try a lower learning_rate, "
        "max_grad_norm or normalize_obs",
        stacklevel=2,
    )


def revert(stopped: np.ndarray, good: AgentState, now: AgentState) -> AgentState:
    """The agent states `now`, with the seeds in the `stopped` mask rolled back to `good`."""

    def revert_part(old: Any, new: Any) -> Any:
        # All seeds read the first seed's counters, so counters are not rolled back.
        return new if isinstance(new, Lockstep) else replace_rows(stopped, old, new)

    reverted: AgentState = jax.tree.map(
        revert_part, good, now, is_leaf=lambda part: isinstance(part, Lockstep)
    )
    return reverted
