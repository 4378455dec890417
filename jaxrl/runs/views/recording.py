"""An episode to look at: a GIF, or Brax's HTML viewer."""

import dataclasses
import html
import io
import math
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.agents.base import Agent, AgentState
from jaxrl.core.errors import InputError
from jaxrl.core.protocols import Environment
from jaxrl.core.types import Key, PyTree
from jaxrl.core.values import read_path
from jaxrl.envs.brax import BraxEnv
from jaxrl.envs.wrappers import steps_per_action, unwrapped
from jaxrl.runs.views.page import data_url
from jaxrl.training.evaluation import record_episode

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
        path = read_path(path)
        _check_suffix(path, self.suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.content)

    def _repr_html_(self) -> str:
        if self.suffix == ".gif":
            return f'<img alt="an episode" src="{data_url("image/gif", self.content)}">'
        page = html.escape(self.content.decode())
        return f'<iframe srcdoc="{page}" style="width: 100%; height: 480px; border: 0"></iframe>'


def record(
    agent: Agent[Any],
    state: AgentState,
    env: Environment,
    key: Key,
    *,
    sample: bool,
    path: str | Path | None,
) -> Recording:
    """Plays one episode, and saves it if a path is given."""
    inner = unwrapped(env)
    if not (isinstance(inner, BraxEnv) or hasattr(inner, "render")):
        raise InputError(
            f"to be drawn, {type(inner).__name__} needs a method render(state, params)"
        )
    suffix = ".html" if isinstance(inner, BraxEnv) else ".gif"
    if path is not None:
        _check_suffix(Path(path), suffix)
    states, total = record_episode(agent, state, env, key, sample=sample, limit=_MAX_STEPS)
    if isinstance(inner, BraxEnv):
        content = inner.viewer(states, steps_per_action(env)).encode()
    else:
        content = _gif(inner, states, env.params, steps_per_action(env))
    recording = Recording(content, suffix, len(states) - 1, total)
    if path is not None:
        recording.save(path)
    return recording


def _gif(env: Any, states: list[PyTree], params: PyTree, steps_per_state: int) -> bytes:
    from PIL import Image

    seconds = getattr(env, "dt", _DEFAULT_STEP_SECONDS) * steps_per_state
    stride = math.ceil(_SHORTEST_FRAME_SECONDS / seconds)

    def frame(state: PyTree) -> Image.Image:
        pixels = np.asarray(env.render(state, params))
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
            raise InputError(
                f"{type(env).__name__}.render must return a [height, width, 3] uint8 image, "
                f"not {pixels.dtype}{list(pixels.shape)}"
            )
        return Image.fromarray(pixels).quantize(method=Image.Quantize.FASTOCTREE)

    # The end is what tells a success from a failure, so it is always shown, and held.
    first, *rest = map(frame, [*states[:-1:stride], states[-1]])
    durations = [1000 * seconds * stride] * len(rest) + [1000]
    file = io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
    return file.getvalue()


def _check_suffix(path: Path, suffix: str) -> None:
    if path.suffix.lower() != suffix:
        raise InputError(f"this environment is recorded as {suffix}, so {path} must end in that")
