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
    data = "py.typed", "__init__.pyi", "runs/presets.toml", "control/recipes.toml"
    assert {f"jaxrl/{name}" for name in data} <= set(files.namelist())
    assert b"License-Expression: Apache-2.0" in files.read(f"{about}/METADATA")
    assert b"Version 2.0, January 2004" in files.read(f"{about}/licenses/LICENSE")


def test_the_jaxlib_that_copies_the_replay_buffer_is_excluded(wheel):
    (package,) = metadata.distributions(path=[str(wheel)])
    (jaxlib,) = [x for x in map(Requirement, package.requires) if x.name == "jaxlib"]
    versions = ["0.11.0", "0.11.1", "0.11.2"]
    assert list(jaxlib.specifier.filter(versions)) == ["0.11.0", "0.11.2"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_clean_install_trains_in_another_directory(source, repository, wheel, tmp_path):
    venv, package = tmp_path / "venv", f"jaxrl @ git+file://localhost{repository}"
    uv("venv", "--python", sys.executable, venv)
    pins = "--constraint", ROOT / "constraints.txt"
    uv("pip", "install", "--python", venv, *pins, wheel if source == "wheel" else package)
    job = "train td3 --env Pendulum-v1 --steps 1200 --out run"
    # Without the compiler options and caches of the other tests.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("JAX", "XLA"))}
    env["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    command = venv / "bin" / "python", "-I", venv / "bin" / "jaxrl", *job.split()
    printed = run(*command, cwd=tmp_path, env=env)
    assert "Learning curve: run/curve.png" in printed
    config = json.loads((tmp_path / "run" / "config.json").read_text())
    assert config["gamma"] == 0.98  # The preset's.
    shutil.rmtree(venv)


@pytest.mark.parametrize(
    ("extras", "wanted"),
    [("all", "gymnax=="), ("cuda12", "jax-cuda12-plugin=="), ("all,cuda12", "jax-cuda12-plugin==")],
)
def test_the_extras_resolve(extras, wanted, wheel):
    target = "--python", sys.executable, "--python-platform", "x86_64-manylinux_2_35"
    assert wanted in uv("pip", "compile", *target, "-", input=f"jaxrl[{extras}] @ {wheel.as_uri()}")
