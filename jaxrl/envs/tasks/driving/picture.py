"""Draws the drive from above, and what the car sees."""

from typing import Any

import numpy as np

from jaxrl.envs.tasks.canvas import BODY, GOAL, INK, Canvas
from jaxrl.envs.tasks.driving.world import CAR_RADIUS, FIELD, GOAL_RADIUS, Boxes, Car

_HEIGHT, _GAP = 400, 4
_CAMERA_SIZE = (198, 108)
_TRAIL, _PANEL = "#e8a4ad", "#9cc3e6"


def from_above(car: Car, goal: Any, boxes: Boxes, trail: Any) -> np.ndarray:
    """The whole field, as a `[height, height, 3]` image."""
    edge = FIELD + 1
    canvas = Canvas(left=-edge, right=edge, bottom=-edge, top=edge, width=_HEIGHT)
    canvas.disc(tuple(goal), GOAL_RADIUS, GOAL)
    for low, high in zip(*boxes, strict=True):
        canvas.rectangle(tuple(low), tuple(high), INK)
    canvas.line(list(map(tuple, trail)), CAR_RADIUS, _TRAIL)
    tail = car.position - 2 * CAR_RADIUS * np.array([np.cos(car.heading), np.sin(car.heading)])
    canvas.line([tuple(tail), tuple(car.position)], 2 * CAR_RADIUS, BODY)
    return canvas.pixels()


def as_seen(depth: Any, plan: Any) -> np.ndarray:
    """The left, front and right depth images in a row, above the map. Near objects are dark."""
    from PIL import Image

    (width, height), (front, left, right) = _CAMERA_SIZE, np.asarray(depth)
    panel = Image.new("RGB", (3 * width + 4 * _GAP, _HEIGHT), _PANEL)

    def paste(image: np.ndarray, size: tuple[int, int], corner: tuple[int, int]) -> None:
        panel.paste(Image.fromarray(image).resize(size, Image.Resampling.NEAREST), corner)

    for place, image in enumerate((left, front, right)):
        paste(image, _CAMERA_SIZE, (_GAP + place * (width + _GAP), _GAP))
    side = _HEIGHT - height - 3 * _GAP
    paste(255 - np.asarray(plan), (side, side), ((panel.width - side) // 2, height + 2 * _GAP))
    return np.asarray(panel)
