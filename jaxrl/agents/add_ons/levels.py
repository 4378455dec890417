"""A curriculum of levels, which each environment climbs by its own episodes' results."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents.add_ons.base import AddOn
from jaxrl.agents.base import AnyAgent
from jaxrl.core.errors import InputError
from jaxrl.core.settings import static, traced
from jaxrl.core.signals import SUCCESS
from jaxrl.core.types import LEVEL, EpisodeChoice, EpisodeResult, Key
from jaxrl.core.values import SIZE, Range, or_default, read_value
from jaxrl.envs.families import AnyEnv
from jaxrl.envs.param_settings import check_choosable
from jaxrl.memory.base import Memory
from jaxrl.ops.streams import AgentStream

_FORM = "NAME:EASY/HARD, where each is a number or LOW..HIGH, as in mass:1/3 or mass:1/0.5..3"


class _Ramp(NamedTuple):
    """A parameter's `(low, high)` on the lowest level and on the highest."""

    easy: tuple[float, float]
    hard: tuple[float, float]


class Levels(AddOn):
    """The game-inspired curriculum of Rudin et al. 2021 (arXiv:2109.11978).

    An environment moves up a level after a good episode, and down after a bad one. One that passes
    the top starts over on a random level, so that the easier ones are not forgotten.
    """

    takes_fused_keys = True
    name: ClassVar[str] = "curriculum"
    supports_multi_agent: ClassVar[bool] = True

    curriculum: tuple[str, ...] = static(
        (),
        "The parameters on the lowest and the highest level, as in `mass:1/3`. Either may be a "
        "range to draw from, as in `mass:1/0.5..3`.",
    )
    levels: int = static(10, "Number of levels.", Range(2, SIZE.high, "2 or more"))
    promote_return: float | None = traced(
        None, "An episode with this return moves up a level. Default: one with `is_success`."
    )
    demote_return: float | None = traced(
        None, "An episode below this return moves down. Default: any that does not move up."
    )

    def __post_init__(self) -> None:
        if isinstance(self.curriculum, Mapping):
            vars(self)["curriculum"] = tuple(map(_as_entry, self.curriculum.items()))
        super().__post_init__()
        self._ramps()

    def make_memory(self, env: AnyEnv) -> Memory:
        if not self.curriculum:
            raise InputError(f"+curriculum needs the setting curriculum={_FORM}")
        for name, ramp in self._ramps().items():
            check_choosable(env, name, [*ramp.easy, *ramp.hard], "+curriculum")
        return super().make_memory(env)

    def choose_episodes(
        self, state: Any, key: Key, count: int, last: EpisodeResult | None
    ) -> EpisodeChoice:
        inner = last and last._replace(
            choice=last.choice._replace(carry=last.choice.carry["inner"])
        )
        choice = super().choose_episodes(state, key, count, inner)
        ramps = self._ramps()
        level_key, *keys = jax.random.split(AgentStream.LEVELS.of(key), 1 + len(ramps))
        level = jnp.zeros(count, jnp.int32) if last is None else self._next_level(last, level_key)
        share = level / (self.levels - 1)
        params = dict(choice.params)
        for (name, ramp), own_key in zip(ramps.items(), keys, strict=True):
            low, high = (a + share * (b - a) for a, b in zip(*ramp, strict=True))
            params[name] = low + (high - low) * jax.random.uniform(own_key, (count,))
        return choice._replace(params=params, carry={LEVEL: level, "inner": choice.carry})

    def _next_level(self, last: EpisodeResult, key: Key) -> jax.Array:
        # With several agents, their mean return counts.
        score = last.episode_return.reshape(len(last.length), -1).mean(axis=1)
        if self.promote_return is not None:
            is_good = score >= self.promote_return
        elif last.success is not None:
            is_good = last.success > 0
        else:
            raise InputError(f"the environment reports no {SUCCESS}, so give a promote_return")
        is_bad = ~is_good & (score < or_default(self.demote_return, jnp.inf))
        level = jnp.maximum(last.choice.carry[LEVEL] + is_good - is_bad, 0)
        anywhere = jax.random.randint(key, level.shape, 0, self.levels, level.dtype)
        return jnp.where(level < self.levels, level, anywhere)

    def _ramps(self) -> dict[str, _Ramp]:
        ramps = {}
        for entry in self.curriculum:
            name, _, ends = entry.rpartition(":")
            sides = [side.split("..") for side in ends.split("/")]
            if not name or len(sides) != 2 or any(len(side) > 2 for side in sides):
                raise InputError(f"curriculum takes {_FORM}, not {entry!r}")
            numbers = [read_value(f"curriculum's {name}", x, tuple[float, ...]) for x in sides]
            ramps[name.strip().removeprefix("env.")] = _Ramp(*((x[0], x[-1]) for x in numbers))
        return ramps


def _as_entry(item: tuple[str, Any]) -> str:
    name, sides = item
    if not isinstance(sides, tuple | list):
        raise InputError(f"curriculum maps {name} to (easy, hard), not to {sides!r}")
    return f"{name}:" + "/".join("..".join(map(str, np.ravel(side))) for side in sides)


def with_curriculum(agent: AnyAgent, **settings: Any) -> AnyAgent:
    """Adds a curriculum to any agent, as in `curriculum={"mass": (1, 3)}`.

    `settings` are the add-on's, such as `promote_return`, or the agent's.
    """
    return Levels.join(agent, **settings)
