"""Measures a controller's safety rate, energy and Lipschitz bound."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxrl.control.controllers import Controller, as_controller
from jaxrl.control.simulation import (
    Episode,
    Trajectories,
    as_trajectories,
    check_paths_fit,
    draw_episodes,
    play_episode,
)
from jaxrl.core.errors import InputError
from jaxrl.core.types import Key
from jaxrl.core.values import SEED, SIZE, read_amplitudes, read_value
from jaxrl.envs.tasks.plants.built_in import make_plant
from jaxrl.envs.tasks.plants.plant import Plant
from jaxrl.export.dense import DenseController
from jaxrl.export.layers import as_dense
from jaxrl.ops.trees import take

CONDITIONS = ("clean", "noise", "attack")
# Fraction of the sensor error: too small to change the gradient, but well above float32 rounding.
_PROBE = 0.1


@dataclasses.dataclass(frozen=True)
class Assessment:
    """A controller's metrics. The dicts are keyed by condition: "clean", "noise" and "attack".

    Attributes:
        safe_rate: The fraction of episodes that stay safe for the whole horizon.
        energy: The summed 1-norms of the inputs, averaged over safe episodes. NaN if none is safe.
        lipschitz: Upper bound on a dense controller's Lipschitz constant, with its output scaled to
            [-1, 1]. `None` for other controllers.
        trajectories: The episodes.
    """

    safe_rate: dict[str, float]
    energy: dict[str, float]
    lipschitz: float | None
    trajectories: dict[str, Trajectories] = dataclasses.field(repr=False)


def assess(
    plant: str | Plant,
    controller: Any,
    *,
    episodes: int = 500,
    sensor_error: ArrayLike | None = None,
    seed: int = 0,
) -> Assessment:
    """Runs a controller clean, under uniform sensor noise, and under a gradient-sign attack.

    All conditions run in one compiled call. Only the controller's observation is perturbed.

    Args:
        plant: A `Plant` or a built-in's name.
        controller: A run, a policy, or a function in JAX from a state to an input.
        episodes: Number of episodes per condition.
        sensor_error: The largest error of each state. Default: the plant's.
        seed: Seed of the initial states and disturbances, which all controllers and conditions
            share.
    """
    plant, episodes = make_plant(plant), read_value("episodes", episodes, int, SIZE)
    check_paths_fit(plant, len(CONDITIONS) * episodes, "lower episodes")
    given = plant.sensor_error if sensor_error is None else sensor_error
    error = read_amplitudes("sensor_error", given, plant.starts.size)
    function = as_controller(plant, controller)

    def run(condition: jax.Array, start: jax.Array, key: Key) -> Episode:
        def sensor(state: jax.Array, key: Key) -> jax.Array:
            noise = error * jax.random.uniform(key, state.shape, jnp.float32, -1, 1)
            attack = error * attack_direction(function, state, _PROBE * noise)
            return state + jax.lax.select_n(condition, jnp.zeros_like(noise), noise, attack)

        return play_episode(plant, function, start, key, sensor)

    @jax.jit
    def run_all(key: Key) -> Any:
        each = jax.vmap(jax.vmap(run, (None, 0, 0)), (0, None, None))
        return each(jnp.arange(len(CONDITIONS)), *draw_episodes(plant, key, episodes))

    paths = jax.device_get(run_all(jax.random.key(read_value("seed", seed, int, SEED))))
    results = {name: as_trajectories(take(paths, index)) for index, name in enumerate(CONDITIONS)}
    return Assessment(
        safe_rate={name: float(each.is_safe.mean()) for name, each in results.items()},
        energy={name: _energy(each) for name, each in results.items()},
        lipschitz=_lipschitz(plant, controller),
        trajectories=results,
    )


def attack_direction(controller: Controller, state: jax.Array, offset: jax.Array) -> jax.Array:
    """The signs of the error that changes the input most (Goodfellow et al. 2015).

    The change has zero gradient at the state itself, so the gradient is taken at a small offset.
    Where it is zero there too, the offset's signs are used, or saturation would be a defence.
    """
    seen, pull_back = jax.vjp(controller, state + offset)
    (gradient,) = pull_back(seen - controller(state))
    return jnp.sign(jnp.where(jnp.abs(gradient) > 0, gradient, offset))


def _energy(episodes: Trajectories) -> float:
    totals = np.abs(episodes.inputs[episodes.is_safe]).sum(axis=(1, 2), dtype=float)
    return float(totals.mean()) if len(totals) else math.nan


def _lipschitz(plant: Plant, controller: Any) -> float | None:
    try:
        dense = as_dense(controller)
    except InputError:
        return None
    half_range = (plant.inputs.high - plant.inputs.low).astype(float) / 2
    if dense.activations[-1] != "Affine":
        return dense.lipschitz() / float(half_range.min())
    kernels = [*dense.kernels[:-1], dense.kernels[-1] / half_range]
    return DenseController(kernels, dense.biases, dense.activations, 0, dense.scale).lipschitz()
