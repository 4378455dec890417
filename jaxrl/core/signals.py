"""Signals: the entries of a step's `info` that add up, such as reward terms and costs.

Workers import this module, so it does not import JAX.
"""

from collections.abc import Collection, Mapping
from typing import Any

from jaxrl.core.errors import InputError

# The attribute in which an environment declares its signals.
SIGNAL_NAMES = "signal_names"
# A key of `info`, which states a fact about the episode so far, and so never adds up.
SUCCESS = "is_success"


def read_signal_names(given: Any) -> tuple[str, ...]:
    """Checks what an environment has as its `signal_names`."""
    is_names = isinstance(given, tuple | list) and all(isinstance(name, str) for name in given)
    if not is_names:
        raise InputError(f'{SIGNAL_NAMES} must be a tuple such as ("cost",), not {given!r}')
    return tuple(name for name in given if name != SUCCESS)


def declared_signals(env: Any) -> tuple[str, ...]:
    """The names that an environment from `make_env` declares."""
    return read_signal_names(getattr(env, SIGNAL_NAMES, ()))


def is_signal(name: str, declared: Collection[str]) -> bool:
    """Reward terms need no declaration: Brax, Playground and Gymnasium all name them so."""
    return name in declared or "reward" in name.lower()


def signals_in(info: Mapping[str, Any], declared: Collection[str]) -> dict[str, Any]:
    """The signals of a flat `info`."""
    return {name: value for name, value in info.items() if is_signal(name, declared)}
