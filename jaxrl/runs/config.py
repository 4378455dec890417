"""Resolves what the user asked for into an agent, an environment and a run's settings."""

import dataclasses
import tomllib
from importlib import resources
from typing import Any

from jaxrl.agents.base import Agent
from jaxrl.agents.registry import ALGORITHMS
from jaxrl.core.errors import InputError, refuse_unknown
from jaxrl.core.protocols import Environment
from jaxrl.core.settings import Settings, static
from jaxrl.core.values import NON_NEGATIVE, POSITIVE, SIZE, Range
from jaxrl.envs.registry import make_env
from jaxrl.training.plan import with_schedule

ENV_PREFIX = "env."


class RunSettings(Settings):
    """The settings that belong to a run, whatever its agent."""

    steps: int = static(100_000, "Environment steps per seed, over all environments.", POSITIVE)
    seed: int = static(0, "The first seed.", Range(0, 2**31 - 1, "between 0 and 2147483647"))
    num_seeds: int = static(1, "Independent runs, with consecutive seeds.", SIZE)
    num_envs: int = static(1, "Copies of the environment per seed.", SIZE)
    eval_every: int | None = static(
        None, "Steps between evaluations; 0 leaves the last only. Default: a tenth.", NON_NEGATIVE
    )
    eval_episodes: int = static(32, "Whole, noise-free episodes per evaluation and seed.", SIZE)
    log_every: int | None = static(None, "Steps per logged row. Default: 20 to 100 rows.", SIZE)

    @property
    def seeds(self) -> range:
        """The seeds, in the order of every `[seed]` axis."""
        return range(self.seed, self.seed + self.num_seeds)


@dataclasses.dataclass(frozen=True)
class Config:
    """All that defines a run. `env_id` is `None` where the environment came as an object."""

    agent: Agent[Any]
    env_id: str | None
    env_settings: dict[str, Any]
    run: RunSettings

    @property
    def title(self) -> str:
        """Names the run in pictures and on the terminal."""
        return f"{type(self.agent).__name__} on {self.env_id or 'a custom environment'}"


def resolve(
    algorithm: str | Agent[Any], env: str | Environment, settings: dict[str, Any]
) -> tuple[Config, Environment]:
    """Applies defaults, then the preset, then `settings`. An agent object gets no preset."""
    env_id = env if isinstance(env, str) else None
    if isinstance(algorithm, str):
        refuse_unknown("algorithm", [algorithm.lower()], ALGORITHMS)
        agent = ALGORITHMS[algorithm.lower()]()
        settings = preset(algorithm.lower(), env_id) | settings
    elif isinstance(algorithm, Agent):
        agent = algorithm
    else:
        raise InputError(f"pass a name such as 'td3' or an agent such as TD3(), not {algorithm!r}")

    for_agent, for_env, for_run = split_settings(settings)
    known = [*agent.names(), *RunSettings.names()]
    refuse_unknown(f"{type(agent).__name__} setting", for_agent, known)
    run = RunSettings(**for_run)
    agent = with_schedule(agent.replace(**for_agent), run.steps)
    return Config(agent, env_id, for_env, run), make_env(env, **for_env)


def split_settings(settings: dict[str, Any]) -> tuple[dict[str, Any], ...]:
    """Sorts flat settings into the agent's, the environment's and the run's."""
    for_agent, for_env, for_run = {}, {}, {}
    for name, value in settings.items():
        if name.startswith(ENV_PREFIX):
            for_env[name.removeprefix(ENV_PREFIX)] = value
        elif name in RunSettings.names():
            for_run[name] = value
        else:
            for_agent[name] = value
    return for_agent, for_env, for_run


def preset(algorithm: str, env_id: str | None) -> dict[str, Any]:
    """The tuned settings for a task, or else those for its family, such as `brax:*`."""
    text = resources.files(__package__).joinpath("presets.toml").read_text(encoding="utf-8")
    presets = tomllib.loads(text).get(algorithm, {})
    family = f"{(env_id or '').partition(':')[0]}:*"
    return dict(presets.get(env_id, presets.get(family, {})))
