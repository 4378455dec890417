"""What an evaluation gives."""

from typing import Any, NamedTuple, Self

import numpy as np

from jaxrl.core.errors import EnvError
from jaxrl.core.observations import describe_misfit
from jaxrl.core.spec import EnvSpec

# How often an evaluation starts an episode that keeps giving infinity or NaN.
ATTEMPTS = 5


class Outcomes(NamedTuple):
    """How episodes went, along the axis `[episode]`.

    Attributes:
        returns: With several agents, their mean. NaN where no attempt was whole.
        lengths: In steps.
        success: `None` if none is reported.
        agent_returns: By name, if there are several.
        dropped: The attempts that gave infinity or NaN, and so do not count.
        misfits: An observed value that the space cannot hold, or -inf; `None` if there can be none.
    """

    returns: Any
    lengths: Any
    success: Any
    agent_returns: dict[str, Any]
    dropped: Any
    misfits: Any = None

    @classmethod
    def of(
        cls, spec: EnvSpec, total_rewards: Any, lengths: Any, success: Any, dropped: Any
    ) -> Self:
        """From sums that end in the spec's `reward_shape`."""
        returns, by_agent = split_returns(spec, total_rewards)
        return cls(returns, lengths, success, by_agent, dropped)


def refuse_misfits(spec: EnvSpec, misfits: Any) -> None:
    """Raises for the first that is not -inf, since the compiled step that found it could not."""
    if misfits is not None and (found := np.asarray(misfits)[~np.isneginf(misfits)]).size:
        raise EnvError(describe_misfit(found[0], spec))


def split_returns(spec: EnvSpec, total_rewards: Any) -> tuple[Any, dict[str, Any]]:
    """The episodes' returns, which for several agents are their mean, and those of each."""
    by_agent = {agent: total_rewards[..., place] for place, agent in enumerate(spec.agents)}
    return total_rewards.mean(axis=-1) if by_agent else total_rewards, by_agent
