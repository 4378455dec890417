"""Encodes frames as a GIF or an MP4."""

import io
import math
from concurrent.futures import Future, ThreadPoolExecutor, wait
from fractions import Fraction
from typing import Any

import numpy as np

from jaxrl.core.errors import InputError

# Browsers play a GIF's frames ten times slower if they are shorter than this.
_SHORTEST_FRAME_SECONDS = 0.02
_DEFAULT_STEP_SECONDS = 0.04


class Film:
    """A real-time video, from a frame of every `stride`-th step. The last frame is held for 1 s.

    Args:
        source: The prefix of `render` in error messages, which names its owner.
        dt: The duration of a step in seconds, or None if it is unknown.
        steps_per_action: The number of steps between two frames at a stride of 1.
        suffix: ".gif" or ".mp4".
        shortest: The minimum duration of a frame, in seconds.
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
        """Appends a `[height, width, 3]` uint8 frame."""
        pixels = np.asarray(picture)
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
            raise InputError(
                f"{self._source}render must return a [height, width, 3] uint8 image, "
                f"not {pixels.dtype}{list(pixels.shape)}"
            )
        self._encoder.add(pixels)

    def finish(self) -> bytes:
        """Finishes encoding, and returns the file's bytes."""
        return self._encoder.finish()


class _Gif:
    def __init__(self, frame_seconds: float) -> None:
        self._seconds = frame_seconds
        self._frames: list[Future[Any]] = []
        self._quantizer = ThreadPoolExecutor(1)

    def add(self, pixels: np.ndarray) -> None:
        from PIL import Image

        # One frame is quantised in the background while the next is drawn.
        wait(self._frames[-1:])
        quantize = Image.fromarray(pixels).quantize
        self._frames.append(self._quantizer.submit(quantize, method=Image.Quantize.FASTOCTREE))

    def finish(self) -> bytes:
        self._quantizer.shutdown()
        first, *rest = (frame.result() for frame in self._frames)
        # GIF counts in hundredths of a second. Rounding each duration would accumulate error.
        starts = np.round(100 * self._seconds * np.arange(len(self._frames))).astype(int)
        durations = [*(10 * np.diff(starts)).tolist(), 1000]
        file = io.BytesIO()
        # Optimising the palettes takes as long as the encoding, and saves a few percent.
        first.save(
            file,
            "GIF",
            save_all=True,
            append_images=rest,
            duration=durations,
            loop=0,
            optimize=False,
        )
        return file.getvalue()


class _Mp4:
    """H.264 in YUV 4:2:0, which every browser plays."""

    def __init__(self, frame_seconds: float) -> None:
        import av

        self._rate = 1 / Fraction(frame_seconds).limit_denominator(1000)
        self._file = io.BytesIO()
        self._container = av.open(self._file, "w", format="mp4")
        # The defaults take several times as long, for a smaller file.
        options = {"preset": "ultrafast", "crf": "27"}
        self._stream = self._container.add_stream("h264", self._rate, options)
        # With frame threading, the encoder works while the next frame is drawn.
        self._stream.codec_context.thread_type = "FRAME"
        self._stream.codec_context.pix_fmt = "yuv420p"
        self._last: np.ndarray | None = None

    def add(self, pixels: np.ndarray) -> None:
        import av

        # YUV 4:2:0 needs an even height and width.
        padding = [(0, side % 2) for side in pixels.shape[:2]]
        if np.any(padding):
            pixels = np.pad(pixels, [*padding, (0, 0)], "edge")
        if self._last is None:
            codec = self._stream.codec_context
            codec.height, codec.width = pixels.shape[:2]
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
