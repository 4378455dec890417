"""Helpers for all plots: new figures, labels that are shown verbatim, and saving."""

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


def new_figure(width: float, height: float, dpi: int = 130) -> "Figure":
    """An empty figure of this size in inches."""
    from jaxrl.analysis.plots.figure import Figure

    return Figure(figsize=(width, height), dpi=dpi, layout="constrained")


def shortened(text: str) -> str:
    """The text made printable, with an ellipsis for its middle if it is long."""
    text, half = printable(text), _MAX_LETTERS // 2
    return text if len(text) <= _MAX_LETTERS else f"{text[:half]}…{text[-half:]}"


def check_picture(path: str | Path | None) -> None:
    """Refuses a path that `saved` would refuse, before the picture is drawn."""
    from matplotlib.backend_bases import FigureCanvasBase

    if path is None:
        return
    check_file(path)
    if _format(path) not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"cannot tell a picture format from {path}; end it in .png, .svg or .pdf")


def saved(figure: "Figure", path: str | Path | None) -> "Figure":
    """Returns the figure, and saves it to `path`, if any, in the format of the suffix."""
    if path is not None:
        with saving(path) as file:
            figure.savefig(file, format=_format(path))
    return figure


def _format(path: str | Path) -> str:
    return Path(path).suffix.lower().removeprefix(".")
