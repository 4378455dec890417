"""Gives a policy the statistics of the `NormalizeObservation` that it was trained under."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl.agents.add_ons.standardizing import with_standardizing
from jaxrl.agents.base import Agent
from jaxrl.agents.state import AgentState
from jaxrl.core.errors import InputError
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.host.normalizers import OBSERVATIONS, Statistics
from jaxrl.envs.registry import AnyEnv


def standardizing(
    agent: Agent[Any],
    state: AgentState,
    statistics: Statistics,
    how: dict[str, float | None] | None,
) -> tuple[Agent[Any], AgentState]:
    """An agent and its state that take the observations from inside `NormalizeObservation`."""
    if OBSERVATIONS not in statistics:
        return agent, state
    if how is None:
        warnings.warn(
            "wrappers may change what NormalizeObservation gives, so the policy cannot apply its "
            "statistics, and takes normalised observations; train with that wrapper outermost",
            stacklevel=3,
        )
        return agent, state
    warnings.warn(
        "the policy applies the statistics of NormalizeObservation itself, so give it "
        "observations from the environment without that wrapper",
        stacklevel=3,
    )
    moments = statistics[OBSERVATIONS]
    std = np.sqrt(np.array(moments["var"]) + how["epsilon"])
    return with_standardizing(agent, state, moments["mean"], std, how["clip"])


def check_normalizers(statistics: Sequence[Statistics], env: AnyEnv, networks: str) -> None:
    """Refuses an environment that lacks the wrapper which `networks` were trained under."""
    was_wrapped = bool(statistics) and OBSERVATIONS in statistics[0]
    if was_wrapped and not (isinstance(env, HostEnv) and OBSERVATIONS in env.normalizers):
        raise InputError(
            f"{networks} were trained under NormalizeObservation; wrap this environment in it too"
        )
