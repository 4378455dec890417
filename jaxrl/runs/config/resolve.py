"""Resolves what the user asked for into an agent, an environment and a run's settings."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxrl.agents.base import Agent
from jaxrl.agents.registry import ADD_ONS, algorithm_name, built_in_kin, make_agent, stored_name
from jaxrl.core.errors import InputError
from jaxrl.core.multi_agent import WORLD_STATE
from jaxrl.core.peer_names import unknown_setting
from jaxrl.core.values import read_value
from jaxrl.envs.adapters.brax_family import backend_of
from jaxrl.envs.families import AnyEnv, family_of
from jaxrl.envs.host.base import HostEnv
from jaxrl.envs.randomization import require_randomized
from jaxrl.envs.registry import EnvLike, env_settings, make_env
from jaxrl.envs.traits import traits
from jaxrl.envs.user_code import folders_of, is_own, make_importable
from jaxrl.envs.wrappers import ACTION_REPEAT
from jaxrl.runs.config.general_preset import GeneralPreset, suite_action_repeat
from jaxrl.runs.config.presets import ENV_PREFIX, chosen_preset
from jaxrl.runs.config.settings import Config, RunSettings, read_env_settings, split_settings
from jaxrl.training.plan import with_schedule
from jaxrl.training.scores import scored_agents


def resolve(
    algorithm: str | Agent[Any],
    env: EnvLike,
    settings: dict[str, Any],
    build: Callable[..., AnyEnv] = make_env,
) -> tuple[Config, AnyEnv]:
    """Applies defaults, then the preset, then `settings`.

    An agent object gets no preset, and neither does a run with the setting `preset=False`. Where
    no preset is tuned to the task, a pure-JAX environment gets the algorithm's general preset.
    """
    env_id = env if isinstance(env, str) else None
    settings = dict(settings)
    is_asked = "preset" in settings
    choice = settings.pop("preset", True)
    folders = read_value("import_path", settings.get("import_path", ()), tuple[str, ...])
    make_importable([algorithm, env, *settings.values()], folders)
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
        if is_own(env) or env_id is None:
            built = build(env, **read_env_settings(for_env))
            task = f"{family_of(built)}:*" if is_asked or is_own(env) else None
        changed = _changed_defaults(agent)
        kin = built_in_kin(agent) or algorithm_name(agent)
        found = chosen_preset(choice, kin, task, changed | settings)
        if isinstance(found, GeneralPreset):
            given = changed | _given_values(agent, settings)
            if built is None:
                built, repeat = _with_suite_repeat(str(env_id), read_env_settings(for_env), build)
                settings = repeat | settings
            agent.check_spec(built.spec)
            found = found.fit(built, given, agent.needs_whole_episodes)
        settings = {name: x for name, x in found.items() if name not in changed} | settings
    agent, run, for_env = resolve_changes(agent, RunSettings(), settings)
    built = build(env, **for_env) if built is None else built
    if agent.has_central_critic and isinstance(built, HostEnv) and built.offers_world_state:
        # Other agents go without it, since it costs a call at every step.
        source, given = built.recipe
        for_env[WORLD_STATE] = given.get(WORLD_STATE, True)
        built = build(source, **given | for_env)
    named = [algorithm, env, *for_env.values()]
    run = run.replace(import_path=folders_of(named))
    if env_id and (backend := backend_of(built)) and "backend" in env_settings(env_id):
        for_env["backend"] = backend
    scored_agents(built.spec, run.eval_agents)
    if (size := traits(built).size) and "num_envs" not in settings:
        run = run.replace(num_envs=max(size * jax.process_count() // run.num_seeds, 1))
    algorithm_id = stored_name(algorithm) if is_own(algorithm) else None
    config = Config(with_schedule(agent, run.steps), env_id, for_env, run, (), algorithm_id)
    if run.eval_randomized:
        require_randomized(built)
    return config, built


def _changed_defaults(agent: Agent[Any]) -> dict[str, Any]:
    """The defaults that a user's agent changes from its built-in parent. Presets skip them."""
    kin = built_in_kin(agent)
    defaults = make_agent(kin).as_dict() if kin else {}
    return {x: getattr(agent, x) for x, default in defaults.items() if getattr(agent, x) != default}


def _given_values(agent: Agent[Any], settings: dict[str, Any]) -> dict[str, Any]:
    """The settings of the agent and the run among `settings`, read and checked."""
    agent, run, _ = resolve_changes(agent, RunSettings(), settings)
    return {name: x for name, x in (agent.as_dict() | run.as_dict()).items() if name in settings}


def _with_suite_repeat(
    env_id: str, for_env: dict[str, Any], build: Callable[..., AnyEnv]
) -> tuple[AnyEnv, dict[str, Any]]:
    """The environment with its suite's action repeat, and that setting if it was added."""
    built = build(env_id, **for_env)
    repeat = suite_action_repeat(env_id, built)
    if repeat == 1 or ACTION_REPEAT in for_env:
        return built, {}
    return build(env_id, **for_env, action_repeat=repeat), {ENV_PREFIX + ACTION_REPEAT: repeat}


def resolve_changes(
    agent: Agent[Any], run: RunSettings, settings: dict[str, Any]
) -> tuple[Agent[Any], RunSettings, dict[str, Any]]:
    """Applies flat settings to an agent and a run; returns both, and the environment's settings."""
    for_agent, for_env, for_run = split_settings(settings)
    _refuse_unknown_settings(agent, for_agent)
    return agent.replace(**for_agent), run.replace(**for_run), read_env_settings(for_env)


def _refuse_unknown_settings(agent: Agent[Any], names: Iterable[str], *also_known: str) -> None:
    known = [*agent.names(), *RunSettings.names(), *also_known]
    for name in (name for name in names if name not in known):
        for add_on in ADD_ONS.values():
            if name in inspect.get_annotations(add_on) and name in add_on.names():
                raise InputError(f"{name} needs +{add_on.name} after the algorithm's name")
        raise unknown_setting(type(agent).__name__, name, known)
