"""Resolves what the user asked for into an agent, an environment and a run's settings."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxrl.agents.base import Agent
from jaxrl.agents.registry import (
    ADD_ONS,
    algorithm_name,
    built_in_kin,
    is_known,
    make_agent,
    stored_name,
)
from jaxrl.core.errors import InputError
from jaxrl.core.peer_names import unknown_setting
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
    read_value,
)
from jaxrl.envs.brax_family import backend_of
from jaxrl.envs.own_code import folders_of, is_own, make_importable
from jaxrl.envs.randomization import flat_ranges, is_randomization, is_randomized, nominal
from jaxrl.envs.registry import (
    COMMON_SETTINGS,
    AnyEnv,
    EnvLike,
    env_settings,
    family_of,
    full_id,
    make_env,
    remake_env,
)
from jaxrl.envs.traits import traits
from jaxrl.runs.presets import ENV_PREFIX, chosen_preset
from jaxrl.training.plan import with_schedule
from jaxrl.training.scores import scored_agents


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
        "Evaluations that wait for each other, and are then played side by side.",
        Range(1, 100, "between 1 and 100"),
    )
    eval_agents: tuple[str, ...] = static(
        (), "With several agents, those whose mean is the evaluation's return. Default: all."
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
    init_from: str | None = static(None, "A run whose networks and normalisers to start from.")
    replay_from: str | None = static(
        None, "An `.npz` file of transitions to fill the replay buffer with."
    )
    wandb_project: str | None = static(None, "A Weights & Biases project to log to.")
    import_path: tuple[str, ...] = static(
        (), "Folders to find `py:` modules in, if Python does not. Default: where they were found."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        # So that the saved config means the same from any working directory.
        for name in ("init_from", "replay_from"):
            if (path := getattr(self, name)) is not None:
                object.__setattr__(self, name, str(read_path(path).absolute()))

    @property
    def seeds(self) -> range:
        """The seeds, in the order of every `[seed]` axis."""
        return range(self.seed, self.seed + self.num_seeds)


@dataclasses.dataclass(frozen=True)
class Config:
    """All that defines a run.

    `env_id` is `None` where the environment came as an object. `lost_env_settings` names those
    that were objects, of which a folder holds the names only. `algorithm_id` is set where the
    algorithm came as `py:module:Name`.
    """

    agent: Agent[Any]
    env_id: str | None
    env_settings: dict[str, Any]
    run: RunSettings
    lost_env_settings: tuple[str, ...] = ()
    algorithm_id: str | None = None

    @property
    def algorithm(self) -> str:
        """The agent's name on the command line, or else its class's name."""
        return self.algorithm_id or algorithm_name(self.agent)

    @property
    def title(self) -> str:
        """Names the run in pictures and on the terminal."""
        return describe(self.algorithm, self.env_id)

    def make_env(self, own: EnvLike = None, **changes: Any) -> Any:
        """Builds a stored run's environment, or wraps the user's `own` as it was in training."""
        settings = self.env_settings | changes
        make_importable([self.env_id, *settings.values()], self.run.import_path)
        lost = [name for name in self.lost_env_settings if name not in changes]
        if own is not None and not isinstance(own, str):
            # Those of an object were applied by jaxrl; those of an ID may be its arguments.
            applied = changes if self.env_id else settings
            again = {name: applied[name] for name in applied.keys() - {*COMMON_SETTINGS, *lost}}
            return remake_env(own, again, settings)
        if lost:
            raise InputError(
                f"the run's {ENV_PREFIX}{lost[0]} was an object of your own; "
                "open it in Python, with an environment that has it as env="
            )
        if own is None and self.env_id is None:
            raise InputError("the run used your own environment; open it in Python, with env=")
        return make_env(own or self.env_id, **settings)

    def eval_env(self, env: AnyEnv, randomized: bool | None = None) -> AnyEnv:
        """The run's environment as it is evaluated, by default as `eval_randomized` says."""
        randomized = or_default(randomized, self.run.eval_randomized)
        if randomized and not is_randomized(env):
            raise InputError("a randomised evaluation needs env.randomize or env.randomization_fn")
        return env if randomized else nominal(env)

    def is_own_id(self, env: EnvLike) -> bool:
        """Says whether it is the ID of the run's environment."""
        if not (isinstance(env, str) and self.env_id):
            return False
        return full_id(env) == full_id(self.env_id)

    def settings_missing_in(self, env: AnyEnv) -> list[str]:
        """Those of the run's ID that an environment object does not show to have."""
        if self.env_id is None:
            return []
        shown = traits(env).settings
        return [
            f"{ENV_PREFIX}{name}={value}"
            for name, value in self.env_settings.items()
            if not (name in COMMON_SETTINGS or self.lost_env_settings or shown.get(name) == value)
            and not (is_randomization(name) and is_randomized(env))
        ]


