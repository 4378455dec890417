"""Resolves the pipeline's flat settings, such as `mixing.steps`, into its stages."""

import dataclasses
import tomllib
from importlib import resources
from typing import Any

from jaxrl.agents.registry import make_agent
from jaxrl.control.assessment import CONDITIONS
from jaxrl.control.combining import Mixing, Switching
from jaxrl.control.distillation import make_student
from jaxrl.control.pipeline.stage import Stage
from jaxrl.control.pipeline.student_pair import Students
from jaxrl.control.simulation import check_paths_fit
from jaxrl.core.errors import InputError, refuse_unknown
from jaxrl.core.values import FRACTION, POSITIVE, SIZE, read_value
from jaxrl.envs.tasks.plants.plant import Plant, Reward
from jaxrl.training.footprint import TooLargeError, check_fits
from jaxrl.training.loop import Loop
from jaxrl.training.plan import with_schedule

_PARTS = ("expert", "switching", "mixing", "student", "robust")
_ALGORITHMS = {"expert": ("ddpg",), "switching": ("dqn",), "mixing": ("ppo", "ddpg")}
_SIZES = ("steps", "num_envs", "candidates", "validation_episodes")
_OWN = {"expert": ("safe_rate",), "switching": (), "mixing": ("algorithm", "max_weight")}
_ROBUST_SIZES = ("tries", "validation_episodes")
_REWARD = "reward."


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The pipeline's resolved settings, all checked before anything trains.

    Attributes:
        settings: The resolved settings, by their flat names.
        expert: The stage that trains the experts.
        expert_safe_rate: The range of safe rates that a trained expert should have.
        switching: The stage that trains the switching policy.
        mixing: The stage that trains the mixing policy.
        max_weight: Bound on the absolute value of the mixing weights.
        students: The stage that distils the two students.
    """

    settings: dict[str, Any]
    expert: Stage
    expert_safe_rate: tuple[float, ...]
    switching: Stage
    mixing: Stage
    max_weight: float
    students: Students


def split_parts(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Groups flat `PART.NAME` settings as `{part: {name: value}}`."""
    given: dict[str, dict[str, Any]] = {part: {} for part in _PARTS}
    for name, value in settings.items():
        part, _, setting = name.partition(".")
        if part not in _PARTS or not setting:
            raise InputError(f"a setting is PART.NAME, with a part of {', '.join(_PARTS)}: {name}")
        given[part][setting] = value
    return given


def read_recipe(plant: Plant, tuned_for: str | None, settings: dict[str, Any]) -> Recipe:
    """Merges the defaults, a built-in plant's tuned settings, and `settings`, in that order."""
    given = split_parts(settings)
    text = resources.files(__package__).joinpath("recipes.toml").read_text(encoding="utf-8")
    recipes = tomllib.loads(text)
    tuned = recipes.get(tuned_for or "", {})
    parts = {part: recipes["default"][part] for part in _PARTS}
    for part, known in _ALGORITHMS.items():
        algorithm = given[part].get("algorithm", known[0])
        refuse_unknown(f"{part} algorithm", [algorithm], known)
        for_any = {name: x for name, x in parts[part].items() if name not in known}
        parts[part] = {"algorithm": algorithm} | for_any | parts[part].get(algorithm, {})
    for part, of_part in parts.items():
        of_part |= tuned.get(part, {})
        of_part |= {_REWARD + name: x for name, x in of_part.pop("reward", {}).items()}
        of_part |= given[part]
    band = read_value("expert.safe_rate", parts["expert"]["safe_rate"], tuple[float, ...], FRACTION)
    if len(band) != 2 or band[0] > band[1]:
        raise InputError(f"expert.safe_rate must be a lowest and a highest rate, not {band}")
    recipe = Recipe(
        settings={f"{part}.{name}": x for part in _PARTS for name, x in parts[part].items()},
        expert_safe_rate=band,
        max_weight=read_value("mixing.max_weight", parts["mixing"]["max_weight"], float, POSITIVE),
        students=_students(plant, dict(parts["student"]), dict(parts["robust"])),
        **{part: _stage(plant, part, parts[part]) for part in _ALGORITHMS},
    )
    _check(plant, recipe)
    return recipe


def _stage(plant: Plant, part: str, settings: dict[str, Any]) -> Stage:
    agent = make_agent(settings["algorithm"])
    rewards = {_REWARD + name: name for name in Reward.names()}
    known = ["algorithm", "horizon", *_SIZES, *_OWN[part], *rewards, *agent.names()]
    refuse_unknown(f"{part} setting", settings, known)
    sizes = {name: read_value(f"{part}.{name}", settings[name], int, SIZE) for name in _SIZES}
    try:
        agent = agent.replace(**{x: settings[x] for x in agent.names() if x in settings})
        reward = {term: settings[name] for name, term in rewards.items() if name in settings}
        task = plant.with_reward(**reward).with_horizon(settings.get("horizon", plant.horizon))
        return Stage(with_schedule(agent, sizes["steps"]), task, plant, **sizes)
    except InputError as error:
        raise InputError(f"{part}: {error}") from None


def _students(plant: Plant, for_both: dict[str, Any], for_robust: dict[str, Any]) -> Students:
    recorded = plant.with_horizon(for_both.pop("horizon", plant.horizon))
    sizes = {x: read_value(f"robust.{x}", for_robust.pop(x), int, SIZE) for x in _ROBUST_SIZES}
    direct = make_student(plant, False, for_both)
    robust = make_student(plant, True, for_both | for_robust)
    return Students(direct, robust, recorded, plant, **sizes)


def _check(plant: Plant, recipe: Recipe) -> None:
    stand_ins = [lambda _: plant.inputs.low] * 2
    stages: dict[str, tuple[Stage, Any]] = {
        "expert": (recipe.expert, plant),
        "switching": (recipe.switching, Switching(plant, stand_ins)),
        "mixing": (recipe.mixing, Mixing(plant, stand_ins)),
    }
    for part, (stage, env) in stages.items():
        try:
            check_fits(stage.agent, Loop(stage.agent, env, stage.num_envs))
        except TooLargeError as error:
            raise InputError(f"{part}: {error}") from None
        check_paths_fit(plant, stage.validation_episodes, f"lower {part}.validation_episodes")
    episodes = len(CONDITIONS) * recipe.students.validation_episodes
    check_paths_fit(plant, episodes, "lower robust.validation_episodes")
