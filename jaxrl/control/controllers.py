"""Controllers: functions in JAX from one `[state]` vector to the plant's `[input]` vector."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxrl.core.errors import InputError
from jaxrl.core.functions import traced_shape
from jaxrl.core.spaces import Box
from jaxrl.core.values import NON_NEGATIVE, read_amplitudes, read_value
from jaxrl.envs.tasks.plants.built_in import make_plant
from jaxrl.envs.tasks.plants.plant import Plant
from jaxrl.export.dense import DenseController
from jaxrl.export.policies import env_action, single_policy
from jaxrl.runs.policy import Policy
from jaxrl.runs.run import Run

Controller = Callable[[jax.Array], jax.Array]


def as_controller(plant: Plant, source: Any, name: str = "the controller") -> Controller:
    """Makes a controller of a run, a policy or a function, and checks it. It does not clip."""
    if isinstance(source, Run | Policy):
        policy = single_policy(source)
        seen, acts = policy.state.spec.observation_space, policy.state.spec.action_space
        if not (
            isinstance(seen, Box) and seen.shape == plant.starts.shape and isinstance(acts, Box)
        ):
            raise InputError(
                f"{name} maps {seen} to {acts}, but {plant.name} has {plant.starts.size} state(s) "
                f"and {plant.inputs.size} continuous input(s)"
            )
        source = functools.partial(env_action, policy)
    shape = traced_shape(name, source, plant.starts.low)
    if shape != plant.inputs.shape and (shape, plant.inputs.size) != ((), 1):
        raise InputError(f"{name} must give {plant.inputs.size} input(s), not the shape {shape}")
    return lambda state: jnp.asarray(source(state), jnp.float32).reshape(plant.inputs.shape)


def linear(gain: ArrayLike) -> DenseController:
    """The controller u = gain @ state, from `[input, state]`, or `[state]` for one input."""
    kernel = np.atleast_2d(gain).T
    return DenseController([kernel], [np.zeros(kernel.shape[-1])], "Affine")


def polynomial(terms: Mapping[tuple[int, ...], ArrayLike]) -> Controller:
    """The sum of monomials. `{(1, 0): 2, (1, 2): -1}` is u = 2 x - x y².

    Args:
        terms: Maps a tuple of exponents, one per state, to a scalar or an `[input]` vector.
    """
    if not (isinstance(terms, Mapping) and terms):
        raise InputError(
            "polynomial takes coefficients by exponents, as in {(1, 0): 2, (1, 2): -1}"
        )
    exponents = [read_value("an exponent", each, tuple[int, ...], NON_NEGATIVE) for each in terms]
    coefficients = [np.atleast_1d(np.asarray(each, np.float32)) for each in terms.values()]

    def controller(state: Any) -> jax.Array:
        state, total = jnp.asarray(state, jnp.float32), jnp.zeros(1, jnp.float32)
        for powers, coefficient in zip(exponents, coefficients, strict=True):
            if state.shape != (len(powers),):
                raise InputError(
                    f"the exponents {powers} do not fit a state of shape {state.shape}"
                )
            total += coefficient * jnp.stack([*map(pow, state, powers)]).prod()
        return total

    return controller


def lqr(
    plant: str | Plant, state_cost: ArrayLike | None = None, input_cost: ArrayLike | None = None
) -> DenseController:
    """The discrete linear-quadratic regulator of the plant, linearised at the origin.

    Args:
        plant: A plant whose origin is an equilibrium under zero input.
        state_cost: Q, or its diagonal. Default: by Bryson's rule, 1 / the square of each state's
            largest safe value, or of its largest initial value where it is unbounded.
        input_cost: R, or its diagonal. Default: by Bryson's rule, from the input bounds.
    """
    import scipy.linalg

    plant = make_plant(plant)
    origin = np.zeros_like(plant.starts.low), np.zeros_like(plant.inputs.low)

    def step(state: jax.Array, input_: jax.Array) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return jnp.asarray(plant.dynamics(state, input_), jnp.float32)

    rest, jacobians = jax.jit(lambda *at: (step(*at), jax.jacrev(step, (0, 1))(*at)))(*origin)
    if not np.allclose(rest, 0, atol=1e-6):
        raise InputError(f"lqr needs an equilibrium at the origin, but the plant moves to {rest}")
    safe, starts = _extent(plant.spec.observation_space), _extent(plant.starts)
    q = _cost("state_cost", state_cost, np.where(np.isfinite(safe), safe, starts))
    r = _cost("input_cost", input_cost, _extent(plant.inputs))
    a, b = (np.asarray(jacobian, float) for jacobian in jacobians)
    try:
        cost_to_go = scipy.linalg.solve_discrete_are(a, b, q, r)
    except ValueError as error:
        raise InputError(f"lqr cannot stabilise the linearised {plant.name}: {error}") from error
    return linear(-np.linalg.solve(r + b.T @ cost_to_go @ b, b.T @ cost_to_go @ a))


def _extent(box: Any) -> np.ndarray:
    return np.asarray(np.maximum(-box.low, box.high), float)


def _cost(name: str, given: ArrayLike | None, extent: np.ndarray) -> np.ndarray:
    if given is None:
        return np.diag(np.where(extent > 0, extent, 1) ** -2.0)
    if np.shape(given) == extent.shape * 2:
        return np.asarray(given, float)
    return np.diag(read_amplitudes(name, given, len(extent)).astype(float))
