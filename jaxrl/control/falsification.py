"""Searches for initial states from which a controller leaves the safe set."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._platform.keys import fused
from jaxrl.control.controllers import as_controller
from jaxrl.control.simulation import check_paths_fit, draw_episodes, play_episode
from jaxrl.core.types import Key
from jaxrl.core.values import SEED, SIZE, read_value
from jaxrl.envs.tasks.plants.built_in import make_plant
from jaxrl.envs.tasks.plants.plant import Plant
from jaxrl.training.footprint import check_bytes_fit

# Standard deviation of a move in the first and last round, relative to the width of `starts`.
_MOVES = (0.25, 0.002)


def falsify(
    plant: str | Plant, controller: Any, *, climbers: int = 500, rounds: int = 30, seed: int = 0
) -> np.ndarray:
    """Searches for `[found, state]` initial states from which the undisturbed plant is unsafe.

    Each hill climber samples an initial state, and tries ever smaller random moves. It keeps those
    that bring its episode no farther from the boundary of the safe set, until it crosses. Finding
    none proves nothing.

    Args:
        plant: A `Plant` or a built-in's name.
        controller: A run, a policy, or a function in JAX from a state to an input.
        climbers: Number of hill climbers, and so the most states that can be found.
        rounds: Number of moves that each climber tries.
        seed: Seed of the initial states and the moves.

    Returns:
        Distinct initial states, which `simulate(..., seed=None)` reproduces. Those deepest inside
        `plant.starts` come first, since one on its boundary may be unsafe under any controller.
    """
    plant = make_plant(plant)
    function, low, high = as_controller(plant, controller), plant.starts.low, plant.starts.high
    climbers = read_value("climbers", climbers, int, SIZE)
    rounds = read_value("rounds", rounds, int, SIZE)
    # All float32 moves are drawn at once.
    needed = 4 * climbers * (rounds + 1) * len(low)
    check_bytes_fit("the search", needed, "lower climbers or rounds")
    check_paths_fit(plant, 1, "shorten the horizon")
    # The first round only evaluates the initial samples.
    moves = np.r_[0, np.geomspace(*_MOVES, rounds)]

    def climb(start: jax.Array, key: Key) -> Any:
        def try_move(best: Any, move: jax.Array) -> tuple[Any, None]:
            start, margin = best
            moved = jnp.clip(start + move, low, high)
            new = play_episode(plant, function, moved, None, None).margin
            keeps = (margin >= 0) & (new <= margin) & (plant.margin(moved) >= 0)
            return (jnp.where(keeps, moved, start), jnp.where(keeps, new, margin)), None

        noise = jax.random.normal(fused(key), (len(moves), len(low)), jnp.float32)
        return jax.lax.scan(
            try_move, (start, jnp.inf), noise * np.outer(moves, high - low).astype(np.float32)
        )[0]

    search = jax.jit(lambda key: jax.vmap(climb)(*draw_episodes(plant, key, climbers)))
    starts, margins = jax.device_get(search(jax.random.key(read_value("seed", seed, int, SEED))))
    found: np.ndarray = np.unique(starts[margins < 0], axis=0)
    depth = np.minimum(found - low, high - found) / np.where(high > low, high - low, np.inf)
    return found[np.argsort(-np.where(high > low, depth, 1).min(axis=1), kind="stable")]
