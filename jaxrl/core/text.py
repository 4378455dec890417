"""Names that users chose, made safe to show."""

import unicodedata


def printable(text: object) -> str:
    """Spells out control characters, which would steer a terminal or break a picture."""
    return "".join(
        ascii(letter)[1:-1] if unicodedata.category(letter) in ("Cc", "Cs") else letter
        for letter in str(text)
    )


def as_typed(value: object) -> str:
    """A setting's value as `--set` takes it."""
    items = value if isinstance(value, list | tuple) else [value]
    return ",".join(x if isinstance(x, str) else str(x).lower() for x in items)
