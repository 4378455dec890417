"""A matplotlib figure that needs no pyplot, whose global state would keep every figure alive."""

import io

import matplotlib.figure


class Figure(matplotlib.figure.Figure):
    """Shows itself in a notebook, which a plain one does only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        return as_png(self)


def as_png(figure: matplotlib.figure.Figure) -> bytes:
    """The content of a PNG file."""
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()
