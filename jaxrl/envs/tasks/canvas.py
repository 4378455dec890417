"""Draws an environment's state in its own coordinates."""

from collections.abc import Sequence
from typing import Any

import numpy as np

Point = tuple[float, float]

INK, BODY, GOAL = "#30343b", "#d1495b", "#2a9d5c"
# Pillow does not smooth edges, so the picture is drawn larger and scaled down.
_OVERSAMPLING = 3


class Canvas:
    """A white picture, `width` pixels wide, of a rectangle of the plane."""

    def __init__(self, *, left: float, right: float, bottom: float, top: float, width: int) -> None:
        from PIL import Image, ImageDraw

        height = round(width * (top - bottom) / (right - left))
        self._left, self._top = left, top
        self._scale = _OVERSAMPLING * width / (right - left)
        self._image = Image.new("RGB", (_OVERSAMPLING * width, _OVERSAMPLING * height), "white")
        self._pen = ImageDraw.Draw(self._image)

    def line(self, points: Sequence[Point], thickness: float, colour: str) -> None:
        """A line through the points, with round ends."""
        width = round(thickness * self._scale)
        self._pen.line([self._place(point) for point in points], colour, width, joint="curve")
        for end in (points[0], points[-1]):
            self.disc(end, thickness / 2, colour)

    def disc(self, centre: Point, radius: float, colour: str) -> None:
        """A filled circle."""
        self._pen.circle(self._place(centre), radius * self._scale, colour)

    def rectangle(self, low: Point, high: Point, colour: str) -> None:
        """A filled rectangle, from its bottom left corner to its top right."""
        (left, bottom), (right, top) = self._place(low), self._place(high)
        self._pen.rectangle((left, top, right, bottom), colour)

    def pixels(self) -> np.ndarray:
        """The `[height, width, 3]` uint8 image."""
        return np.asarray(self._image.reduce(_OVERSAMPLING))

    def _place(self, point: Point) -> Point:
        x, y = map(float, point)
        return (x - self._left) * self._scale, (self._top - y) * self._scale


def plane_pixels(planes: np.ndarray) -> np.ndarray:
    """A picture of `[height, width, plane]` flags, with a colour for each plane."""
    from matplotlib import colormaps

    colours = np.array([(0, 0, 0), *colormaps["tab10"](range(10))[:, :3]]) * 255
    topmost = ((planes > 0) * np.arange(1, planes.shape[2] + 1)).max(axis=2)
    scale = max(240 // len(planes), 1)
    cells = colours[np.where(topmost, (topmost - 1) % 10 + 1, 0)].astype(np.uint8)
    return np.asarray(cells.repeat(scale, axis=0).repeat(scale, axis=1))


def figure_pixels(figure: Any) -> np.ndarray:
    """A picture of a pyplot figure, which is then closed."""
    from matplotlib import pyplot
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    pyplot.close(figure)
    pixels, (width, height) = FigureCanvasAgg(figure).print_to_buffer()  # type: ignore[no-untyped-call]
    return np.frombuffer(pixels, np.uint8).reshape(height, width, 4)[..., :3]
