"""Helpers for all plots: labels that are shown verbatim, and saving."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxrl._platform.files import check_file, saving
from jaxrl.core.errors import InputError
from jaxrl.core.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


_MAX_LETTERS = 60
# Without these, matplotlib reads a name with dollar signs as a formula.
AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}


def shortened(text: str) -> str:
    """The text made printable, with an ellipsis for its middle if it is long."""
    text, half = printable(text), _MAX_LETTERS // 2
    return text if len(text) <= _MAX_LETTERS else f"{text[:half]}…{text[-half:]}"


def check_picture(path: str | Path | None) -> None:
    """Refuses a path that `save` would refuse, before the picture is drawn."""
    from matplotlib.backend_bases import FigureCanvasBase

    if path is None:
        return
    check_file(path)
    if _format(path) not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"cannot tell a picture format from {path}; end it in .png, .svg or .pdf")


def save(figure: "Figure", path: str | Path) -> None:
    """Saves the figure in the format that the path's suffix names."""
    with saving(path) as file:
        figure.savefig(file, format=_format(path))


def _format(path: str | Path) -> str:
    return Path(path).suffix.lower().removeprefix(".")
