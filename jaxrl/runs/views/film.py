"""Encodes pictures as a GIF or an MP4."""

import io
import math
from fractions import Fraction
from typing import Any

import numpy as np

from jaxrl.core.errors import InputError

# Browsers play a GIF's frames ten times slower if they are shorter than this.
_SHORTEST_FRAME_SECONDS = 0.02
_DEFAULT_STEP_SECONDS = 0.04


class Film:
    """Plays at the true speed, given a picture of every `stride`-th step. The last is held for 1 s.

    Args:
        source: What errors call the owner of `render`.
        dt: The seconds of a step, if they are known.
        steps_per_action: How many steps lie between two pictures at a stride of 1.
        suffix: ".gif" or ".mp4".
        shortest: The fewest seconds that a frame may last.
    """

    def __init__(
        self,
        source: str,
        dt: float | None,
        steps_per_action: int,
        suffix: str,
        shortest: float = _SHORTEST_FRAME_SECONDS,
    ) -> None:
        self._source = source
        seconds = (dt or _DEFAULT_STEP_SECONDS) * steps_per_action
        self.stride = math.ceil(round(shortest / seconds, 4)) or 1
        self._encoder = (_Gif if suffix == ".gif" else _Mp4)(seconds * self.stride)

    def add(self, picture: Any) -> None:
        """Takes a `[height, width, 3]` uint8 image."""
        pixels = np.asarray(picture)
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
            raise InputError(
                f"{self._source}render must return a [height, width, 3] uint8 image, "
                f"not {pixels.dtype}{list(pixels.shape)}"
            )
        self._encoder.add(pixels)

    def finish(self) -> bytes:
        """The content of the file."""
        return self._encoder.finish()


class _Gif:
    def __init__(self, frame_seconds: float) -> None:
        self._seconds = frame_seconds
        self._frames: list[Any] = []

    def add(self, pixels: np.ndarray) -> None:
        from PIL import Image

        self._frames.append(Image.fromarray(pixels).quantize(method=Image.Quantize.FASTOCTREE))

    def finish(self) -> bytes:
        first, *rest = self._frames
        durations = [round(1000 * self._seconds)] * len(rest) + [1000]
        file = io.BytesIO()
        first.save(file, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
        return file.getvalue()


class _Mp4:
    """H.264 in YUV 4:2:0, which every browser plays."""

    def __init__(self, frame_seconds: float) -> None:
        import av

        self._rate = 1 / Fraction(frame_seconds).limit_denominator(1000)
        self._file = io.BytesIO()
        self._container = av.open(self._file, "w", format="mp4")
        self._stream = self._container.add_stream("h264", self._rate)
        self._stream.pix_fmt = "yuv420p"
        self._last: np.ndarray | None = None

    def add(self, pixels: np.ndarray) -> None:
        import av

        # That format needs even sides.
        pixels = np.pad(pixels, [(0, side % 2) for side in pixels.shape[:2]] + [(0, 0)], "edge")
        if self._last is None:
            self._stream.height, self._stream.width = pixels.shape[:2]
        self._last = pixels
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
        self._container.mux(self._stream.encode(frame))

    def finish(self) -> bytes:
        assert self._last is not None
        for _ in range(round(self._rate) - 1):
            self.add(self._last)
        self._container.mux(self._stream.encode())
        self._container.close()
        return self._file.getvalue()
