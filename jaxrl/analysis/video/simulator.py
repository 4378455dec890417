"""Records an episode of Brax or Playground, in the model that the episode was simulated with."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxrl.core.protocols import Environment
from jaxrl.core.types import PyTree
from jaxrl.envs.adapters.brax_family import physics_of
from jaxrl.envs.rendering.episode import Episode, Goal, simulated_model
from jaxrl.envs.rendering.opengl import BACKEND, Renderer, named_backend
from jaxrl.envs.rendering.rasterizer import Rasterizer
from jaxrl.envs.rendering.scene import Scene
from jaxrl.envs.tasks.brax_goals import BraxTask
from jaxrl.envs.wrappers import unwrapped

# A state and its parameters, as the environment inside all wrappers gets them.
Moment = tuple[PyTree, PyTree]


def make_episode(env: Environment, moments: Sequence[Moment]) -> Episode:
    """An episode with a frame for each moment."""
    first, params = moments[0]
    inner: Any = unwrapped(env)
    physics = physics_of(env)
    assert physics is not None
    system, mj_model, _ = physics.model()
    model = simulated_model(mj_model, system, _model_fields(env, first))
    poses = [{name: np.asarray(x) for name, x in inner.pose(state).items()} for state, _ in moments]
    if isinstance(inner, BraxTask):
        return Episode(model, poses, Goal(np.asarray(first.goal), float(params.tolerance)))
    return Episode(model, poses)


def step_seconds(env: Environment, moment: Moment) -> float:
    """The duration of a step in seconds, at the episode's own physics time step."""
    physics = physics_of(env)
    assert physics is not None
    nominal = physics.model()[0].opt.timestep
    return physics.dt * float(_model_fields(env, moment[0]).get("opt.timestep", nominal) / nominal)


def draw_episode(episode: Episode, renderer: Renderer) -> Iterator[np.ndarray]:
    """Yields an image per frame: from MuJoCo's renderer, and from NumPy once that fails."""
    drawn = 0
    for picture in renderer.draw(episode):
        drawn += 1
        yield picture
    if drawn == len(episode.poses):
        return
    if backend := renderer.backend or named_backend():
        message = f"MuJoCo's renderer failed under {BACKEND}={backend}, so NumPy draws the video"
        warnings.warn(message, stacklevel=1)
    yield from map(Rasterizer(Scene(episode)).draw, range(drawn, len(episode.poses)))


def _model_fields(env: Environment, state: PyTree) -> dict[str, Any]:
    world = state.world if isinstance(unwrapped(env), BraxTask) else state
    return dict(world.info.get("model_fields", {}))