def describe(algorithm: str, env_id: str | None) -> str:
    """Such as "TD3 on Pendulum-v1"."""
    agent = type(make_agent(algorithm)).__name__ if is_known(algorithm) else algorithm
    return f"{agent} on {env_id or 'a custom environment'}"


def resolve(
    algorithm: str | Agent[Any],
    env: EnvLike,
    settings: dict[str, Any],
    build: Callable[..., AnyEnv] = make_env,
) -> tuple[Config, AnyEnv]:
    """Applies defaults, then the preset, then `settings`.

    An agent object gets no preset, and neither does a run with the setting `preset=False`. A `py:`
    environment gets its family's, as an environment object does with `preset=True`.
    """
    env_id = env if isinstance(env, str) else None
    settings = dict(settings)
    is_asked = "preset" in settings
    choice = settings.pop("preset", True)
    make_importable([algorithm, env, *settings.values()], _import_path(settings))
    if isinstance(algorithm, str):
        agent = make_agent(algorithm)
    elif isinstance(algorithm, Agent):
        agent = algorithm
        # Refuses a task's name, which would have no effect.
        read_value("preset, for an agent object,", choice, bool)
    else:
        raise InputError(f"pass a name such as 'td3' or an agent such as TD3(), not {algorithm!r}")
    for_agent, for_env, _ = split_settings(settings)
    _refuse_unknown_settings(agent, for_agent, "algorithm", "env", "preset")

    built = None
    if isinstance(algorithm, str):
        task = env_id
        if is_own(env) or (env_id is None and is_asked):
            built = build(env, **read_env_settings(for_env))
            task = f"{family_of(built)}:*"
        tuned = _preset_for(agent, choice, task, settings)
        settings = (tuned if built is None else _without_env_settings(tuned)) | settings
    agent, run, for_env = resolve_changes(agent, RunSettings(), settings)
    built = build(env, **for_env) if built is None else built
    named = [algorithm, env, *for_env.values()]
    run = run.replace(import_path=folders_of(named))
    if env_id and (backend := backend_of(built)) and "backend" in env_settings(env_id):
        for_env["backend"] = backend
    scored_agents(built.spec, run.eval_agents)
    if (size := traits(built).size) and "num_envs" not in settings:
        run = run.replace(num_envs=max(size * jax.process_count() // run.num_seeds, 1))
    algorithm_id = stored_name(algorithm) if is_own(algorithm) else None
    config = Config(with_schedule(agent, run.steps), env_id, for_env, run, (), algorithm_id)
    config.eval_env(built)
    return config, built


def _import_path(settings: dict[str, Any]) -> tuple[str, ...]:
    folders: tuple[str, ...] = read_value(
        "import_path", settings.get("import_path", ()), tuple[str, ...]
    )
    return folders


def _preset_for(
    agent: Agent[Any], choice: Any, task: str | None, settings: dict[str, Any]
) -> dict[str, Any]:
    """A user's agent gets that of the algorithm it inherits from, where it keeps the defaults."""
    kin = built_in_kin(agent)
    found = chosen_preset(choice, kin or algorithm_name(agent), task, settings)
    defaults = make_agent(kin).as_dict() if kin else {}
    changed = {name for name, default in defaults.items() if getattr(agent, name) != default}
    return {name: value for name, value in found.items() if name not in changed}


def _without_env_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if not name.startswith(ENV_PREFIX)}


def resolve_changes(
    agent: Agent[Any], run: RunSettings, settings: dict[str, Any]
) -> tuple[Agent[Any], RunSettings, dict[str, Any]]:
    """Applies flat settings to an agent and a run, and returns those for the environment."""
    for_agent, for_env, for_run = split_settings(settings)
    _refuse_unknown_settings(agent, for_agent)
    return agent.replace(**for_agent), run.replace(**for_run), read_env_settings(for_env)


def read_env_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Reads text as what it spells: an environment would take "false" for true."""
    flat = flat_ranges(settings)
    return {name: read_literal(x) if isinstance(x, str) else x for name, x in flat.items()}


def _refuse_unknown_settings(agent: Agent[Any], names: Iterable[str], *also_known: str) -> None:
    known = [*agent.names(), *RunSettings.names(), *also_known]
    for name in (name for name in names if name not in known):
        for add_on in ADD_ONS.values():
            if name in inspect.get_annotations(add_on) and name in add_on.names():
                raise InputError(f"{name} needs +{add_on.name} after the algorithm's name")
        raise unknown_setting(type(agent).__name__, name, known)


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
