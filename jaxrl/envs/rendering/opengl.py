"""MuJoCo's OpenGL renderer, run in a subprocess. This module is also the subprocess's program.

MuJoCo chooses its OpenGL backend once, when it is imported, and a driver that fails may abort its
process. A fresh subprocess shields the caller from both.
"""

import contextlib
import ctypes.util
import functools
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from jaxrl._platform.quiet import log_mujoco_warnings
from jaxrl.envs.rendering.camera import HEIGHT, WIDTH
from jaxrl.envs.rendering.episode import Episode
from jaxrl.envs.rendering.scene import SHADOW_ALPHA, SUN, Scene

BACKEND = "MUJOCO_GL"
# Values of `MUJOCO_GL` that name no backend.
_OFF = ("disable", "disabled", "off", "false", "0")
_ANY = ("enable", "enabled", "on", "true", "1", "")
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_READY = b"ready"
# On a CPU, blending two mipmap levels takes a sixth of a frame's time.
_FOR_MESA = {"LP_PERF": "no_mip_linear"}


class Renderer:
    """A rendering subprocess, started early to be ready when the episode ends. Must be closed."""

    def __init__(self) -> None:
        self._backends = _backends_to_try()
        self._process: subprocess.Popen[bytes] | None = None
        self._start()

    @functools.cached_property
    def backend(self) -> str | None:
        """The first value of `MUJOCO_GL` under which MuJoCo draws a test picture, or None."""
        while self._backends and self._read(len(_READY)) != _READY:
            self.close()
            del self._backends[0]
            self._start()
        return self._backends[0] if self._backends else None

    def draw(self, episode: Episode) -> Iterator[np.ndarray]:
        """Yields an episode's `[height, width, 3]` uint8 frames, until the subprocess ends."""
        if self.backend is None:
            return
        assert self._process is not None
        assert self._process.stdin is not None
        with contextlib.suppress(OSError), self._process.stdin as requests:
            pickle.dump(episode, requests)
        size = HEIGHT * WIDTH * 3
        for _ in episode.poses:
            if len(pixels := self._read(size)) < size:
                return
            yield np.frombuffer(pixels, np.uint8).reshape(HEIGHT, WIDTH, 3)

    def close(self) -> None:
        """Kills the subprocess."""
        if self._process is not None:
            with contextlib.suppress(OSError), self._process:
                self._process.kill()
            self._process = None

    def _start(self) -> None:
        if not self._backends:
            return
        # A subprocess that cannot start counts as a failed backend.
        with contextlib.suppress(OSError):
            # A new process session sends Ctrl-C only to the caller, which then kills the child.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=_FOR_MESA | os.environ | {BACKEND: self._backends[0]},
                start_new_session=True,
            )

    def _read(self, size: int) -> bytes:
        if self._process is None:
            return b""
        assert self._process.stdout is not None
        return self._process.stdout.read(size)


def named_backend() -> str | None:
    """The backend that the user has named in `MUJOCO_GL`, if any."""
    named = os.environ.get(BACKEND, "").lower().strip()
    return None if named in _OFF + _ANY else named


def has_screen() -> bool:
    """Whether a display is available for opening a window."""
    return sys.platform != "linux" or bool({"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys())


def _backends_to_try() -> list[str]:
    if os.environ.get(BACKEND, "").lower().strip() in _OFF:
        return []
    if named := named_backend():
        return [named]
    libraries = ("EGL", "OSMesa") if sys.platform == "linux" else ()
    installed = [name.lower() for name in libraries if ctypes.util.find_library(name)]
    # GLFW draws in a hidden window. On macOS, MuJoCo maps "glfw" to CGL, which needs no window.
    return installed + (["glfw"] if has_screen() else [])


def serve() -> None:
    """The subprocess: signals that OpenGL works, then reads an episode and writes its frames."""
    replies = os.fdopen(os.dup(1), "wb")
    # Drivers print to standard output, which would corrupt the replies.
    os.dup2(2, 1)
    import mujoco

    log_mujoco_warnings()
    context = mujoco.GLContext(WIDTH, HEIGHT)
    context.make_current()
    empty = Episode(mujoco.MjModel.from_xml_string("<mujoco/>"), [{}])
    list(_draw(Scene(empty)))

    def reply(content: bytes) -> None:
        replies.write(content)
        replies.flush()

    # The next picture is drawn while the caller reads the last.
    with ThreadPoolExecutor(1) as writer:
        written = writer.submit(reply, _READY)
        for pixels in _draw(Scene(pickle.load(sys.stdin.buffer))):
            written.result()
            written = writer.submit(reply, pixels)


def _draw(scene: Scene) -> Iterator[bytes]:
    import mujoco

    _set_quality(scene)
    context = mujoco.MjrContext(scene.model, mujoco.mjtFontScale.mjFONTSCALE_50)
    mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, context)
    viewport = mujoco.MjrRect(0, 0, WIDTH, HEIGHT)
    pixels = np.empty((HEIGHT, WIDTH, 3), np.uint8)
    for frame in range(len(scene)):
        scene.update(frame)
        _set_lights(scene, frame)
        mujoco.mjr_render(viewport, scene.mjv_scene, context)
        mujoco.mjr_readPixels(pixels, None, viewport, context)
        yield pixels[::-1].tobytes()
    context.free()


def _set_quality(scene: Scene) -> None:
    """Lowers the quality, since MuJoCo's default takes a CPU ten times as long per frame."""
    import mujoco

    model, vis = scene.model, scene.model.vis
    vis.global_.offwidth, vis.global_.offheight = WIDTH, HEIGHT
    vis.quality.offsamples = 0
    vis.quality.numslices, vis.quality.numstacks, vis.quality.numquads = 14, 8, 1
    scene.mjv_scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
    # A small shadow map is quick, but leaves specks around it unless the light comes from overhead.
    is_directional = model.light_type == int(mujoco.mjtLightType.mjLIGHT_DIRECTIONAL)
    is_overhead = is_directional & (model.light_dir[:, 2] < -0.999)
    is_small = model.nlight > 0 and is_overhead.all()
    vis.quality.shadowsize, reach = (256, 1.5) if is_small else (1024, 4.5)
    vis.map.shadowclip = reach * scene.view.radius / model.stat.extent


def _set_lights(scene: Scene, frame: int) -> None:
    """Adds a sun if there is no light, and keeps the shadows near the target and off glass."""
    import mujoco

    mjv_scene = scene.mjv_scene
    directional = int(mujoco.mjtLightType.mjLIGHT_DIRECTIONAL)
    if not scene.model.nlight:
        sun: Any = mjv_scene.lights[mjv_scene.nlight]
        sun.type, sun.castshadow = directional, True
        sun.dir, sun.diffuse, sun.ambient = -SUN, [0.6] * 3, [0.15] * 3
        mjv_scene.nlight += 1
    for light in mjv_scene.lights[: mjv_scene.nlight]:
        if light.type == directional and not light.headlight:
            light.pos = scene.view.targets[frame] - scene.view.distance * light.dir
    for geom in mjv_scene.geoms[: mjv_scene.ngeom]:
        if geom.rgba[3] < SHADOW_ALPHA:
            # Decorations cast no shadow, which would blacken all that lies behind glass.
            geom.category = mujoco.mjtCatBit.mjCAT_DECOR
