"""`jaxrl list`."""

import functools
import inspect
import shutil
import textwrap
from collections.abc import Callable, Collection, Iterable
from typing import Any

import click

from jaxrl.cli.options import show
from jaxrl.core.errors import InputError, refuse_unknown
from jaxrl.core.text import as_typed

_TOPICS = ("algorithms", "settings", "environments", "presets")


@click.command("list")
@click.argument("topic", metavar="[TOPIC|ALGO|PREFIX|ID]", required=False)
def listing(topic: str | None) -> None:
    """Show algorithms, settings, environments and presets: all, one topic, or one by name."""
    from jaxrl.agents.registry import ADD_ONS, ALGORITHMS, algorithm_name, make_agent
    from jaxrl.envs.families import env_ids, family_named, prefixes
    from jaxrl.envs.tasks.family import BUILT_INS

    if topic is not None and topic.lower().partition("+")[0] in ALGORITHMS:
        algorithm = algorithm_name(make_agent(topic))
        _settings([algorithm])
        _presets(algorithm=algorithm)
    elif topic is not None and topic.lower().removeprefix("+") in ADD_ONS:
        _add_on_settings(topic.lower().removeprefix("+"))
    elif topic is None or topic in _TOPICS:
        every_setting = functools.partial(_settings, list(ALGORITHMS), list(ADD_ONS))
        sections: list[Callable[[], None]] = [_algorithms, every_setting, _environments, _presets]
        for name, section in zip(_TOPICS, sections, strict=True):
            if topic in (None, name):
                section()
    elif _is_own_algorithm(topic):
        _settings([topic])
    elif topic.removesuffix(":") in prefixes():
        show(*env_ids(topic.removesuffix(":")))
    else:
        if ":" not in topic and topic not in BUILT_INS:
            families = filter(None, prefixes())
            bare = family_named("gym").names()
            refuse_unknown("topic", [topic], [*_TOPICS, *ALGORITHMS, *families, *bare])
        _environment(topic)


def _is_own_algorithm(topic: str) -> bool:
    from jaxrl.agents.base import Agent
    from jaxrl.envs.user_code import import_object, is_own

    found = import_object(topic.partition("+")[0]) if is_own(topic) else None
    return isinstance(found, Agent) or (isinstance(found, type) and issubclass(found, Agent))


def _algorithms() -> None:
    from jaxrl.agents.registry import ADD_ONS, ALGORITHMS

    parts = ALGORITHMS | {f"+{name}": add_on for name, add_on in ADD_ONS.items()}
    about = {name: inspect.getdoc(part) or "" for name, part in parts.items()}
    _section("Algorithms", [(name, text.partition("\n")[0]) for name, text in about.items()])


def _settings(algorithms: list[str], add_ons: Iterable[str] = ()) -> None:
    from jaxrl.agents.parts import driving
    from jaxrl.agents.registry import make_agent
    from jaxrl.runs.config.settings import RunSettings

    _section("Settings of any run, with defaults", _describe(RunSettings()))
    for name in algorithms:
        rows = _describe(make_agent(name), without=driving.SETTINGS)
        _section(f"Settings of {name}, with defaults", rows)
    for name in add_ons:
        _add_on_settings(name)


def _add_on_settings(name: str) -> None:
    from jaxrl.agents.registry import make_agent

    without = _describe(make_agent("sac"))
    added = [row for row in _describe(make_agent(f"sac+{name}")) if row not in without]
    _section(f"Settings of +{name}, with defaults", added)


def _environments() -> None:
    from jaxrl.envs.families import env_ids, prefixes
    from jaxrl.envs.registry import env_settings

    always_there = [*env_ids(""), *env_ids("brax")]
    rows = [(env_id, ", ".join(env_settings(env_id))) for env_id in always_there]
    _section("Environments, with their env.NAME settings", rows)
    others = [prefix for prefix in prefixes() if prefix not in ("", "brax")]
    rows = [(f"{x}:NAME", f"see `jaxrl list {x}`") for x in others]
    _section("More environments", [*rows, ("py:module:Name", "a class or function of your own")])


