"""The names that users' programs rely on.

`python -m tests.released.names` pins today's in `names.toml`. Do so at a release only, and once
the tests pass: the new file then has all that the old one had.
"""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import click

import jaxrl
from docs import make_api
from jaxrl.agents.registry import ADD_ONS, ALGORITHMS, make_agent
from jaxrl.cli.commands import command
from jaxrl.control import distillation
from jaxrl.control.pipeline.recipe import read_recipe
from jaxrl.envs.families import env_ids
from jaxrl.envs.registry import env_settings
from jaxrl.envs.tasks.plants.built_in import PLANTS
from jaxrl.runs.config.settings import RunSettings
from tests.probes import joined

PATH = Path(__file__).with_name("names.toml")
HEADER = "# What has been released. Written by names.py; never edit it to make a test pass."
PACKAGES = {x.__name__: x for x in (jaxrl, jaxrl.control, jaxrl.export, jaxrl.testing)}
# The IDs of these families are other libraries', and one shows the settings that we add.
SAMPLES = (
    "atari:pong",
    "gym:CartPole-v1",
    "gymnax:CartPole-v1",
    "pettingzoo:mpe2.simple_spread_v4",
    "playground:CartpoleBalance",
)
STAGES = ("expert", "switching", "mixing")


def find(path):
    """The object at a dotted path, which starts at `jaxrl` or at a type that functions return."""
    first, *rest = path.split(".")
    found = ({"jaxrl": jaxrl} | {kind.__name__: kind for kind in make_api.RESULTS})[first]
    for name in rest:
        found = getattr(found, name)
    return found


def documented_attributes(kind):
    """An instance's attributes cannot be read from its class."""
    _, _, section = inspect.getdoc(kind).partition("\nAttributes:\n")
    return re.findall(r"^    (\w+): ", section.partition("\n\n")[0], re.MULTILINE)


def members(path):
    found = find(path)
    if inspect.ismodule(found):
        return [name for name in found.__all__ if hasattr(found, name)]
    fields = dataclasses.fields(found) if dataclasses.is_dataclass(found) else ()
    return [*dir(found), *(field.name for field in fields), *documented_attributes(found)]


def parameters(function):
    """As in a signature, with a bare `=` for any default."""
    every = [x for x in inspect.signature(function).parameters.values() if x.name != "self"]
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else 0)
        for each in every
    ]
    return str(inspect.Signature(bare))[1:-1].replace("=0", "=").replace(",", "").split()


def flags(words):
    """With the arguments as their places, and `=` after a flag that takes a value."""
    found = command
    for name in words.split()[1:]:
        found = found.commands[name]
    every = found.get_params(click.Context(found, **command.context_settings))
    arguments = [each for each in every if isinstance(each, click.Argument)]
    options = [each for each in every if isinstance(each, click.Option)]
    return [f"argument {place + 1}" for place in range(len(arguments))] + sorted(
        flag + "=" * (not each.is_flag)
        for each in options
        for flag in each.opts + each.secondary_opts
    )


def settings(owner):
    if owner == "run":
        return RunSettings.names()
    if owner == "distill":
        return list(distillation.SETTINGS)
    return make_agent(owner).names()


def pipeline_takes(name, algorithm):
    """The pipeline has no list of its names, so it is given one, with a value that none takes."""
    given = {"mixing.algorithm": algorithm} | {name: object()}
    try:
        read_recipe(jaxrl.control.make_plant("vanderpol"), "vanderpol", given)
    except (jaxrl.InputError, TypeError, AttributeError) as error:
        return not re.search(r"unknown \w+ setting|a setting is PART", str(error))
    return True


def _pipeline_settings(algorithm):
    recipes = [
        read_recipe(jaxrl.control.make_plant(x), x, {"mixing.algorithm": algorithm}) for x in PLANTS
    ]
    own = {name.partition(".")[2] for recipe in recipes for name in recipe.settings}
    own |= {"horizon", *distillation.SETTINGS}
    own |= {f"reward.{name}" for name in jaxrl.control.Reward.names()}
    own |= {name for stage in STAGES for name in getattr(recipes[0], stage).agent.names()}
    parts = (*STAGES, "student", "robust") if algorithm == "ppo" else ("mixing",)
    names = [f"{part}.{name}" for part in parts for name in sorted(own)]
    return [name for name in names if pipeline_takes(name, algorithm)]


def _api():
    """What the API reference shows: the members of each package and class, and what is called."""
    shown = {name: list(package.__all__) for name, package in PACKAGES.items()}
    paths = [f"{package}.{name}" for package, names in shown.items() for name in names]
    paths += [kind.__name__ for kind in make_api.RESULTS]
    called = []
    for path in paths:
        if inspect.ismodule(find(path)):
            continue
        entries = list(make_api.entries(path.rpartition(".")[2], find(path)))
        headings = [re.match(r"#+ `\w+(?:\.(\w+))?(\(?)", entry).groups() for entry in entries]
        called += [f"{path}.{name}" if name else path for name, call in headings if call]
        if inspect.isclass(find(path)):
            names = [name for name, _ in headings if name] + documented_attributes(find(path))
            shown |= {path: names} if names else {}
    return shown, called


def pinned():
    shown, called = _api()
    owners = ["run", *ALGORITHMS, *map(joined, ADD_ONS), "distill"]
    commands = ["jaxrl", *(f"jaxrl {name}" for name in command.commands)]
    environments = [*env_ids(""), *env_ids("plant"), *env_ids("brax"), *SAMPLES]
    return {
        "members": shown,
        "parameters": {path: parameters(find(path)) for path in called},
        "flags": {words: flags(words) for words in commands},
        "settings": {owner: settings(owner) for owner in owners},
        "env_settings": {env_id: env_settings(env_id) for env_id in environments},
        "pipeline_settings_by_mixing": {x: _pipeline_settings(x) for x in ("ppo", "ddpg")},
    }


if __name__ == "__main__":
    lines = [HEADER]
    for section, entries in pinned().items():
        lines += ["", f"[{section}]"]
        lines += [f"{json.dumps(key)} = {json.dumps(names)}" for key, names in entries.items()]
    PATH.write_text("\n".join(lines) + "\n", encoding="utf-8")
