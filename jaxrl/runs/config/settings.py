"""A run's configuration: the settings of the run, the agent and the environment."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxrl.agents.base import Agent
from jaxrl.agents.registry import algorithm_name, run_title
from jaxrl.agents.state import AgentState
from jaxrl.core.errors import InputError
from jaxrl.core.settings import Settings, static
from jaxrl.core.values import (
    NON_NEGATIVE,
    POSITIVE,
    SEED,
    SIZE,
    Range,
    or_default,
    read_literal,
    read_path,
)
from jaxrl.envs.families import AnyEnv, full_id
from jaxrl.envs.host.normalizers import Statistics
from jaxrl.envs.param_settings import RANDOMIZE, flat_ranges, is_randomization
from jaxrl.envs.randomization import is_randomized, nominal
from jaxrl.envs.registry import COMMON_SETTINGS, EnvLike, remake_env
from jaxrl.envs.traits import traits
from jaxrl.envs.user_code import make_importable
from jaxrl.runs.config.presets import ENV_PREFIX


@dataclasses.dataclass(frozen=True, eq=False)
class GivenNetworks:
    """What `init_from` keeps of a run or an agent's state in memory. A folder has only its name.

    Attributes:
        given_name: The name of the class that was given.
        stored: A run's config, or `None` for a state.
        state: The agent's, with or without the axis `[seed]`; `None` if a folder was read.
        env_statistics: Each seed's statistics of a Python environment's normalising wrappers.
    """

    given_name: str
    stored: dict[str, Any] | None = None
    state: AgentState | None = None
    env_statistics: Sequence[Statistics] = ()


class RunSettings(Settings):
    """The settings that belong to a run, whatever its agent."""

    steps: int = static(100_000, "Environment steps per seed, over all environments.", POSITIVE)
    stop_at_return: float | None = static(
        None, "Ends the run once every seed has reached this evaluation return."
    )
    max_seconds: float | None = static(
        None, "Ends the run after this wall-clock time, without compilation.", POSITIVE
    )
    seed: int = static(0, "The first random seed.", SEED)
    num_seeds: int = static(1, "Independent runs, with consecutive seeds.", SIZE)
    num_envs: int = static(1, "Parallel environments per seed.", SIZE)
    train_episode_steps: int | None = static(
        None, "Truncates training episodes after this many actions, but not evaluations.", SIZE
    )
    devices: int | None = static(
        None, "Devices to shard the seeds over, or with one seed, for data parallelism.", SIZE
    )
    eval_every: int | None = static(
        None,
        "Steps between evaluations; 0 evaluates at the end only. Default: up to ten a run.",
        NON_NEGATIVE,
    )
    eval_episodes: int = static(32, "Deterministic episodes per evaluation and seed.", SIZE)
    eval_batch: int = static(
        1,
        "Policy snapshots evaluated in one batched call.",
        Range(1, 100, "between 1 and 100"),
    )
    eval_agents: tuple[str, ...] = static(
        (), "With several agents, the agents averaged in the evaluation return. Default: all."
    )
    eval_randomized: bool = static(
        False, "Evaluates with the domain randomisation of training, not on the nominal model."
    )
    log_every: int | None = static(None, "Steps per logged row. Default: 20 to 100 rows.", SIZE)
    checkpoint_every: int | None = static(
        None,
        "Steps between checkpoints; 0 saves at the end only. Default: about every 30 seconds.",
        NON_NEGATIVE,
    )
    keep_checkpoints: int = static(3, "How many of the newest checkpoints are kept.", SIZE)
    checkpoint_replay: bool = static(True, "Whether checkpoints hold the replay buffer.")
    init_from: str | GivenNetworks | None = static(
        None, "A run whose networks and normalisers to start from."
    )
    replay_from: str | None = static(
        None, "An `.npz` file of transitions to fill the replay buffer with."
    )
    wandb_project: str | None = static(None, "A Weights & Biases project to log to.")
    import_path: tuple[str, ...] = static(
        (), "Extra folders to import `py:` modules from. Default: where they were found."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        # So that the saved config means the same from any working directory.
        for name in ("init_from", "replay_from"):
            if isinstance(path := getattr(self, name), str):
                object.__setattr__(self, name, str(read_path(path).absolute()))

    @property
    def seeds(self) -> range:
        """The seeds, in the order of every `[seed]` axis."""
        return range(self.seed, self.seed + self.num_seeds)


@dataclasses.dataclass(frozen=True)
class Config:
    """A run's complete configuration.

    `env_id` is `None` if the environment was given as an object. `lost_env_settings` names the
    environment settings that were objects, of which a folder holds only the names. `algorithm_id`
    is set if the algorithm was given as `py:module:Name`. `is_env_given` is set if a resume was
    given another environment than the one that `env_id` builds.
    """

    agent: Agent[Any]
    env_id: str | None
    env_settings: dict[str, Any]
    run: RunSettings
    lost_env_settings: tuple[str, ...] = ()
    algorithm_id: str | None = None
    is_env_given: bool = False

    @property
    def algorithm(self) -> str:
        """The agent's name on the command line, or else its class's name."""
        return self.algorithm_id or algorithm_name(self.agent)

    @property
    def title(self) -> str:
        """The run's title in figures and on the terminal."""
        return run_title(self.algorithm, self.env_id)

    def make_env(self, user_env: EnvLike = None, **changes: Any) -> Any:
        """Builds a stored run's environment, or wraps `user_env` as it was in training."""
        # A parameter that is set explicitly is no longer randomised.
        ranges = {f"{RANDOMIZE}.{name}" for name in changes}
        settings = {x: self.env_settings[x] for x in self.env_settings if x not in ranges} | changes
        named = self.env_id if user_env is None else user_env
        make_importable([named, *settings.values()], self.run.import_path)
        lost = [name for name in self.lost_env_settings if name not in changes]
        if user_env is not None and not isinstance(user_env, str):
            # jaxrl applied an object's stored settings; an ID's may be constructor arguments.
            applied = changes if self.env_id else settings
            again = {name: applied[name] for name in applied.keys() - {*COMMON_SETTINGS, *lost}}
            return remake_env(user_env, again, settings)
        if lost:
            raise InputError(
                f"the run's {ENV_PREFIX}{lost[0]} was an object of your own; "
                "open it in Python, with an environment that has it as env="
            )
        if user_env is None and self.env_id is None:
            raise InputError("the run used your own environment; open it in Python, with env=")
        kept = {name: x for name, x in settings.items() if name not in changes}
        return remake_env(user_env or self.env_id, settings, kept)

    def eval_env(self, env: AnyEnv, randomized: bool | None = None) -> AnyEnv:
        """The evaluation environment: randomised or nominal, by default per `eval_randomized`."""
        return env if or_default(randomized, self.run.eval_randomized) else nominal(env)

    def is_own_env(self, env: EnvLike) -> bool:
        """Whether `env` stands for the run's environment: as `None`, or as its ID."""
        if not (isinstance(env, str) and self.env_id):
            return env is None
        return full_id(env) == full_id(self.env_id)

    def settings_missing_in(self, env: AnyEnv) -> list[str]:
        """The run's `env.NAME=value` settings that an environment object does not report."""
        if self.env_id is None:
            return []
        shown = traits(env).settings
        return [
            f"{ENV_PREFIX}{name}={value}"
            for name, value in self.env_settings.items()
            if not (name in COMMON_SETTINGS or self.lost_env_settings or shown.get(name) == value)
            and not (is_randomization(name) and is_randomized(env))
        ]


def read_env_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Parses string values as literals, since an environment would take "false" for true."""
    flat = flat_ranges(settings)
    return {name: read_literal(x) if isinstance(x, str) else x for name, x in flat.items()}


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