def _environment(env_id: str) -> None:
    from jaxrl.agents.parts import driving
    from jaxrl.core.settings import Settings
    from jaxrl.envs.adapters.brax_family import backend_of, physics_of
    from jaxrl.envs.families import family_of
    from jaxrl.envs.host.base import HostEnv
    from jaxrl.envs.imperfections import DELAYS, OBS_NOISE
    from jaxrl.envs.physics.model_fields import USUAL_FIELDS
    from jaxrl.envs.randomization import param_paths
    from jaxrl.envs.registry import env_settings, make_env
    from jaxrl.envs.user_code import is_own

    env = make_env(env_id)
    specs = {f"{name}: ": env.spec.agent_spec(name) for name in env.spec.agents} or {"": env.spec}
    spaces = [
        (prefix + name, str(getattr(spec, name)))
        for prefix, spec in specs.items()
        for name in ("observation_space", "action_space")
    ]
    facts = [*spaces, ("max_episode_steps", str(env.spec.max_episode_steps))]
    if physics := physics_of(env):
        physics.lower()
        facts.append(("physics", physics.runs_on()))
    if backend := backend_of(env):
        facts.append(("backend", backend))
    _section(env_id, facts)
    params = getattr(env, "params", None)
    described = {}
    if isinstance(params, Settings):
        described = dict(zip(params.names(), _describe(params, "env."), strict=True))
    names = dict.fromkeys([*param_paths(params), *env_settings(env_id)])
    rows = [described.get(name, (f"env.{name}", "")) for name in names]
    if physics:
        rows.append(("env.FIELD", f"A factor on the model's {', '.join(USUAL_FIELDS)} and so on."))
        rows.append(("env.randomization_fn", "A function as for Brax's trainers."))
    if not isinstance(env, HostEnv):
        rows += [(f"env.{name}", "Steps.") for name in DELAYS]
        rows.append((f"env.{OBS_NOISE}", "The standard deviation of Gaussian noise."))
        rows.append(("env.randomize.NAME", "LOW,HIGH: draws a parameter or a factor each episode."))
    _section("Settings", rows)
    if env_id == "Driving-v0":
        options = [*_describe(driving.DrivingCritic()), *_describe(driving.DrivingActor())]
        _section("Settings of ddpg and td3 for this task, with defaults", options)
    _presets(env_id=f"{family_of(env)}:*" if is_own(env_id) else env_id, env=env)


def _presets(algorithm: str | None = None, env_id: str | None = None, env: Any = None) -> None:
    from jaxrl.runs.config.presets import all_presets

    chosen = {
        f"{name} {task}": settings
        for name, tasks in all_presets().items()
        for task, settings in (_preset_of(name, env_id, env) if env_id else tasks).items()
        if settings and algorithm in (None, name)
    }
    rows = [
        (name, " ".join(map(_assignment, preset, preset.values())))
        for name, preset in chosen.items()
    ]
    _section("Presets", rows)


def _preset_of(algorithm: str, env_id: str, env: Any) -> dict[str, dict[str, Any]]:
    """The settings that a run on the environment starts from, by preset name."""
    from jaxrl.envs.wrappers import ActionRepeat
    from jaxrl.runs.config.general_preset import GeneralPreset, suite_action_repeat
    from jaxrl.runs.config.presets import GENERAL, chosen_preset

    found = chosen_preset(True, algorithm, env_id, {})
    if not (found and _can_play(algorithm, env.spec)):
        return {}
    if not isinstance(found, GeneralPreset):
        return {env_id: found}
    if "+" in algorithm:
        return {}
    repeat = suite_action_repeat(env_id, env)
    if repeat == 1:
        return {GENERAL: found.fit(env, {})}
    return {GENERAL: found.fit(ActionRepeat(env, repeat), {}) | {"env.action_repeat": repeat}}


def _can_play(algorithm: str, spec: Any) -> bool:
    import jax

    from jaxrl.agents.registry import make_agent

    agent = make_agent(algorithm)
    try:
        agent.check_spec(spec)
        jax.eval_shape(lambda: agent.init(jax.random.key(0), spec))
    except InputError:
        return False
    return True


def _describe(
    settings: Any, prefix: str = "", without: Collection[str] = ()
) -> list[tuple[str, str]]:
    return [
        (_assignment(prefix + name, getattr(settings, name)), description.replace("`", ""))
        for name, description in settings.descriptions().items()
        if name not in without
    ]


def _assignment(name: str, value: Any) -> str:
    return f"{name}={as_typed(value)}"


def _section(title: str, rows: Iterable[tuple[str, str]]) -> None:
    rows = list(rows)
    indent = 4 + max((len(name) for name, _ in rows), default=0)
    width = max(shutil.get_terminal_size((100, 0)).columns, indent + 40)
    show(title)
    for name, text in rows:
        first, *rest = textwrap.wrap(text, width - indent) or [""]
        show(f"  {name:<{indent - 2}}{first}".rstrip(), *(" " * indent + line for line in rest))
    show("")
