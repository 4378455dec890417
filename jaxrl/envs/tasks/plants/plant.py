"""A plant: a step function, a safe set and input bounds, which is also an environment."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxrl._platform.keys import fused
from jaxrl._platform.precision import at_full_precision
from jaxrl.core.errors import InputError
from jaxrl.core.functions import traced_shape
from jaxrl.core.protocols import Environment
from jaxrl.core.settings import Settings, traced
from jaxrl.core.signals import SUCCESS
from jaxrl.core.spaces import Box
from jaxrl.core.spec import EnvSpec
from jaxrl.core.types import Key, TimeStep
from jaxrl.core.values import NON_NEGATIVE, SIZE, read_amplitudes, read_value

Bounds = Box | tuple[ArrayLike, ArrayLike]

_USUAL_SENSOR_ERROR = 0.1


class Reward(Settings):
    """The reward is `staying` or `leaving`, minus the costs times 1-norms."""

    staying: float = traced(1.0, "Reward for a step that ends in the safe set.")
    leaving: float = traced(-20.0, "Reward for the step that leaves the safe set.")
    state_cost: float = traced(0.0, "Penalty weight of the next state's 1-norm.", NON_NEGATIVE)
    input_cost: float = traced(0.0, "Penalty weight of the input's 1-norm.", NON_NEGATIVE)
    change_cost: float = traced(
        0.0, "Penalty weight of the 1-norm of the input's change.", NON_NEGATIVE
    )


class PlantState(NamedTuple):
    """A plant's state as an environment."""

    state: jax.Array
    last_input: jax.Array


