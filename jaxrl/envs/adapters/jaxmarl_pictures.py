"""Pictures of JaxMARL's tasks, each family of which has a viewer of its own."""

import contextlib
import functools
import io
from collections.abc import Callable
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.types import PyTree
from jaxrl.envs.tasks.canvas import figure_pixels


def renderer_of(env: Any) -> Callable[[Any, PyTree], np.ndarray] | None:
    """The `render` for a `MultiAgentEnv`, if JaxMARL can draw it."""
    package = type(env).__module__.removeprefix("jaxmarl.environments.").partition(".")[0]
    # JaxMARL's picture of the push task fails on its colours.
    if package not in _PICTURES or "Push" in env.name:
        return None
    return functools.partial(_PICTURES[package], env)


def _draw_particles(env: Any, state: Any, params: PyTree) -> np.ndarray:
    with contextlib.redirect_stdout(io.StringIO()):
        viewer = import_module("jaxmarl.environments.mpe.mpe_visualizer").MPEVisualizer(
            env, [state]
        )
    return figure_pixels(viewer.fig)


def _draw_kitchen(env: Any, state: Any, params: PyTree) -> np.ndarray:
    margin = env.agent_view_size - 2
    grid = np.asarray(state.maze_map[margin:-margin, margin:-margin])
    viewer = import_module("jaxmarl.viz.overcooked_visualizer").OvercookedVisualizer
    draw = viewer._render_grid  # noqa: SLF001
    return np.asarray(draw(grid, agent_dir_idx=state.agent_dir_idx, agent_inv=state.agent_inv))


def _draw_second_kitchen(env: Any, state: Any, params: PyTree) -> np.ndarray:
    viewer = import_module("jaxmarl.viz.overcooked_v2_visualizer").OvercookedV2Visualizer()
    return np.asarray(viewer.render_sequence(jax.tree.map(lambda x: x[None], state))[0])


def _draw_on_axes(env: Any, state: Any, params: PyTree) -> np.ndarray:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(5, 5))
    state = jax.tree.map(jnp.asarray, state)
    if hasattr(env, "num_allies"):
        idle = dict.fromkeys(getattr(env, "all_agents", env.agents), 0)
        env.init_render(axes, (None, getattr(state, "state", state), idle), 0, 0)
    else:
        env.init_render(axes, state, lidar=False)
    return figure_pixels(figure)


# By the package of JaxMARL's that a task is from.
_PICTURES = {
    "mpe": _draw_particles,
    "overcooked": _draw_kitchen,
    "overcooked_v2": _draw_second_kitchen,
    "smax": _draw_on_axes,
    "jaxnav": _draw_on_axes,
}
