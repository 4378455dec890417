"""The package as others get it. These tests need the package index."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.runs.tools import assert_same_run, saved_steps

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def uv(*arguments, **options):
    return run(sys.executable, "-m", "uv", *arguments, **options)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """With what git would commit of the working tree."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "jaxrl", folder / "jaxrl")
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    git = "git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"
    for command in (["init"], ["add", "."], ["commit", "--message", "All"]):
        run(*git, *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository):
    uv("build", "--python", sys.executable, cwd=repository)
    (path,) = repository.glob("dist/*.whl")
    return path


def test_the_wheel_has_its_types_presets_and_licence(wheel):
    files = zipfile.ZipFile(wheel)
    (about,) = {name.partition("/")[0] for name in files.namelist()} - {"jaxrl"}
    data = "py.typed", "__init__.pyi", "runs/config/presets.toml", "control/pipeline/recipes.toml"
    assert {f"jaxrl/{name}" for name in data} <= set(files.namelist())
    assert b"License-Expression: Apache-2.0" in files.read(f"{about}/METADATA")
    assert b"Version 2.0, January 2004" in files.read(f"{about}/licenses/LICENSE")


def test_the_jaxlib_that_copies_the_replay_buffer_is_excluded(wheel):
    (package,) = metadata.distributions(path=[str(wheel)])
    (jaxlib,) = [x for x in map(Requirement, package.requires) if x.name == "jaxlib"]
    versions = ["0.11.0", "0.11.1", "0.11.2"]
    assert list(jaxlib.specifier.filter(versions)) == ["0.11.0", "0.11.2"]


def install(package, folder):
    """Into a new environment. Returns its command, which runs as a user's would."""
    venv = folder / "venv"
    uv("venv", "--python", sys.executable, venv)
    uv("pip", "install", "--python", venv, "--constraint", ROOT / "constraints.txt", package)
    # One device, XLA's own flags, the system's allocator, and no cache or module of other tests.
    own = "JAX", "XLA", "LD_PRELOAD", "PYTHONMALLOC", "PYTHONPATH"
    env = {name: value for name, value in os.environ.items() if not name.startswith(own)}
    env["XDG_CACHE_HOME"] = str(folder / "cache")
    return lambda job: run(venv / "bin" / "jaxrl", *job.split(), env=env)


def test_a_clean_install_learns_and_resumes_exactly_under_a_users_defaults(wheel):
    jaxrl = install(wheel, Path.cwd())
    job = "train ppo --env brax:inverted_pendulum --num-seeds 3 --devices 1 --out run"
    job += " --set checkpoint_every=3.1M --set eval_every=0"
    assert "Learning curve: run/curve.png" in jaxrl(job)
    summary = json.loads(Path("run/summary.json").read_text())
    # One seed in 32 ends lower, and the processor's rounding decides which.
    assert sorted(summary["eval_return"])[1] >= 950
    assert (summary["devices"], summary["physics"], summary["dense_layers"]) == (1, *["kernel"] * 2)

    # As a kill would leave it.
    cut = Path(shutil.copytree("run", "cut"))
    shutil.rmtree(cut / "checkpoints" / str(summary["steps"]))
    (cut / "summary.json").unlink()
    assert saved_steps(cut)
    jaxrl("resume cut")
    assert_same_run(cut, Path("run"))


def test_an_install_from_git_has_the_command(repository):
    jaxrl = install(f"jaxrl @ git+file://localhost{repository}", Path.cwd())
    assert "benchmark" in jaxrl("--help")


@pytest.mark.parametrize(
    ("extras", "wanted"),
    [("all", "gymnax=="), ("cuda12", "jax-cuda12-plugin=="), ("all,cuda12", "jax-cuda12-plugin==")],
)
def test_the_extras_resolve(extras, wanted, wheel):
    target = "--python", sys.executable, "--python-platform", "x86_64-manylinux_2_35"
    assert wanted in uv("pip", "compile", *target, "-", input=f"jaxrl[{extras}] @ {wheel.as_uri()}")
