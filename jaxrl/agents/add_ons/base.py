"""Joins add-ons to an agent's class, so that the result is an agent with flat settings."""

import dataclasses
import functools
import typing
from typing import Any, ClassVar

from jaxrl._platform.keys import takes_fused_keys
from jaxrl.agents.base import Agent, AnyAgent, require_agent
from jaxrl.agents.on_policy import with_running_return
from jaxrl.core.errors import InputError
from jaxrl.core.types import Key, Metrics, PyTree, Transition


class AddOn(Agent[Any]):
    """Base of the parts that join an agent, such as HER and curiosity.

    An add-on declares settings as an agent does, overrides any of an agent's public methods, and
    reaches the agent's own through `super()`. Its arrays go in the state's `add_ons`, by
    `state.with_add_on(name, part)`. With `normalize_reward`, its `update` gets scaled rewards, and
    the agent learns from what it passes on as it is.

    Attributes:
        name: What follows the `+` in the algorithm's name.
        rank: An add-on wraps those of lower rank. The built-in ones have ranks below 10.
        changes: Settings of the agent that joining changes.
        added_network_settings: The add-on's settings that join `network_settings`.
        supports_multi_agent: Whether it also joins multi-agent algorithms.
    """

    name: ClassVar[str]
    rank: ClassVar[int] = 10
    changes: ClassVar[dict[str, Any]] = {}
    added_network_settings: ClassVar[tuple[str, ...]] = ()
    supports_multi_agent: ClassVar[bool] = False
    # A joined class keeps the agent's class here, and the add-ons by rank.
    parts: ClassVar[tuple[type[Agent[Any]], tuple[type["AddOn"], ...]]]

    @classmethod
    def join(cls, agent: AnyAgent, /, **settings: Any) -> AnyAgent:
        """The agent with this add-on. `settings` are the add-on's, or the agent's."""
        if not isinstance(getattr(cls, "name", None), str):
            raise InputError(f'{cls.__name__} needs a name, as in name = "{cls.__name__.lower()}"')
        require_agent(agent, f"+{cls.name}")
        if agent.plays_several and not cls.supports_multi_agent:
            raise InputError(
                f"+{cls.name} is for a single agent: it works on one observation, action and "
                f"reward a step, and {type(agent).__name__} has several"
            )
        base, others = parts_of(agent)
        if any(other.name == cls.name for other in others):
            raise InputError(f"the agent has +{cls.name} already")
        cls.check_agent(agent)
        add_ons = tuple(sorted((*others, cls), key=lambda add_on: (add_on.rank, add_on.name)))
        joined: AnyAgent = _joined_class(base, add_ons)(**agent.as_dict() | cls.changes | settings)
        return joined

    @classmethod
    def check_agent(cls, agent: Agent[Any]) -> None:
        """Raises `InputError` for an agent that it cannot join."""

    def __reduce__(self) -> Any:
        # A joined class has no name to be imported by.
        return _unpickle, (*self.parts, self.as_dict())

    def _reward_metrics(self, batch: PyTree) -> Metrics:
        """Metrics of the raw rewards, which an add-on's `update` may not see."""
        return {}


class _ScaledRewards(AddOn):
    """Lies around all add-ons, and applies `normalize_reward` before they change the rewards.

    The scale is of the environment's returns. On a sparse task it is tiny, and would blow every
    bonus up to the clip.
    """

    def update(self, state: Any, batch: PyTree, key: Key, **how: Any) -> tuple[Any, Metrics]:
        of_rewards = self._reward_metrics(batch)
        normalizer = state.normalizer
        if self.normalize_reward and not normalizer.passes_rewards:
            if isinstance(batch, Transition):
                batch = with_running_return(batch, self.gamma)
            batch = batch._replace(reward=normalizer.scaled_rewards(batch))
            state = _passing_rewards(state, True)
        state, metrics = super().update(state, batch, key, **how)
        return _passing_rewards(state, normalizer.passes_rewards), metrics | of_rewards


def _passing_rewards(state: Any, passes: bool) -> Any:
    return state.replace(normalizer=state.normalizer.replace(passes_rewards=passes))


def parts_of(agent: Agent[Any]) -> tuple[type[Agent[Any]], tuple[type[AddOn], ...]]:
    """The class that an agent had before any add-on, and its add-ons."""
    return agent.parts if isinstance(agent, AddOn) else (type(agent), ())


@functools.cache
def _joined_class(base: type[Agent[Any]], add_ons: tuple[type[AddOn], ...]) -> Any:
    """Cached, since a second class would be another pytree type, and so another compilation."""
    # Declared again, or the add-ons would bring back the defaults of `Agent`.
    kinds = typing.get_type_hints(base)
    fields = dataclasses.fields(base)
    namespace = {x.name: dataclasses.field(default=x.default, metadata=x.metadata) for x in fields}
    added = [name for add_on in add_ons for name in add_on.added_network_settings]
    signals = [name for part in (base, *add_ons) for name in part.reads_signals]
    namespace |= {
        "__annotations__": {field.name: kinds[field.name] for field in fields},
        "__module__": __name__,
        "parts": (base, add_ons),
        "network_settings": (*base.network_settings, *added),
        "reads_signals": tuple(dict.fromkeys(signals)),
        "plays_any_number": base.plays_any_number and all(x.supports_multi_agent for x in add_ons),
        "takes_fused_keys": all(map(takes_fused_keys, (base, *add_ons))),
    }
    name = "+".join(part.__name__ for part in (base, *add_ons))
    return type(name, (_ScaledRewards, *reversed(add_ons), base), namespace)


def _unpickle(
    base: type[Agent[Any]], add_ons: tuple[type[AddOn], ...], settings: dict[str, Any]
) -> Any:
    return _joined_class(base, add_ons)(**settings)
