"""Each page's Python runs as it stands, and its commands with as few steps as they allow.

So do the examples of the released manuals, where today's no longer has them.
"""

import functools
import itertools
import shlex
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest

import jaxrl
from jaxrl.cli.main import main
from jaxrl.control.pipeline import start
from notebooks.execute import ROBOT
from tests.docs.pages import PAGES, as_arguments, blocks, commands, run_blocks
from tests.docs.releases import released, with_released_commands, with_released_programs

pytestmark = pytest.mark.slow

PROGRAMS = with_released_programs(
    {page: blocks(page, "python") for page in PAGES if blocks(page, "python")}, released("python")
)
COMMANDS = with_released_commands(
    {page: commands(page) for page in PAGES if commands(page)},
    {page: as_arguments(lines) for page, lines in released("commands").items()},
)
# By tests that also check what they give: those beside this file, and test_driving.py.
RUN_ELSEWHERE = [f"docs/{x}.md" for x in ("blocks", "driving", "parts", "population", "wrappers")]
# The runs that a page takes for granted, on tasks that compile quickly.
EARLIER = {
    "runs/hopper": "ppo --env Pendulum-v1",
    "runs/mine": "td3 --env plant:cartpole",
    "runs/other": "maddpg --env Tag-v0 --seed 1",
    "runs/ppo": "ppo --env CartPole-v1",
} | dict.fromkeys(["runs/first", "runs/pendulum", "runs/td3"], "td3 --env Pendulum-v1")
MY_MODULE = """
import gymnasium
gymnasium.register("MyEnv-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=50)
"""
ONE_ITERATION = "--steps 1 --set eval_episodes=1 --set env.max_episode_steps=5"
# Each stage must still find a policy that is ever safe.
SMALL_PIPELINE = {
    "expert.safe_rate": "0.3,1",
    "student.samples": 1000,
    "student.epochs": 1,
    "robust.tries": 1,
    "robust.validation_episodes": 50,
} | {
    f"{part}.{name}": value
    for part, steps in {"expert": "60k", "switching": "4k", "mixing": "8k"}.items()
    for name, value in {"steps": steps, "candidates": 5, "validation_episodes": 50}.items()
}


@pytest.fixture(autouse=True)
def _forget_the_pages_modules():
    yield
    for module in ("my_module", "arm"):
        sys.modules.pop(module, None)


@pytest.mark.parametrize("page", [page for page in PROGRAMS if page not in RUN_ELSEWHERE])
def test_the_python_runs(page, request):
    if page.rpartition(":")[2] == "README.md":
        request.getfixturevalue("full_compiler")
    run_blocks(PROGRAMS[page])


def shortened(name, *arguments):
    """Later flags win, so the page's own are still read."""
    flags = {
        "train": ONE_ITERATION,
        "benchmark": ONE_ITERATION,
        "sweep": ONE_ITERATION + " --samples 2" * ("--samples" in arguments),
        "control": " ".join(f"--set {x}={value}" for x, value in SMALL_PIPELINE.items()),
    }
    if "Driving-v0" in arguments:
        flags[name] += " --set replay_size=256 --set num_envs=2"
    if name == "resume" and "--steps" in arguments:
        flags[name] = f"--steps {jaxrl.load(arguments[0]).summary['steps'] + 1}"
    return [name, *arguments, *shlex.split(flags.get(name, ""))]


# The pipeline has no settings for these sizes.
@mock.patch.object(start, "assess", functools.partial(start.assess, episodes=20))
@mock.patch.object(start, "falsify", functools.partial(start.falsify, climbers=10))
@pytest.mark.parametrize("page", COMMANDS)
def test_the_commands_run(page):
    Path("my_module.py").write_text(MY_MODULE)
    for file in ROBOT:
        shutil.copy(file, file.name)
    gains = [[[0.1, -0.1], [0.2, -0.2], [3, -3], [0.5, -0.5]], [[1], [-1]]]
    theirs = jaxrl.export.DenseController(gains, [[0, 0], [0]], "ReLU_tanh")
    jaxrl.export.write_controller(theirs, "theirs.txt", format="reachnn")
    for arguments in COMMANDS[page]:
        for before, path in itertools.pairwise(arguments):
            if path in EARLIER and before != "--out" and not Path(path).exists():
                assert main(shortened("train", *EARLIER[path].split(), "--out", path)) == 0
        assert main(shortened(*arguments)) == 0, arguments
