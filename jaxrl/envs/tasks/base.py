"""What the built-in environments share."""

from typing import Any

from jaxrl.core.protocols import Environment


class BuiltIn(Environment):
    """Its settings are those of its `params`, which are a `Settings`."""

    def __init__(self, **settings: Any) -> None:
        self.params = self.params.replace(**settings)
