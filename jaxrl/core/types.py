"""The records that environments, memories and agents exchange."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

PyTree = Any
Key = jax.Array
Metrics = dict[str, jax.Array]
Record = TypeVar("Record", bound=tuple[Any, ...])

# A key of an update's metrics: `[..., batch]` errors, which go back to the memory.
TD_ERROR = "td_error"
# The entry of a choice's carry that is logged.
LEVEL = "level"
# Keys of a `Dict` observation: the allowed actions, and what only critics see.
ACTION_MASK, PRIVILEGED = "action_mask", "privileged_state"
# Where an observation that is no `Dict` goes when a mask joins it.
OBSERVATION = "observation"
# Keys of a goal environment's observation.
ACHIEVED_GOAL, DESIRED_GOAL = "achieved_goal", "desired_goal"


class TimeStep(NamedTuple):
    """What one step of one environment gives.

    With several agents, `obs` is a dict by agent; so are `reward` and `terminated`, unless all
    have the same. An agent that has terminated is gone until all have, or the episode is cut.

    Attributes:
        obs: The observation after the step.
        reward: A scalar.
        terminated: The episode reached a state that has no future, so nothing is bootstrapped.
        truncated: The episode was cut short. The loop applies `max_episode_steps` by itself.
        info: Scalars to log. `is_success` on an episode's last step gives the success rate.
    """

    obs: PyTree
    reward: PyTree
    terminated: PyTree = False
    truncated: ArrayLike = False
    info: Mapping[str, Any] = {}


class Transition(NamedTuple):
    """Collected experience. Every leaf starts with the axes `[time, env]`.

    With several agents, rewards end in the axis `[agent]`. The flags are the episode's, and the
    observations say which agents are left.

    Attributes:
        obs: The raw observation.
        action: The agent's action, in [-1, 1] or 0..n-1.
        reward: The raw reward.
        next_obs: The true next observation, from before any reset.
        terminated: Whether the episode ended for good.
        truncated: Whether the episode was cut short.
        valid: False for a transition to ignore, such as a step that gave NaN. It holds zeros.
        extras: What `act` returned beside the action.
        running_return: The episode's rewards so far, each discounted by its age. Only
            `normalize_reward` needs it.
        success: The step's `is_success`. Only a goal source needs it.
    """

    obs: PyTree
    action: PyTree
    reward: jax.Array
    next_obs: PyTree
    terminated: jax.Array
    truncated: jax.Array
    valid: jax.Array
    extras: PyTree = ()
    running_return: jax.Array | None = None
    success: jax.Array | None = None

    @property
    def signals(self) -> Mapping[str, jax.Array]:
        """By name, the step's signals that the agent `reads_signals`. They are not a field."""
        return {}

    def with_signals(self, signals: Mapping[str, jax.Array]) -> "Transition":
        """These transitions with `signals`, which then go wherever they do."""
        return with_signals(self, signals)


class Batch(NamedTuple):
    """What an off-policy agent learns from.

    Attributes:
        obs: `[batch, *obs_shape]`, raw; or a dict or tuple of such arrays.
        action: `[batch, action_size]` in [-1, 1], or `[batch]` in 0..n-1. For several agents, as
            `MultiAgentSpec.stack` gives them.
        reward: `[batch]`, or `[batch, agent]`.
        discount: `[batch]`, the factor on the next value: gamma ** n, or 0 after a termination.
        next_obs: Like `obs`.
    """

    obs: PyTree
    action: PyTree
    reward: jax.Array
    discount: jax.Array
    next_obs: PyTree

    @property
    def weight(self) -> jax.Array | None:
        """`None`. A prioritised replay buffer's batches have `[batch]` importance weights here."""
        return None

    @property
    def signals(self) -> Mapping[str, jax.Array]:
        """By name, the `[batch]` signals that the agent reads, summed over n steps like rewards."""
        return {}

    def with_signals(self, signals: Mapping[str, jax.Array]) -> "Batch":
        """This batch with `signals`, which then go wherever it does."""
        return with_signals(self, signals)


class EpisodeChoice(NamedTuple):
    """What `Agent.choose_episodes` gives. Every leaf starts with the axis `[env]`.

    Attributes:
        params: Values for some of the environment's `params`, by their names as settings.
        goal: Goals for the environment's `set_goal`.
        carry: Anything to keep until the episode ends, such as its level. In a dict, the entry
            `level` is logged as `episode_level`.
    """

    params: Mapping[str, jax.Array] = {}
    goal: jax.Array | None = None
    carry: PyTree = ()


class EpisodeResult(NamedTuple):
    """How each environment's last episode went, in `[env]` arrays.

    Attributes:
        episode_return: The sum of its rewards.
        length: The episode's steps.
        success: The last step's `is_success`, if the environment reports any.
        signals: Each signal's sum, by name.
        choice: The `EpisodeChoice` that it was played under, without the goal.
    """

    episode_return: jax.Array
    length: jax.Array
    success: jax.Array | None
    signals: Mapping[str, jax.Array]
    choice: EpisodeChoice


def with_signals(record: Record, signals: Mapping[str, jax.Array]) -> Record:
    """A named tuple with an attribute `signals`. A further field would break its unpacking."""
    if not signals:
        return record
    extended: Record = _carrying_signals(getattr(record, "_plain", type(record)))(*record)
    vars(extended)["signals"] = dict(signals)
    return extended


@functools.cache
def _carrying_signals(plain: Any) -> Any:
    """A subclass of a named tuple, whose `signals` are leaves too and survive `_replace`."""

    def replace(record: Any, **changes: Any) -> Any:
        return with_signals(plain(*record)._replace(**changes), record.signals)

    def flatten(record: Any) -> tuple[list[Any], None]:
        parts = record._asdict() | {"signals": record.signals}
        return [(jax.tree_util.GetAttrKey(name), part) for name, part in parts.items()], None

    def unflatten(_: None, parts: Any) -> Any:
        *fields, signals = parts
        record = kind(*fields)
        record.signals = signals
        return record

    kind = type(plain.__name__, (plain,), {"_plain": plain, "signals": None, "_replace": replace})
    jax.tree_util.register_pytree_with_keys(kind, flatten, unflatten)
    return kind


def has_row_errors(metrics: Metrics) -> bool:
    """Whether `td_error` is reported for each row. A scalar of that name is a plain metric."""
    return TD_ERROR in metrics and jnp.ndim(metrics[TD_ERROR]) > 0
