"""Draws a scene with NumPy, which needs no display, OpenGL or driver.

Points are homogeneous: `(x, y, w)` is at the pixel `(x / w, y / w)`, and `w` is its depth. Testing
pixels against the planes through the eye and a triangle's edges needs no clipping, even where the
triangle reaches behind the eye.
"""

import functools
from typing import NamedTuple

import numpy as np

from jaxrl.envs.rendering.camera import HEIGHT, WIDTH, ZOOM
from jaxrl.envs.rendering.scene import SHADOW_ALPHA, SUN, Item, Scene

_FOCAL_LENGTH = HEIGHT / 2 / ZOOM
# A surface's brightness is the sum of these, the last two times the cosine to their light.
_AMBIENT, _SUNLIGHT, _HEADLIGHT = 0.45, 0.45, 0.3
_IN_SHADOW = 0.6
_SKY = np.array([0.87, 0.92, 0.97])
# The side of the floor's texture, and the number of its blur levels from sharp to hazy.
_TEXELS, _LEVELS = 128, 24
# The depths at which the haze begins and hides the floor, in distances of the camera's target.
_CLEAR, _HIDDEN = 1.2, 10


class _Fragments(NamedTuple):
    """The pixels that faces cover, in the order of the faces.

    Attributes:
        faces: For each fragment, the index of its face.
        pixels: For each fragment, the index of its pixel in the flat picture.
        values: The `[attribute, fragment]` interpolated corner attributes, divided by depth.
    """

    faces: np.ndarray
    pixels: np.ndarray
    values: np.ndarray


