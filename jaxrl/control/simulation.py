"""Runs a plant in closed loop."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxrl._platform.keys import fused
from jaxrl.control.controllers import Controller, as_controller
from jaxrl.core.errors import InputError
from jaxrl.core.types import Key
from jaxrl.core.values import SEED, read_value
from jaxrl.envs.tasks.plants.built_in import make_plant
from jaxrl.envs.tasks.plants.plant import Plant
from jaxrl.training.footprint import check_bytes_fit

# Maps a state and a key to the controller's observation.
Sensor = Callable[[jax.Array, Key], jax.Array]


class Episode(NamedTuple):
    """One episode: `[step + 1, state]` states, `[step, input]` inputs, the least safety margin."""

    states: jax.Array
    inputs: jax.Array
    margin: jax.Array


@dataclasses.dataclass(frozen=True)
class Trajectories:
    """Episodes of a plant. After leaving the safe set, the state is frozen and the input is 0.

    Attributes:
        states: `[episode, step + 1, state]`.
        inputs: `[episode, step, input]`, clipped to the input bounds.
        is_safe: `[episode]`, whether the state stays safe for the whole horizon.
    """

    states: np.ndarray
    inputs: np.ndarray
    is_safe: np.ndarray


def play_episode(
    plant: Plant, controller: Controller, start: jax.Array, key: Key | None, sensor: Sensor | None
) -> Episode:
    """Plays one episode. Without a key, there is no disturbance and no sensor error."""

    def step(so_far: tuple[jax.Array, jax.Array], time: jax.Array) -> tuple[Any, Any]:
        (state, margin), seen, plant_key = so_far, so_far[0], None
        if key is not None:
            plant_key, sensor_key = jax.random.split(jax.random.fold_in(fused(key), time))
            seen = sensor(state, sensor_key) if sensor else state
        input_, is_safe = plant.clip(controller(seen)), margin >= 0
        state = jnp.where(is_safe, plant.advance(state, input_, plant_key), state)
        margin = jnp.minimum(margin, plant.margin(state))
        return (state, margin), (state, jnp.where(is_safe, input_, 0))

    # The margin of a safe initial state is left out: it would pull a search to the boundary for
    # nothing.
    margin = jnp.where((at_start := plant.margin(start)) < 0, at_start, jnp.inf)
    times = jnp.arange(plant.horizon)
    # An accelerator's default keeps three digits, and exported controllers compute in float32.
    with jax.default_matmul_precision("highest"):
        (_, margin), (states, inputs) = jax.lax.scan(step, (start, margin), times)
    return Episode(jnp.concatenate([start[None], states]), inputs, margin)


def check_paths_fit(plant: Plant, episodes: int, remedy: str) -> None:
    """Raises if the episodes' float32 states and inputs would not fit in memory."""
    needed = 4 * episodes * plant.horizon * (plant.starts.size + plant.inputs.size)
    check_bytes_fit(f"{episodes:,} episodes of {plant.horizon:,} steps", needed, remedy)


def draw_episodes(plant: Plant, key: Key, count: int) -> tuple[jax.Array, Key]:
    """`[count, state]` initial states and a key per episode. A larger count extends a smaller."""
    keys = jax.vmap(lambda index: jax.random.split(jax.random.fold_in(key, index)))(
        jnp.arange(count)
    )
    return jax.vmap(plant.draw_start)(keys[:, 0]), keys[:, 1]


def simulate(
    plant: str | Plant, controller: Any, starts: ArrayLike, *, seed: int | None = 0
) -> Trajectories:
    """Runs a controller from `[episode, state]` initial states.

    Args:
        plant: A `Plant` or a built-in's name.
        controller: A run, a policy, or a function in JAX from a state to an input.
        starts: The initial states. A single `[state]` vector gives one episode.
        seed: Seed of the disturbance. `None` turns the disturbance off.
    """
    plant, starts = make_plant(plant), np.atleast_2d(np.asarray(starts, np.float32))
    if starts.shape[1:] != plant.starts.shape:
        raise InputError(f"starts must be [episode, {plant.starts.size}], not {list(starts.shape)}")
    check_paths_fit(plant, len(starts), "give fewer starts, or a shorter horizon")
    seed = read_value("seed", seed, int | None, SEED)
    keys = None if seed is None else jax.random.split(jax.random.key(seed), len(starts))
    run = functools.partial(play_episode, plant, as_controller(plant, controller), sensor=None)
    return as_trajectories(jax.jit(jax.vmap(run))(starts, keys))


def as_trajectories(paths: Episode) -> Trajectories:
    """Converts a batched `Episode` to `Trajectories`."""
    states, inputs, margin = map(np.array, paths)
    return Trajectories(states, inputs, margin >= 0)
