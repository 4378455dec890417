"""A matplotlib figure that needs no pyplot, whose global state would keep every figure alive."""

import io

import matplotlib.figure


class Figure(matplotlib.figure.Figure):
    """A figure that displays in a notebook, which a plain one does only after pyplot is used."""

    def _repr_png_(self) -> bytes:
        return as_png(self)


def as_png(figure: matplotlib.figure.Figure) -> bytes:
    """The figure as the bytes of a PNG file."""
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()
