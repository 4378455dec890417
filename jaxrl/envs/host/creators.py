"""Builds the environment that an ID names, from the settings that its creator takes."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxrl.core.errors import InputError, refuse_unknown
from jaxrl.envs.host.base import blaming_the_environment


class Arguments(NamedTuple):
    """The arguments that a creator names, and whether it takes others too."""

    named: list[str]
    takes_more: bool

    @classmethod
    def of(cls, creator: Callable[..., Any]) -> "Arguments":
        """Reads the arguments from a creator's signature."""
        parameters = inspect.signature(creator).parameters.values()
        named = [x.name for x in parameters if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)]
        return cls(named, len(named) < len(parameters))

    def split(
        self, env_id: str, given: dict[str, Any], options: Sequence[str]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The settings that are among our `options`, and those for the creator."""
        if not self.takes_more:
            refuse_unknown(f"{env_id} setting", given, [*options, *self.named])
        ours = {key: value for key, value in given.items() if key in options}
        return ours, {key: value for key, value in given.items() if key not in ours}


def build_first(env_id: str, build: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    """A failure counts as bad input if the user's `arguments` may have caused it."""
    with blaming_the_environment():
        try:
            return build()
        except (TypeError, ValueError, AssertionError, LookupError) as error:
            if not arguments or isinstance(error, InputError):
                raise
            cause = str(error).partition(" was raised from")[0]
            raise InputError(f"{env_id} cannot be built with {arguments}: {cause}") from error
