"""What an evaluation gives."""

from typing import Any, NamedTuple


class Outcomes(NamedTuple):
    """How episodes went, along the axis `[episode]`. `success` is `None` if none is reported."""

    returns: Any
    lengths: Any
    success: Any
