"""Records an episode as an MP4, a GIF, or a page for Brax's HTML viewer."""

import contextlib
import dataclasses
import html
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from jaxrl._platform.files import check_file, saving
from jaxrl.agents.base import Agent
from jaxrl.agents.state import AgentState
from jaxrl.analysis.html import data_url
from jaxrl.analysis.video.film import Film
from jaxrl.analysis.video.simulator import Moment, draw_episode, make_episode, step_seconds
from jaxrl.analysis.video.viewer import viewer_page
from jaxrl.core.errors import InputError
from jaxrl.core.protocols import Environment
from jaxrl.core.types import Key
from jaxrl.core.values import read_value
from jaxrl.envs.adapters.brax_family import physics_of
from jaxrl.envs.families import AnyEnv
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.host.normalizers import Statistics
from jaxrl.envs.rendering.opengl import Renderer
from jaxrl.envs.rendering.scene import Scene
from jaxrl.envs.wrappers import steps_per_action, unwrapped, unwrapped_state
from jaxrl.training.episode import record_episode
from jaxrl.training.host.evaluate import film_on_host

Format = Literal["mp4", "gif", "html"]
_MAX_STEPS = 2000
# A simulator's frames take long to draw.
_SIMULATOR_FRAME_SECONDS = 0.04


@dataclasses.dataclass(frozen=True)
class Recording:
    """A recorded episode, which displays in a notebook.

    Attributes:
        content: The file's bytes.
        suffix: The file's suffix: ".mp4", ".gif" or ".html".
        steps: The number of steps shown: the whole episode, up to 2,000.
        episode_return: The return over those steps.
    """

    content: bytes = dataclasses.field(repr=False)
    suffix: str
    steps: int
    episode_return: float

    def save(self, path: str | Path) -> None:
        """Writes the file."""
        if check_file(path).suffix.lower() != self.suffix:
            raise InputError(
                f"the episode is recorded as {self.suffix}, so {path} must end in that"
            )
        with saving(path) as file:
            file.write(self.content)

    def _repr_html_(self) -> str:
        if self.suffix == ".gif":
            return f'<img alt="an episode" src="{data_url("image/gif", self.content)}">'
        if self.suffix == ".mp4":
            source = data_url("video/mp4", self.content)
            return f'<video controls autoplay loop muted src="{source}"></video>'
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
    format: Format | None,
) -> Recording:
    """Plays one episode, and saves it if a path is given."""
    suffix = _choose_suffix(env, path, format)
    if isinstance(env, HostEnv):
        env = env.for_evaluation(1, env_statistics)
        recording = _record_on_host(agent, state, env, key, explore, suffix)
    elif hasattr(env, "render"):
        recording = _record_compiled(agent, state, env, key, explore, suffix)
    elif suffix == ".html":
        recording = _record_page(agent, state, env, key, explore)
    else:
        recording = _record_simulator(agent, state, env, key, explore, suffix)
    if path is not None:
        recording.save(path)
    return recording


def _choose_suffix(env: AnyEnv, path: str | Path | None, format: Format | None) -> str:
    suffixes = [".gif", ".mp4"]
    if not (isinstance(env, HostEnv) or hasattr(env, "render")):
        physics = physics_of(env)
        if physics is None:
            name = type(unwrapped(env)).__name__
            raise InputError(f"to be drawn, {name} needs a method render(state, params)")
        physics.model()
        suffixes.insert(0, ".html")
    suffix = suffixes[0] if path is None else check_file(path).suffix.lower()
    if format is not None:
        asked = "." + read_value("format", format, Format)
        if path is not None and asked != suffix:
            raise InputError(f"the format is {format}, so {path} must end in {asked}")
        suffix = asked
    if suffix not in suffixes:
        raise InputError(
            f"this environment is recorded as {' or '.join(suffixes)}, not as {path or format}"
        )
    return suffix


def _record_compiled(
    agent: Agent[Any], state: AgentState, env: Any, key: Key, explore: bool, suffix: str
) -> Recording:
    states, total = record_episode(agent, state, env, key, explore=explore, limit=_MAX_STEPS)
    dt = getattr(env, "dt", None)
    film = Film(f"{type(unwrapped(env)).__name__}.", dt, steps_per_action(env), suffix)
    for shown in _shown(states, film.stride):
        film.add(env.render(shown, env.params))
    return Recording(film.finish(), suffix, len(states) - 1, total)


def _record_page(
    agent: Agent[Any], state: AgentState, env: Environment, key: Key, explore: bool
) -> Recording:
    moments, total = _play(agent, state, env, key, explore)
    seconds = step_seconds(env, moments[0]) * steps_per_action(env)
    page = viewer_page(Scene(make_episode(env, moments)), seconds)
    return Recording(page.encode(), ".html", len(moments) - 1, total)


def _record_simulator(
    agent: Agent[Any], state: AgentState, env: Environment, key: Key, explore: bool, suffix: str
) -> Recording:
    with contextlib.closing(Renderer()) as renderer:
        moments, total = _play(agent, state, env, key, explore)
        dt = step_seconds(env, moments[0])
        film = Film("", dt, steps_per_action(env), suffix, _SIMULATOR_FRAME_SECONDS)
        for picture in draw_episode(make_episode(env, _shown(moments, film.stride)), renderer):
            film.add(picture)
    return Recording(film.finish(), suffix, len(moments) - 1, total)


def _play(
    agent: Agent[Any], state: AgentState, env: Environment, key: Key, explore: bool
) -> tuple[list[Moment], float]:
    """Plays one episode, and returns its unwrapped states with their parameters, and its return."""
    states, total = record_episode(agent, state, env, key, explore=explore, limit=_MAX_STEPS)
    return [unwrapped_state(env, each, env.params) for each in states], total


def _shown(moments: list[Any], stride: int) -> list[Any]:
    """Every `stride`-th state, and always the last, which tells a success from a failure."""
    return [*moments[:-1:stride], moments[-1]]


def _record_on_host(
    agent: Agent[Any], state: AgentState, env: HostEnv, key: Key, explore: bool, suffix: str
) -> Recording:
    film, steps, total = Film("the environment's ", env.dt, 1, suffix), 0, 0.0
    shots = film_on_host(
        agent, state, env, key, explore=explore, limit=_MAX_STEPS, stride=film.stride
    )
    with contextlib.closing(shots):
        for pixels, steps, total in shots:  # noqa: B007 - Their last values are returned.
            film.add(pixels)
    return Recording(film.finish(), suffix, steps, total)
