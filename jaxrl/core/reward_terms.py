"""The entries of an `info` that are summed over episodes. Workers import this: it has no JAX."""

from collections.abc import Mapping
from typing import Any


def is_reward_term(name: str) -> bool:
    """Says so of names such as `reward/pose`, `reward_ctrl` and `forward_reward`."""
    return "reward" in name.lower()


def reward_terms(info: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a flat `info`."""
    return {name: value for name, value in info.items() if is_reward_term(name)}