class Plant(Environment):
    """A discrete-time system that operates around the origin.

    As an environment, it observes the state, terminates on leaving the safe set, and counts an
    episode that never does as a success. Its `params` are its `Reward`.

    Args:
        dynamics: A JAX function from a `[state]` vector and an `[input]` vector to the next state.
        safe: The safe set, as `(low, high)`, which may be infinite. Or a function from a state to a
            flag or, better for `falsify`, to a margin that is negative outside.
        inputs: The `(low, high)` bounds to which inputs are clipped.
        starts: `(low, high)` of the uniform initial state distribution. Default: `safe`.
        horizon: The episode length in steps.
        disturbance: The amplitude of the uniform noise that each step adds to the state.
        sensor_error: The largest observation error in `assess`. Default: a tenth of the half-width
            of `starts`.
        reward: The reward's weights. Default: costs scaled to `starts` and `inputs`.
        name: The plant's name in tables and plots.
        state_names: The states' names in plots.
    """

    params: Reward

    def __init__(
        self,
        dynamics: Callable[[jax.Array, jax.Array], Any],
        safe: Bounds | Callable[[jax.Array], Any],
        inputs: Bounds,
        *,
        starts: Bounds | None = None,
        horizon: int = 200,
        disturbance: ArrayLike = 0.0,
        sensor_error: ArrayLike | None = None,
        reward: Reward | None = None,
        name: str = "plant",
        state_names: Sequence[str] | None = None,
    ) -> None:
        self.dynamics = at_full_precision(dynamics) if callable(dynamics) else dynamics
        self.name = name
        self.safe = safe if callable(safe) else _read_box("safe", safe)
        self.inputs = _finite("inputs", _read_box("inputs", inputs))
        self.starts = self._read_starts(starts)
        self.horizon: int = read_value("horizon", horizon, int, SIZE)
        size, half_width = self.starts.size, (self.starts.high - self.starts.low) / 2
        if sensor_error is None:
            sensor_error = _USUAL_SENSOR_ERROR * half_width
        self.disturbance = read_amplitudes("disturbance", disturbance, size)
        self.sensor_error = read_amplitudes("sensor_error", sensor_error, size)
        self.state_names = tuple(state_names or (f"x{index + 1}" for index in range(size)))
        if len(self.state_names) != size:
            raise InputError(f"state_names needs {size} names, not {len(self.state_names)}")
        self.params = read_value("reward", reward, Reward | None) or Reward(
            state_cost=0.5 / (_reach(self.starts) or 1), input_cost=0.25 / _reach(self.inputs)
        )
        states = self.safe if isinstance(self.safe, Box) else Box(-np.inf, np.inf, (size,))
        self.spec = EnvSpec(states, self.inputs, self.horizon)
        self._check_functions()

    def __repr__(self) -> str:
        return f"<Plant {self.name}: {self.starts.size} state(s), {self.inputs.size} input(s)>"

    def with_reward(self, **settings: Any) -> Self:
        """This plant with some settings of its `Reward` changed."""
        changed = copy.copy(self)
        changed.params = self.params.replace(**settings)
        return changed

    def with_horizon(self, horizon: int) -> Self:
        """This plant with another episode length. Short episodes cover more initial states."""
        changed = copy.copy(self)
        changed.horizon = read_value("horizon", horizon, int, SIZE)
        changed.spec = EnvSpec(self.spec.observation_space, self.inputs, changed.horizon)
        return changed

    def margin(self, state: jax.Array) -> jax.Array:
        """A state's safety margin: negative if unsafe; in a box, the scaled distance to a face."""
        if isinstance(self.safe, Box):
            width = self.starts.high - self.starts.low
            to_faces = jnp.minimum(state - self.safe.low, self.safe.high - state)
            margin = (to_faces / np.where(width > 0, width, 1)).min()
        else:
            margin = jnp.asarray(self.safe(state))
            margin = jnp.where(margin, 0.0, -1.0) if margin.dtype == bool else margin
        is_defined = jnp.isfinite(state).all() & ~jnp.isnan(margin)
        return jnp.where(is_defined, margin, -jnp.inf).astype(jnp.float32)

    def clip(self, input_: jax.Array) -> jax.Array:
        """Clips one `[input]` vector to the input bounds."""
        return jnp.clip(input_, self.inputs.low, self.inputs.high)

    def draw_start(self, key: Key) -> jax.Array:
        """Samples one initial `[state]` vector."""
        low, high = self.starts.low, self.starts.high
        return jax.random.uniform(fused(key), low.shape, jnp.float32, low, high)

    def advance(self, state: jax.Array, input_: jax.Array, key: Key | None) -> jax.Array:
        """The next state, under a clipped input. Without a key there is no disturbance."""
        following = jnp.asarray(self.dynamics(state, self.clip(input_)), jnp.float32)
        if key is None or not self.disturbance.any():
            return following
        noise = jax.random.uniform(fused(key), state.shape, jnp.float32, -1, 1)
        return following + jnp.asarray(self.disturbance) * noise

    def reset(self, key: Key, params: Reward) -> tuple[PlantState, jax.Array]:
        state = self.draw_start(key)
        return PlantState(state, jnp.zeros(self.inputs.size, jnp.float32)), state

    def step(
        self, state: PlantState, action: jax.Array, key: Key, params: Reward
    ) -> tuple[PlantState, TimeStep]:
        input_ = self.clip(action)
        following = self.advance(state.state, input_, key)
        is_safe = self.margin(following) >= 0
        reward = (
            jnp.where(is_safe, params.staying, params.leaving)
            - params.state_cost * jnp.abs(following).sum()
            - params.input_cost * jnp.abs(input_).sum()
            - params.change_cost * jnp.abs(input_ - state.last_input).sum()
        )
        outcome = TimeStep(following, reward, ~is_safe, info={SUCCESS: is_safe})
        return PlantState(following, input_), outcome

    def _read_starts(self, starts: Bounds | None) -> Box:
        if starts is None:
            if not isinstance(self.safe, Box) or not _is_finite(self.safe):
                raise InputError("the safe set is not a finite box, so give starts=(low, high)")
            return self.safe
        box = _finite("starts", _read_box("starts", starts))
        if not isinstance(self.safe, Box):
            return box
        if box.size not in (1, self.safe.size):
            raise InputError(f"safe bounds {self.safe.size} state(s), but starts {box.size}")
        if (box.low < self.safe.low).any() or (box.high > self.safe.high).any():
            raise InputError("starts must lie within the safe set")
        return Box(box.low, box.high, self.safe.shape)

    def _check_functions(self) -> None:
        if (self.inputs.low == self.inputs.high).any():
            raise InputError("each input's low must lie below its high")
        state, input_ = self.starts.low, self.inputs.low
        following = traced_shape("dynamics", self.dynamics, state, input_)
        if following != state.shape:
            raise InputError(
                f"dynamics must return a state of the shape {state.shape}, which the bounds "
                f"have, not {following}"
            )
        if callable(self.safe) and (shape := traced_shape("safe", self.safe, state)):
            raise InputError(f"safe must return one flag or margin, not the shape {shape}")


def _read_box(name: str, bounds: Any) -> Box:
    if hasattr(bounds, "low") and hasattr(bounds, "high"):
        bounds = bounds.low, bounds.high
    if not (isinstance(bounds, Sequence) and len(bounds) == 2):
        raise InputError(f"{name} must be a pair (low, high), not {bounds!r}")
    try:
        box = Box(np.atleast_1d(bounds[0]), np.atleast_1d(bounds[1]))
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if len(box.shape) != 1 or not box.size:
        raise InputError(f"{name} must bound a vector, not the shape {box.shape}")
    return box


def _is_finite(box: Box) -> bool:
    return bool(np.isfinite([box.low, box.high]).all())


def _finite(name: str, box: Box) -> Box:
    if not _is_finite(box):
        raise InputError(f"{name} needs finite bounds")
    return box


def _reach(box: Box) -> float:
    """The largest 1-norm of a point in the box."""
    return float(np.maximum(-box.low, box.high).sum())
