"""Fails unless each core dependency is installed at exactly its declared lower bound.

Where another package forces a later version, the bound has not been tested.
"""

import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
untested = []
for requirement in map(Requirement, project["dependencies"]):
    bounds = [Version(each.version) for each in requirement.specifier if each.operator == ">="]
    installed = Version(version(requirement.name))
    if bounds != [installed]:
        untested.append(f"{requirement}: the lowest that installs is {installed}")
if untested:
    sys.exit("\n".join(["Raise these bounds in pyproject.toml:", *untested]))
