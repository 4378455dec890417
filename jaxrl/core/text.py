"""Text from users: their files made plain to read, and their names safe to show."""

import json
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

_PIECE = 2**16


def printable(text: object) -> str:
    """Escapes control characters, which would affect a terminal or break a plot."""
    return "".join(
        ascii(letter)[1:-1] if unicodedata.category(letter) in ("Cc", "Cs") else letter
        for letter in str(text)
    )


def as_typed(value: object) -> str:
    """A setting's value as `--set` takes it."""
    items = value if isinstance(value, list | tuple) else [value]
    return ",".join(x if isinstance(x, str) else str(x).lower() for x in items)


def read_text(path: Path, most_megabytes: int) -> str:
    """A file as any editor saves it, with LF for its line ends. A `ValueError` says why not."""
    data = bytearray()
    with path.open("rb") as file:
        # In pieces, since `read` allocates all that it is asked for.
        while piece := file.read(_PIECE):
            data += piece
            if len(data) > most_megabytes * 10**6:
                raise ValueError(f"it is larger than {most_megabytes} MB")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise ValueError("it is not UTF-8 text; save it as that") from None
    # Text pasted from a web page has no-break spaces, which nobody can see.
    return re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")


def aligned(rows: Iterable[Iterable[str]]) -> list[str]:
    """A printable line for each row, in right-aligned columns."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)).rstrip() for row in cells]
