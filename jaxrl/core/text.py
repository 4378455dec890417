"""Names that users chose, made safe to show."""

import unicodedata


def printable(text: object) -> str:
    """Spells out control characters, which would steer a terminal or break a picture."""
    return "".join(
        ascii(letter)[1:-1] if unicodedata.category(letter) in ("Cc", "Cs") else letter
        for letter in str(text)
    )
