"""The base class of the built-in environments."""

from typing import Any

from jaxrl.core.protocols import Environment


class BuiltIn(Environment):
    """A built-in environment, whose settings are the fields of its `params`, a `Settings`."""

    def __init__(self, **settings: Any) -> None:
        self.params = self.params.replace(**settings)
