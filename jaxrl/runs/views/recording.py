"""An episode to look at: a GIF, or Brax's HTML viewer."""

import contextlib
import dataclasses
import html
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.agents.base import Agent
from jaxrl.agents.state import AgentState
from jaxrl.core.errors import InputError
from jaxrl.core.protocols import Environment
from jaxrl.core.types import Key
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.host.normalizers import Statistics
from jaxrl.envs.registry import AnyEnv
from jaxrl.envs.wrappers import steps_per_action, unwrapped
from jaxrl.runs.storage.files import check_file, saving
from jaxrl.runs.views.html import data_url
from jaxrl.training.evaluate import record_episode
from jaxrl.training.host.evaluate import film_on_host

_MAX_STEPS = 2000
# Browsers play frames shorter than this ten times slower.
_SHORTEST_FRAME_SECONDS = 0.02
_DEFAULT_STEP_SECONDS = 0.04


@dataclasses.dataclass(frozen=True)
class Recording:
    """One episode, which shows itself in a notebook.

    Attributes:
        content: That of its file.
        suffix: That of its file, ".gif" or ".html".
        steps: How many it shows: the whole episode, up to 2,000.
        episode_return: Over those steps.
    """

    content: bytes = dataclasses.field(repr=False)
    suffix: str
    steps: int
    episode_return: float

    def save(self, path: str | Path) -> None:
        """Writes the file."""
        _check_path(path, self.suffix)
        with saving(path) as file:
            file.write(self.content)

    def _repr_html_(self) -> str:
        if self.suffix == ".gif":
            return f'<img alt="an episode" src="{data_url("image/gif", self.content)}">'
        page = html.escape(self.content.decode())
        return f'<iframe srcdoc="{page}" style="width: 100%; height: 480px; border: 0"></iframe>'


def record(
    agent: Agent[Any],
    state: AgentState,
    env: AnyEnv,
    key: Key,
    env_statistics: Sequence[Statistics],
    *,
    explore: bool,
    path: str | Path | None,
) -> Recording:
    """Plays one episode, and saves it if a path is given."""
    if isinstance(env, HostEnv):
        _check_path(path, ".gif")
        env = env.for_evaluation(1, env_statistics)
        recording = _record_on_host(agent, state, env, key, explore)
    else:
        inner = unwrapped(env)
        if not (hasattr(inner, "viewer") or hasattr(inner, "render")):
            raise InputError(
                f"to be drawn, {type(inner).__name__} needs a method render(state, params)"
            )
        _check_path(path, ".html" if hasattr(inner, "viewer") else ".gif")
        recording = _record_compiled(agent, state, env, key, explore)
    if path is not None:
        recording.save(path)
    return recording


def _record_compiled(
    agent: Agent[Any], state: AgentState, env: Environment, key: Key, explore: bool
) -> Recording:
    inner: Any = unwrapped(env)
    states, total = record_episode(agent, state, env, key, explore=explore, limit=_MAX_STEPS)
    if hasattr(inner, "viewer"):
        page = inner.viewer(states, steps_per_action(env))
        return Recording(page.encode(), ".html", len(states) - 1, total)
    film = _Film(f"{type(inner).__name__}.", getattr(inner, "dt", None), steps_per_action(env))
    # The end is what tells a success from a failure, so it is always shown.
    for shown in [*states[: -1 : film.stride], states[-1]]:
        film.add(inner.render(shown, env.params))
    return Recording(film.gif(), ".gif", len(states) - 1, total)


def _record_on_host(
    agent: Agent[Any], state: AgentState, env: HostEnv, key: Key, explore: bool
) -> Recording:
    film, steps, total = _Film("the environment's ", env.dt, 1), 0, 0.0
    shots = film_on_host(
        agent, state, env, key, explore=explore, limit=_MAX_STEPS, stride=film.stride
    )
    with contextlib.closing(shots):
        for pixels, steps, total in shots:  # noqa: B007 - The last of them count.
            film.add(pixels)
    return Recording(film.gif(), ".gif", steps, total)


class _Film:
    """Frames for a GIF that plays at the true speed, from every `stride`-th step."""

    def __init__(self, source: str, dt: float | None, steps_per_action: int) -> None:
        self._source, self._seconds = source, (dt or _DEFAULT_STEP_SECONDS) * steps_per_action
        self.stride = math.ceil(_SHORTEST_FRAME_SECONDS / self._seconds)
        self._frames: list[Any] = []

    def add(self, picture: Any) -> None:
        from PIL import Image

        pixels = np.asarray(picture)
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
            raise InputError(
                f"{self._source}render must return a [height, width, 3] uint8 image, "
                f"not {pixels.dtype}{list(pixels.shape)}"
            )
        self._frames.append(Image.fromarray(pixels).quantize(method=Image.Quantize.FASTOCTREE))

    def gif(self) -> bytes:
        """The last frame is held for a second."""
        (first, *rest), file = self._frames, io.BytesIO()
        durations = [1000 * self._seconds * self.stride] * len(rest) + [1000]
        first.save(file, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
        return file.getvalue()


def _check_path(path: str | Path | None, suffix: str) -> None:
    if path is not None and check_file(path).suffix.lower() != suffix:
        raise InputError(f"this environment is recorded as {suffix}, so {path} must end in that")
