"""Writes `api.md` from the docstrings: `python -m docs.make_api`."""

import inspect
import re
from pathlib import Path

import jaxrl
from jaxrl.agents.deterministic import DeterministicState
from jaxrl.agents.dqn import DQNState
from jaxrl.agents.parts.architecture import Architecture
from jaxrl.agents.ppo import Minibatch, PPOState
from jaxrl.agents.pqn import QMinibatch
from jaxrl.agents.sac import SACState
from jaxrl.analysis.video.recording import Recording
from jaxrl.control.assessment import Assessment
from jaxrl.control.pipeline.result import PipelineResult
from jaxrl.control.simulation import Trajectories
from jaxrl.core.settings import Settings
from jaxrl.core.types import EpisodeResult
from jaxrl.envs.vector import Episodes
from jaxrl.runs.robustness import GridScores
from jaxrl.training.loop import RunState

PATH = Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

Names that neither this page nor another shows are private, and may change. `make api` writes this
page from the docstrings. The agents' settings are in [algorithms/](algorithms/README.md).
"""
RESULTS = (
    RunState,
    DeterministicState,
    SACState,
    DQNState,
    PPOState,
    Architecture,
    Episodes,
    EpisodeResult,
    Minibatch,
    QMinibatch,
    Recording,
    GridScores,
    Assessment,
    Trajectories,
    PipelineResult,
)
# Users get these from functions, and do not build them.
NOT_BUILT = (
    jaxrl.Learner,
    jaxrl.Run,
    jaxrl.Sweep,
    jaxrl.Comparison,
    jaxrl.Environment,
    jaxrl.Memory,
    *RESULTS,
)
# The library's layers call these across modules.
INTERNAL = {
    "advance", "assert_action", "assert_obs", "check_spec", "clip", "create", "descend", "draw",
    "draw_start", "draw_starts", "gather", "groups", "has_part", "init_networks", "keys", "learned",
    "mix_in_random", "restart", "select_agents", "set_goal", "starts_from", "transit", "window",
    "with_time_limit",
}  # fmt: skip
# Overrides that say more than their bases do.
RESTATED = {(jaxrl.ReplayBuffer, name) for name in ("init", "add", "sample")}
RESTATED.add((jaxrl.FlashSAC, "td_target"))
RESTATED.add((jaxrl.PrioritizedReplayBuffer, "write_back"))
PRIVATE_PARAMETERS = {"self", "cls", "frames", "multi_agent"}


def signature(function):
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name not in PRIVATE_PARAMETERS
    ]
    text = re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(parameters)))
    return re.sub(r"<class '([\w.]+)'>", r"\1", re.sub(r"=Range\(.*?\)", "=any", text))


def as_markdown(documented):
    """Google's sections become lists."""
    text = re.sub(r"\n {8}", " ", inspect.getdoc(documented))
    text = re.sub(r"^    (\*{0,2}\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = re.sub(r"^(Args|Attributes|Returns|Raises):$", r"*\1*\n", text, flags=re.MULTILINE)
    return re.sub(r"^    ", "", text, flags=re.MULTILINE)


def members(kind):
    """Those that it adds to its public bases."""
    bases = [base for base in kind.__mro__[1:] if getattr(jaxrl, base.__name__, None) is base]
    for name in dict.fromkeys(name for base in kind.__mro__ for name in vars(base)):
        member = inspect.getattr_static(kind, name)
        function = getattr(member, "fget", getattr(member, "__func__", member))
        is_public = name == "__call__" or not (name.startswith("_") or name in INTERNAL)
        is_public &= not isinstance(member, classmethod) or kind is jaxrl.AddOn
        is_ours = inspect.isfunction(function) and function.__module__.startswith("jaxrl")
        is_new = not any(name in dir(base) for base in bases) or (kind, name) in RESTATED
        if is_public and is_ours and is_new:
            call = "" if isinstance(member, property) else signature(function)
            yield f"#### `{kind.__name__}.{name}{call}`\n\n{as_markdown(getattr(kind, name))}"


def entries(name, thing):
    if not callable(thing):
        yield f"### `{name}`\n\nThe axis of [data parallelism](devices.md#in-your-own-loop)."
        return
    is_class = inspect.isclass(thing)
    is_bare = is_class and (thing in NOT_BUILT or issubclass(thing, Settings | Exception))
    yield f"### `{name}{'' if is_bare else signature(thing)}`\n\n{as_markdown(thing)}"
    yield from members(thing) if is_class else ()


def page():
    parts = [INTRODUCTION.strip()]
    for package in (jaxrl, jaxrl.losses, jaxrl.testing, jaxrl.control, jaxrl.export):
        things = {name: getattr(package, name) for name in sorted(package.__all__, key=str.lower)}
        things = {name: thing for name, thing in things.items() if not inspect.ismodule(thing)}
        links = ", ".join(f"`{name}`" for name in things)
        parts += [f"## `{package.__name__}`", links]
        parts += [entry for name, thing in things.items() for entry in entries(name, thing)]
    parts += ["## What functions return"]
    parts += [entry for kind in RESULTS for entry in entries(kind.__name__, kind)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PATH.write_text(page(), encoding="utf-8")
