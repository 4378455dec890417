"""The plants of Cocktail (Wang et al. 2021, arXiv:2103.05046), with its experts' rewards."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core.errors import refuse_unknown
from jaxrl.envs.tasks.classic import CartPoleParams, cart_pole_step
from jaxrl.envs.tasks.plants.plant import Plant, Reward

_PERIOD = 0.05
_CART_FORCE = 30.0


def van_der_pol(state: jax.Array, input_: jax.Array) -> jax.Array:
    """An Euler step of the forced oscillator."""
    x1, x2 = state
    return state + _PERIOD * jnp.stack([x2, (1 - x1**2) * x2 - x1 + input_[0]])


def poly3d(state: jax.Array, input_: jax.Array, *, reduced: bool) -> jax.Array:
    """The exact step of dx = y + z²/2, dy = z, dz = u. `reduced` omits x + h·y from the next x."""
    (x, y, z), u, h = state, input_[0], _PERIOD
    rest = z * h**2 / 2 + u * h**3 / 6 + (z**2 * h + z * u * h**2 + u**2 * h**3 / 3) / 2
    return jnp.stack([rest if reduced else x + h * y + rest, y + h * z + u * h**2 / 2, z + h * u])


def cart_pole(state: jax.Array, input_: jax.Array) -> jax.Array:
    """CartPole-v1's step. The input is a fraction of a force of 30 N."""
    return cart_pole_step(state, _CART_FORCE * input_[0], CartPoleParams())


def _experts_reward(staying: float, weight: float) -> Reward:
    costs = {"state_cost": 1 / weight, "input_cost": weight, "change_cost": weight}
    return Reward(staying=staying, leaving=-50, **costs)


_POLY3D = functools.partial(
    Plant,
    safe=([-0.5] * 3, [0.5] * 3),
    inputs=(-10, 10),
    sensor_error=0.04,
    reward=_experts_reward(5, 0.4),
    state_names="xyz",
)
_CART_LIMITS = (2.4, math.inf, math.radians(12), math.inf)

PLANTS: dict[str, Callable[..., Plant]] = {
    "vanderpol": functools.partial(
        Plant,
        van_der_pol,
        safe=([-2, -2], [2, 2]),
        inputs=(-20, 20),
        horizon=100,
        disturbance=(0, 0.05),
        sensor_error=0.3,
        reward=_experts_reward(10, 0.3),
    ),
    "poly3d": functools.partial(_POLY3D, functools.partial(poly3d, reduced=False)),
    "poly3d-reduced": functools.partial(_POLY3D, functools.partial(poly3d, reduced=True)),
    "cartpole": functools.partial(
        Plant,
        cart_pole,
        safe=([-limit for limit in _CART_LIMITS], _CART_LIMITS),
        inputs=(-1, 1),
        starts=(-0.2, 0.2),
        sensor_error=(0.24, 0, 0.02, 0),
        reward=Reward(leaving=1),
        state_names=("position", "velocity", "angle", "angular velocity"),
    ),
}


def make_plant(plant: str | Plant) -> Plant:
    """Builds "vanderpol", "poly3d", "poly3d-reduced" or "cartpole". A `Plant` passes through."""
    if isinstance(plant, Plant):
        return plant
    name = plant.removeprefix("plant:") if isinstance(plant, str) else type(plant).__name__
    refuse_unknown("plant", [name], PLANTS)
    return PLANTS[name](name=name)


def names() -> list[str]:
    """The names in the family `plant:`."""
    return list(PLANTS)


def settings(name: str) -> list[str]:
    """The names of the reward's weights, which all plants have."""
    return Reward.names()


def make(name: str, given: dict[str, Any]) -> Plant:
    """Builds a plant with some of its reward's weights changed."""
    return make_plant(name).with_reward(**given)
