"""Options of DDPG, TD3 and SAC that only `Driving-v0` has a use for."""

from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrl.core.errors import InputError
from jaxrl.core.settings import Settings, static, traced
from jaxrl.core.values import FRACTION, NON_NEGATIVE, POSITIVE, SIZE_OR_ZERO, or_default
from jaxrl.ops import replicas
from jaxrl.ops.schedules import linear_decay

_BY_DIMENSION = ("cosine_amplitude", "cosine_period", "cosine_offset", "cosine_floor")


class DrivingCritic(Settings):
    """Where the default critic takes the action."""

    critic_action_layers: Literal["first", "all"] = static(
        "first", "Which of the critic's dense layers take the action as an input."
    )
    critic_unsigned_actions: tuple[int, ...] = static(
        (),
        "Action dimensions whose absolute value the critic's last layer takes, with "
        "`critic_action_layers=all`.",
        SIZE_OR_ZERO,
    )


class DrivingActor(Settings):
    """A penalty on a saturated tanh, and a cosine on early actions that gets a car moving."""

    saturation_penalty: float | None = traced(
        None,
        "Weight in the actor's loss of how far its outputs exceed ±1 before the tanh.",
        NON_NEGATIVE,
    )
    cosine_amplitude: tuple[float, ...] | None = static(
        None, "Amplitude of a cosine added to early actions; one for all dimensions, or one each."
    )
    cosine_period: tuple[float, ...] = static(
        (100.0,), "Period of the exploration cosine, in one environment's steps.", POSITIVE
    )
    cosine_offset: tuple[float, ...] = static((0.0,), "Constant added to the exploration cosine.")
    cosine_floor: tuple[float, ...] = static(
        (0.1,), "Lower bound of the factor by which the exploration cosine decays.", FRACTION
    )
    cosine_steps: float | None = traced(
        None, "Step at which the exploration cosine ends. Default: `warmup_steps`.", NON_NEGATIVE
    )
    cosine_decay_steps: float | None = traced(
        None,
        "Step at which the exploration cosine would decay to 0. Default: twice `cosine_steps`.",
        POSITIVE,
    )


SETTINGS = *DrivingCritic.names(), *DrivingActor.names()


def with_action_layers(settings: DrivingCritic, critic: nn.Module) -> nn.Module:
    """The default critic, with the action where the settings put it."""
    return critic.clone(
        repeats_further=settings.critic_action_layers == "all",
        unsigned=settings.critic_unsigned_actions,
    )


def check_unsigned_actions(settings: DrivingCritic, size: int) -> None:
    """Refuses dimensions that actions of this size lack."""
    if max(settings.critic_unsigned_actions, default=0) >= size:
        raise InputError(
            f"critic_unsigned_actions counts from 0, and actions have {size} "
            f"dimension(s), so it cannot be {settings.critic_unsigned_actions}"
        )


def check_cosine(settings: DrivingActor, size: int) -> None:
    """Refuses a cosine for actions of another size."""
    for name in _BY_DIMENSION:
        given = getattr(settings, name)
        if given is not None and len(given) not in (1, size):
            raise InputError(
                f"{name} takes one number, or one for each of the action's {size} "
                f"dimension(s), not {len(given)}"
            )


def saturation(pre_tanh: jax.Array) -> jax.Array:
    """The mean of max(|z| - 1, 0)^2 in each `[batch, size]` row: 0 for actions within ±0.76."""
    return jnp.mean(jax.nn.relu(jnp.abs(pre_tanh) - 1) ** 2, axis=1)


def cosine(settings: DrivingActor, num_envs: int, step: ArrayLike, warmup_steps: int) -> jax.Array:
    """The `[env, size]` term m * (offset + amplitude * cos(2 pi t / period)) on early actions.

    m = max(floor, 1 - step / cosine_decay_steps). In a single environment t is the step. Several
    count their own steps, and are spread evenly over the longest period.
    """
    amplitude, period, offset, floor = (
        np.array([getattr(settings, name)], np.float32) for name in _BY_DIMENSION
    )
    step = jnp.float32(step)
    end = or_default(settings.cosine_steps, float(warmup_steps))
    places = jnp.arange(num_envs) + replicas.index() * num_envs
    time = step + period.max() * places[:, None].astype(jnp.float32)
    time /= num_envs * replicas.count()
    decay_steps: Any = or_default(settings.cosine_decay_steps, jnp.maximum(2 * end, 1))
    factor = linear_decay(step, 1 / decay_steps, floor)
    wave = offset + amplitude * jnp.cos(2 * np.pi * time / period)
    return jnp.where(step < end, factor * wave, 0)