class Rasterizer:
    """Draws solids in their colours, lit by the sun, with shadows and a texture on the floor."""

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        right, up, forward = scene.view.axes
        self._forward = forward
        self._projection = np.stack(
            [
                _FOCAL_LENGTH * right + (WIDTH - 1) / 2 * forward,
                -_FOCAL_LENGTH * up + (HEIGHT - 1) / 2 * forward,
                forward,
            ]
        )
        self._lights = np.stack([_SUNLIGHT * SUN, -_HEADLIGHT * forward])
        self._floor = scene.floor and _Floor(scene, scene.floor, self._projection, self._lights)
        # A fixed camera sees one background throughout.
        self._background = functools.lru_cache(1)(self._draw_background)

    def draw(self, frame: int) -> np.ndarray:
        """The `[height, width, 3]` uint8 picture of a frame."""
        from PIL import Image

        scene = self._scene
        scene.update(frame)
        eye = scene.view.targets[frame] - scene.view.distance * self._forward
        image, nearness = (each.copy() for each in self._background(tuple(eye)))
        floor = scene.floor and ("geom", scene.floor.id)
        items = [item for item in scene.items() if (item.role, item.id) != floor]
        if items:
            self._draw_items(items, eye, image, nearness)
        # Pillow drops the fourth byte several times as fast as NumPy.
        pixels = Image.frombuffer("RGBX", (WIDTH, HEIGHT), image).tobytes("raw", "RGB")
        return np.frombuffer(pixels, np.uint8).reshape(HEIGHT, WIDTH, 3)

    def _draw_background(self, eye: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The flat background image of packed colours, and each pixel's inverse depth."""
        image = np.full((HEIGHT, WIDTH), _packed(_SKY[None]))
        nearness = np.zeros((HEIGHT, WIDTH), np.float32)
        if self._floor:
            self._floor.draw(np.array(eye), image, nearness)
        return image.ravel(), nearness.ravel()

    def _draw_items(
        self, items: list[Item], eye: np.ndarray, image: np.ndarray, nearness: np.ndarray
    ) -> None:
        # Glass is blended in last, from far to near.
        glass = [item for item in items if item.rgba[3] < 1]
        glass.sort(key=lambda item: -np.linalg.norm(item.place - eye))
        opaque = [item for item in items if item.rgba[3] >= 1]
        items = opaque + glass
        points, faces, brightness, owners = self._triangles(items, eye)
        colours = np.array([self._scene.colour(item) for item in items], np.float32).clip(0, 1)

        if self._floor:
            casts = np.array([x.rgba[3] >= SHADOW_ALPHA and x.kind != "plane" for x in items])
            casting = faces.compress(casts[owners], axis=1)
            self._floor.cast_shadows(points, casting, eye, image, nearness)
        fragments = _rasterize(_times(self._projection, points), faces, brightness)
        near, lit = fragments.values
        owners = owners[fragments.faces]
        starts = np.searchsorted(owners, np.arange(len(opaque), len(items) + 1))

        def shade(chosen: np.ndarray) -> np.ndarray:
            shares = lit[chosen] / near[chosen]
            return np.asarray(colours[:, :3].take(owners[chosen], axis=0) * shares[:, None])

        pixels = fragments.pixels[: starts[0]]
        np.maximum.at(nearness, pixels, near[: starts[0]])
        seen = np.flatnonzero(near[: starts[0]] == nearness[pixels])
        image[pixels[seen]] = _packed(shade(seen))
        for start, end, alpha in zip(starts, starts[1:], colours[len(opaque) :, 3], strict=False):
            seen = start + np.flatnonzero(near[start:end] >= nearness[fragments.pixels[start:end]])
            pixels = fragments.pixels[seen]
            image[pixels] = _packed(alpha * shade(seen) + (1 - alpha) * _unpacked(image[pixels]))

    def _triangles(self, items: list[Item], eye: np.ndarray) -> tuple[np.ndarray, ...]:
        """`[3, vertex]` points from the eye, `[corner, face]` indices and brightness, owners."""
        points, faces, cosines = [], [], []
        first = 0
        for item in items:
            shape = self._scene.shape(item)
            points.append(_times(item.rotation, shape.vertices.T) + (item.place - eye)[:, None])
            faces.append(shape.faces.T + first)
            cosines.append(_times(self._lights @ item.rotation, shape.normals.T))
            first += len(shape.vertices)
        brightness = _brightness(np.concatenate(cosines, axis=2))
        owners = np.repeat(np.arange(len(items)), [each.shape[1] for each in faces])
        return np.concatenate(points, axis=1), np.concatenate(faces, axis=1), brightness, owners


class _Floor:
    """A level plane, which fills most of a picture. It needs no triangles: a row has one depth."""

    def __init__(
        self, scene: Scene, plane: Item, projection: np.ndarray, lights: np.ndarray
    ) -> None:
        self._plane, self._projection = plane, projection
        self._distance = scene.view.distance
        pixels = np.stack(
            [*np.meshgrid(np.arange(WIDTH), np.arange(HEIGHT)), np.ones((HEIGHT, WIDTH))]
        )
        rays = _times(plane.rotation.T @ np.linalg.inv(projection), pixels)
        self._horizon = int(np.argmax(rays[2, :, 0] < -1e-3))
        self._descents = -rays[2, self._horizon :, :1]
        # Where each ray meets the plane, for an eye at the height 1 above its origin.
        self._hits = (rays[:2, self._horizon :] / self._descents).astype(np.float32)

        self._texels_per_metre = np.zeros(2)
        texture = scene.texture(plane)
        if texture is None:
            texture = np.full((1, 1, 3), 255, np.uint8)
        else:
            repeats = scene.model.mat_texrepeat[plane.material]
            is_uniform = scene.model.mat_texuniform[plane.material]
            spans = [1 if is_uniform else side or 1 for side in plane.size[:2]]
            self._texels_per_metre = _TEXELS * repeats / spans * (0.5, -0.5)
        self._levels = self._make_levels(texture, plane.rgba[:3] * _brightness(lights[:, 2]))

    def draw(self, eye: np.ndarray, image: np.ndarray, nearness: np.ndarray) -> None:
        """Fills the `[height, width]` pixels that see the floor."""
        *place, height = ((eye - self._plane.place) @ self._plane.rotation).tolist()
        # From far above, the floor is lost in the haze.
        if not 0 < height < _HIDDEN * self._distance:
            return
        depths = height / self._descents
        levels = np.interp(depths / self._distance, (_CLEAR, _HIDDEN), (0.5, _LEVELS - 1))
        texels = levels.astype(np.int32) * _TEXELS**2
        is_inside: np.ndarray | bool = True
        for axis, stride in enumerate((1, _TEXELS)):
            hits, scale = self._hits[axis], float(self._texels_per_metre[axis])
            # The large offset makes all coordinates positive, so that the cast rounds them down.
            start = (place[axis] * scale - _TEXELS / 2) % _TEXELS + 2**10 * _TEXELS
            along = (hits * (height * scale) + start).astype(np.int32)
            along &= _TEXELS - 1
            along *= stride
            texels = texels + along
            if side := self._plane.size[axis]:
                is_inside &= hits > (-side - place[axis]) / height
                is_inside &= hits < (side - place[axis]) / height
        np.copyto(image[self._horizon :], self._levels.take(texels), where=is_inside)
        np.copyto(nearness[self._horizon :], (1 / depths).astype(np.float32), where=is_inside)

    def cast_shadows(
        self,
        points: np.ndarray,
        faces: np.ndarray,
        eye: np.ndarray,
        image: np.ndarray,
        nearness: np.ndarray,
    ) -> None:
        """Draws the faces' shadows on the flat background image. Points are relative to the eye."""
        heights = np.maximum(points[2] + (eye[2] - self._plane.place[2]), 0)
        shadows = points - heights * (SUN / SUN[2])[:, None]
        pixels = _rasterize(_times(self._projection, shadows), faces).pixels
        pixels = pixels[nearness[pixels] > 0]
        darker = image[pixels].view(np.uint8) * np.float32(_IN_SHADOW)
        image[pixels] = darker.astype(np.uint8).view(np.uint32)

    def _make_levels(self, texture: np.ndarray, tint: np.ndarray) -> np.ndarray:
        """Copies of the texture for growing depths: blurred against flicker, and faded to sky."""
        from PIL import Image

        resized = Image.fromarray(np.array(texture)).resize((_TEXELS,) * 2, Image.Resampling.BOX)
        spectrum = np.fft.rfft2(np.asarray(resized) / 255 * tint, axes=(0, 1))
        frequencies = np.hypot(np.fft.fftfreq(_TEXELS)[:, None], np.fft.rfftfreq(_TEXELS))
        levels = []
        for haze in np.linspace(0, 1, _LEVELS):
            depth = _CLEAR + haze * (_HIDDEN - _CLEAR)
            # A pixel covers more of the floor at a greater distance and a shallower angle.
            metres = self._distance * depth**1.5 / _FOCAL_LENGTH
            blur = np.exp(-((3 * metres * self._texels_per_metre[0] * frequencies) ** 2))
            colours = np.fft.irfft2(spectrum * blur[..., None], axes=(0, 1)).reshape(-1, 3)
            levels.append(_packed(colours + haze * (_SKY - colours)))
        return np.concatenate(levels)


def _rasterize(
    points: np.ndarray, faces: np.ndarray, brightness: np.ndarray | None = None
) -> _Fragments:
    """The fragments of the front-facing triangles, given `[(x, y, w), vertex]` points.

    With `[corner, face]` brightness, their values are 1 and the brightness, divided by depth.
    """
    kept, top, heights = _find_rows(points, faces)
    corners = points.take(faces.take(kept, axis=1), axis=1)
    # The edge opposite each corner, as `[corner, face]` coefficients of `a x + b y + c >= 0`.
    x1, y1, w1 = corners[:, [1, 2, 0]]
    x2, y2, w2 = corners[:, [2, 0, 1]]
    a, b, c = y2 * w1 - y1 * w2, w2 * x1 - w1 * x2, x2 * y1 - x1 * y2
    volumes = a[0] * corners[0, 0] + b[0] * corners[1, 0] + c[0] * corners[2, 0]

    spans, rows = _ranges(top, np.where(volumes > 0, heights, 0))
    slopes = a.take(spans, axis=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        crossings = -(b.take(spans, axis=1) * rows + c.take(spans, axis=1)) / slopes
    # A level edge gives an infinity of the right sign, or along its own row NaN, which is ignored.
    is_right = np.signbit(slopes)
    left = np.fmax.reduce(np.where(is_right, 0, crossings), initial=0).clip(max=WIDTH)
    right = np.fmin.reduce(np.where(is_right, crossings, WIDTH), initial=WIDTH - 1).clip(min=-1)
    left = np.ceil(left).astype(int)
    widths = np.maximum(np.floor(right).astype(int) + 1 - left, 0)
    in_span, columns = _ranges(left, widths)
    pixels = (rows * WIDTH).take(in_span) + columns
    if brightness is None:
        return _Fragments(np.empty(0, int), pixels, np.empty((0, len(pixels))))

    attributes = np.stack([np.ones_like(a), brightness.take(kept, axis=1)])
    attributes /= np.where(volumes > 0, volumes, 1)
    per_x, per_y, offsets = ((attributes * x).sum(axis=1).take(spans, axis=1) for x in (a, b, c))
    values = per_x.take(in_span, axis=1) * columns + (per_y * rows + offsets).take(in_span, axis=1)
    return _Fragments(kept.take(spans).take(in_span), pixels, values.astype(np.float32))


def _find_rows(points: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The indices of the faces that may be seen, their first rows, and their numbers of rows."""
    # A corner behind the eye becomes NaN, so that its face may cover any row.
    on_screen = points[:2] / np.where(points[2] > 0, points[2], np.nan)
    (x0, x1, x2), y = on_screen.take(faces, axis=1)
    top = np.ceil(np.fmax(y.min(axis=0), 0))
    heights = np.floor(np.fmin(y.max(axis=0), HEIGHT - 1)) + 1 - top
    looks_away = (x1 - x0) * (y[2] - y[0]) >= (x2 - x0) * (y[1] - y[0])
    is_behind = np.isnan(y).all(axis=0)
    kept = np.flatnonzero((heights > 0) & ~looks_away & ~is_behind)
    return kept, top[kept].astype(int), heights[kept].astype(int)


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenates integer ranges, and returns each element's range index and its value."""
    owners = np.repeat(np.arange(len(starts)), lengths)
    return owners, np.arange(len(owners)) + (starts + lengths - lengths.cumsum()).take(owners)


def _times(matrix: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    # Not `@`, whose BLAS threads would spin on the cores that encode the video.
    return np.asarray(np.einsum("ij,j...->i...", matrix, vectors))


def _brightness(cosines: np.ndarray) -> np.ndarray:
    """The brightness of points, given their `[light, ...]` weighted cosines."""
    sun, head = np.maximum(cosines, 0)
    return np.asarray(_AMBIENT + sun + head)


def _packed(colours: np.ndarray) -> np.ndarray:
    """Packs each of `[pixel, 3]` colours between 0 and 1 into one uint32."""
    channels = np.zeros((len(colours), 4), np.uint8)
    channels[:, :3] = (255 * colours + 0.5).clip(0, 255)
    return channels.view(np.uint32)[:, 0]


def _unpacked(pixels: np.ndarray) -> np.ndarray:
    return pixels.view(np.uint8).reshape(-1, 4)[:, :3] / np.float32(255)
